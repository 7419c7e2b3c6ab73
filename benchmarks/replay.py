"""DeepSeek V3.2's layers served with call replay and without, switched inside one running engine.

Each batch is served once either way. Lengths are drawn at random, as in real traffic, so replay
pays for its recordings.
"""

import argparse
import json
import mmap
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.layer_models import model_config
from shared_ops.runtime import replay
from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_usage
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.logprobs import random_prompts
from testbed.loopback import LOOPBACK
from testbed.sglang_server import unused_models

_SWITCH_VARIABLE = "BENCHMARK_REPLAY_SWITCH"
_RUNNING, _CONTEXT, _CACHED_TOKENS, _LAYERS = 16, 8192, 32_768, 16

# Serves the prompts, each for its number of tokens.
Serve = Callable[[list[list[int]], list[int]], Any]


class Load(NamedTuple):
    batches: int
    requests: int
    prompt_tokens: tuple[int, int]
    answer_tokens: tuple[int, int] = (1, 1)


LOADS = {
    "First token, 64 to 512 tokens": Load(21, 1, (64, 512)),
    "First token, 513 to 2,048 tokens": Load(11, 1, (513, 2048)),
    "First token, 4,000 to 8,000 tokens": Load(3, 1, (4000, 8000)),
    "32 requests, 16 at a time": Load(3, 32, (64, 1024), (8, 64)),
}


def connect_switch(path: str) -> mmap.mmap:
    """While the file's one byte is 0, calls in this process take the full path."""
    with open(path, "r+b") as file:
        switch = mmap.mmap(file.fileno(), 1)
    describe = replay._describe
    replay._describe = lambda *call: bool(switch[0]) and describe(*call)
    return switch


if _SWITCH_VARIABLE in os.environ:  # SGLang's scheduler imports the main module again
    connect_switch(os.environ[_SWITCH_VARIABLE])


@contextmanager
def vllm(folder: str) -> Iterator[Serve]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    llm = LLM(
        folder, load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False,
        attention_backend="TWINHULL_SPARSE_MLA",
        max_model_len=_CONTEXT, max_num_seqs=_RUNNING, max_num_batched_tokens=_CONTEXT,
        kv_cache_memory_bytes=2**29, gpu_memory_utilization=0.02,
        compilation_config={"cudagraph_capture_sizes": [1, 8, 16, 128, 256, 384, 512]},
    )  # fmt: skip
    yield lambda prompts, counts: llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in counts],
        use_tqdm=False,
    )
    llm.llm_engine.engine_core.shutdown()


@contextmanager
def sglang(folder: str) -> Iterator[Serve]:
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
    from sglang.srt.entrypoints.engine import Engine

    engine = Engine(
        model_path=folder, load_format="dummy", skip_tokenizer_init=True, disable_radix_cache=True,
        attention_backend="twinhull_sparse_mla",
        context_length=_CONTEXT, max_running_requests=_RUNNING, chunked_prefill_size=_CONTEXT,
        max_total_tokens=_CACHED_TOKENS, mem_fraction_static=0.99,
        cuda_graph_bs_decode=[1, 8, 16], sampling_backend="pytorch", sleep_on_idle=True,
    )  # fmt: skip
    yield lambda prompts, counts: engine.generate(
        input_ids=prompts,
        sampling_params=[
            {"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for count in counts
        ],
    )
    engine.shutdown()


def batches(load: Load) -> Iterator[tuple[list[list[int]], list[int]]]:
    draw = random.Random(0).randint
    for _ in range(load.batches):
        lengths = [draw(*load.prompt_tokens) for _ in range(load.requests)]
        yield random_prompts(lengths, VOCAB_SIZE), [draw(*load.answer_tokens) for _ in lengths]


def compare(serve: Serve, switch: mmap.mmap, load: Load) -> str:
    """The median milliseconds without and with, and the least, median and most speed-up."""
    times: tuple[list[float], list[float]] = [], []
    for number, batch in enumerate(batches(load)):
        for is_on in (number % 2, 1 - number % 2):
            switch[0] = is_on
            start = time.perf_counter()
            serve(*batch)
            times[is_on].append(1e3 * (time.perf_counter() - start))
    gains = [without / replayed for without, replayed in zip(*times, strict=True)]
    medians = (f"{statistics.median(samples):.1f}" for samples in times)
    spread = f"{statistics.median(gains):.2f}× ({min(gains):.2f} to {max(gains):.2f})"
    return " | ".join([*medians, spread])


def main() -> None:
    engines = {"vllm": vllm, "sglang": sglang}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("engine", choices=engines)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model_config("DeepSeek-V3.2", _LAYERS)))
        (path := Path(folder, "switch")).write_bytes(b"\1")
        os.environ.update(LOOPBACK | {USAGE_DIR_VARIABLE: folder, _SWITCH_VARIABLE: str(path)})
        switch = connect_switch(str(path))
        with engines[args.engine](folder) as serve:
            serve(*next(batches(Load(1, 2, (16, 63), (4, 4)))))
            switch[0] = 0  # the engine compiles for these lengths, and replay learns none of them
            for load in LOADS.values():
                for prompts, counts in batches(load):
                    serve(prompts, counts)
            if not {backend for _, backend in read_usage(folder)} & {"triton", "hopper"}:
                raise AssertionError("twinhull's kernels did not serve")
            print("| Work | Without, ms | With, ms | Speed-up |\n| --- | --: | --: | --: |")
            for name, load in LOADS.items():
                print(f"| {name} | {compare(serve, switch, load)} |", flush=True)


if __name__ == "__main__":
    main()
