"""Whole sparse layers in vLLM, on twinhull's backend and on vLLM's own.

The model is a few layers with dense MLPs and random block-fp8 weights, at the widths that one of
eight tensor ranks holds. So few layers cannot hide the host, so a decode step counts its kernels'
own time, from the profiler, over the number of layers.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.autograd import DeviceType

from benchmarks.stepping import LONGEST_ANSWER, SETTLING_STEPS, Batch
from testbed.cases import sparse_mla_weights as weights
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.cases.sparse_mla_released import RELEASES, released_config
from testbed.logprobs import random_prompts
from testbed.vllm_engine import Engine
from vllm_plugin.names import SPARSE_MLA_BACKEND

_RANKS = 8
_BATCHES = (1, 32)
_PROFILED_STEPS = 20
_ATTENTION_GAIN = 16  # so that the answer depends on the keys that were selected
_CACHE_BYTES = 24 * 2**30

Figures = dict[str, float]


def write_model(folder: Path, release: str, layers: int) -> None:
    config = released_config(release)
    config |= {"vocab_size": VOCAB_SIZE, "eos_token_id": 1, "pad_token_id": None}
    config |= {"num_hidden_layers": layers, "first_k_dense_replace": layers, "n_routed_experts": 16}
    for field in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        config[field] //= _RANKS
    if "indexer_types" in config:
        config["indexer_types"] = config["indexer_types"][:layers]
        config["mlp_layer_types"] = ["dense"] * layers
    config["quantization_config"].pop("modules_to_not_convert", None)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = weights.random_tensors(config, True, _ATTENTION_GAIN, device)
    weights.write_checkpoint(folder, config, tensors, VOCAB_SIZE)


def first_token_seconds(llm: Any, length: int) -> float:
    batch = Batch(llm.llm_engine, f"prefill-{length}", random_prompts([length], VOCAB_SIZE, length))
    seconds, _ = batch.run_until(1)
    batch.abort()
    return seconds


def decode_step(llm: Any, requests: int, context: int) -> tuple[float, float]:
    """A step's microseconds on the GPU, and its launches."""
    prompts = random_prompts([context] * requests, VOCAB_SIZE, requests)
    batch = Batch(llm.llm_engine, f"decode-{requests}", prompts)
    batch.run_until(SETTLING_STEPS)
    with torch.profiler.profile() as profile:
        for _ in range(_PROFILED_STEPS):
            batch.step()
    batch.abort()
    events = (event for event in profile.events() if event.device_type == DeviceType.CUDA)
    times = [event.device_time for event in events if not event.is_user_annotation]
    return sum(times) / _PROFILED_STEPS, len(times) / _PROFILED_STEPS


def scores(engine: Engine, length: int) -> torch.Tensor:
    """Log-probabilities of a prompt's second half: after its own first half, and after another."""
    first, other, second = random_prompts([length // 2] * 3, VOCAB_SIZE)
    answers = engine.generate([first + second, other + second], max_tokens=1)
    return torch.tensor([answer.prompt_logprobs[-len(second) :] for answer in answers])


def check_agreement(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Near-ties swap keys, so the yardstick is what replacing the earlier keys does."""
    gap, yardstick = (ours - theirs).abs().mean(), (theirs[0] - theirs[1]).abs().mean()
    if not gap < yardstick / 2:
        raise AssertionError(
            f"the backends differ by {gap:.3g}, and two contexts by {yardstick:.3g}"
        )


def measure(engine: Engine, args: argparse.Namespace) -> Figures:
    figures = {
        f"First token at {length:,}, ms": 1e3 * engine.call(first_token_seconds, length)
        for length in (args.context, 4 * args.context)
    }
    for requests in _BATCHES:
        time, launches = engine.call(decode_step, requests, args.context)
        figures[f"Decode, batch {requests}, µs a layer"] = time / args.layers
        figures[f"Decode, batch {requests}, launches a layer"] = launches / args.layers
    return figures


def compare(folder: Path, args: argparse.Namespace) -> tuple[Figures, Figures]:
    """The rival's figures, then twinhull's."""
    options: dict[str, Any] = {
        "max_model_len": 4 * args.context + LONGEST_ANSWER,
        "max_num_seqs": max(_BATCHES),
        "kv_cache_memory_bytes": _CACHE_BYTES,
        "kv_cache_dtype": args.kv_cache_dtype,
    }
    if args.drafts:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": args.drafts}
    with Engine(folder, attention_backend=args.rival, **options) as engine:
        expected, theirs = scores(engine, args.context // 4), measure(engine, args)
    with Engine(folder, attention_backend=SPARSE_MLA_BACKEND, **options) as engine:
        check_agreement(scores(engine, args.context // 4), expected)
        if "sparse_mla_attention" not in dict(engine.usage()):
            raise AssertionError("twinhull's attention did not run")
        return theirs, measure(engine, args)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("release", choices=RELEASES)
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--rival", default="FLASHMLA_SPARSE", help="another --attention-backend")
    parser.add_argument("--drafts", type=int, default=0, help="time MTP steps with this many")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--context", type=int, default=32_768)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    with TemporaryDirectory() as folder:
        write_model(Path(folder), args.release, args.layers)
        theirs, ours = compare(Path(folder), args)
    print(f"{args.release} on {torch.cuda.get_device_name()}, cache {args.kv_cache_dtype}\n")
    print(f"| Work | twinhull | {args.rival} |\n| --- | --: | --: |")
    for work, figure in ours.items():
        print(f"| {work} | {figure:.1f} | {theirs[work]:.1f} ({theirs[work] / figure:.2f}×) |")


if __name__ == "__main__":
    main()
