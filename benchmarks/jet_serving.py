"""Jet-Nemotron 2B with random weights through vLLM: `python -m benchmarks.jet_serving`.

The engine runs with its defaults, but captures only the two CUDA graphs in use. One request of
64K tokens gives the prefill rate and the latency at batch 1. The requests of the large batch skip
their prefill: each gets 64K tokens' worth of its own cache blocks, filled with random values, and
then decodes as any request does.
"""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.stepping import LONGEST_ANSWER, SETTLING_STEPS, Batch
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_usage
from testbed.cases.jet_nemotron import config_dict
from testbed.logprobs import random_prompts
from testbed.loopback import LOOPBACK

CONTEXT, BATCH, STEPS = 65_536, 128, 200
CACHE_BYTES = 30 * 2**30
CONFIG = config_dict("2B")


def start_engine(folder: Path) -> Any:
    os.environ.update(LOOPBACK | {USAGE_DIR_VARIABLE: str(folder)})
    from vllm import LLM

    (folder / "config.json").write_text(json.dumps(CONFIG))
    connector = {
        "kv_connector": "JetBenchConnector",
        "kv_connector_module_path": "benchmarks.jet_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"fill_mean": 0.0, "fill_std": 1.0},
    }
    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=CONTEXT + LONGEST_ANSWER,
        max_num_seqs=BATCH,
        kv_cache_memory_bytes=CACHE_BYTES,
        gpu_memory_utilization=0.1,  # only checked against free memory: the cache's size is given
        kv_transfer_config=connector,
        compilation_config={"cudagraph_capture_sizes": [1, BATCH]},
    ).llm_engine


def decode(engine: Any, name: str, prompts: list[list[int]]) -> tuple[float, float]:
    """Seconds until every request has a token; and tokens a second once all are decoding."""
    batch = Batch(engine, name, prompts)
    started, _ = batch.run_until(1)
    begin, tokens_before = batch.run_until(SETTLING_STEPS)
    end, tokens = batch.run_until(SETTLING_STEPS + STEPS)
    batch.abort()
    return started, (tokens - tokens_before) / (end - begin)


def main(when_ready: Callable[[], None] = lambda: None) -> None:
    warm_up, alone, *batch = random_prompts(
        [20_000] + [CONTEXT] * (1 + BATCH), CONFIG["vocab_size"]
    )
    with tempfile.TemporaryDirectory() as folder:
        engine = start_engine(Path(folder))
        from benchmarks.jet_connector import FILLED

        decode(engine, "warm-up", [warm_up])
        if not read_usage(folder) & {("jet_core", "triton"), ("jet_core", "hopper")}:
            raise AssertionError(f"the Triton kernels did not serve: {read_usage(folder)}")
        when_ready()
        print(f"{torch.cuda.get_device_name()}, Jet-Nemotron 2B, {CONTEXT} tokens of context")
        seconds, rate = decode(engine, "alone", [alone])
        print(f"prefill: {CONTEXT / seconds:,.0f} tokens/s")
        print(f"decode at batch 1: {1e3 / rate:.2f} ms a token", flush=True)
        _, rate = decode(engine, FILLED, batch)
        print(f"decode at batch {BATCH}: {rate:,.0f} tokens/s", flush=True)
        engine.engine_core.shutdown()


if __name__ == "__main__":
    main()
