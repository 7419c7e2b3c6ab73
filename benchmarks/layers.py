"""Whole sparse layers in vLLM, on twinhull's backend and on vLLM's own.

A decode step's figure is the GPU's time for the model's CUDA graph, over the number of layers. With
drafts, that graph is the step which verifies them. GLM-5.3-Flash runs only its sparse attention.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import layer_models, layer_steps
from benchmarks.harness import OURS
from benchmarks.layer_models import GLM_53, MODELS
from benchmarks.stepping import LONGEST_ANSWER
from shared_ops.runtime.devices import gpu_of
from testbed.cases.sparse_mla import VOCAB_SIZE
from testbed.logprobs import Answer, random_prompts
from testbed.vllm_engine import Engine
from vllm_plugin.names import SPARSE_MLA_BACKEND

RIVAL = "FLASHMLA_SPARSE"
GPU_BYTES = 24 * 2**30  # both engines, estimated: with four layers and drafts they peaked at 19 GiB

_REQUESTS = 32
_CHUNK = 8192  # tokens a prefill step; other sizes would have DeepGEMM compile more kernels
_CHECKED_STEPS = 64
_ROUNDS = 3

Engines = dict[str, Engine]
Figures = dict[str, dict[str, float]]  # by work, then by backend; less is better


@dataclass(frozen=True)
class Setting:
    release: str
    kv_cache_dtype: str = "auto"
    drafts: int = 0
    linear_backend: str = "auto"  # "cutlass" compiles nothing, and so starts sooner
    layers: int = 8
    context: int = 32_768  # of batch 1
    batch_context: int = 8192  # of batch 32
    longest: int = 131_072  # a second prompt whose first token is timed
    kernels: bool = False  # print a decode step's kernels

    def tokens(self, requests: int) -> int:
        return requests * (1 + self.drafts)


def engine_options(setting: Setting) -> dict[str, Any]:
    """vLLM's defaults, less the start-up work for batches that never come."""
    longest = max(setting.longest, setting.context, setting.batch_context) + LONGEST_ANSWER
    rows = max(longest, _REQUESTS * setting.batch_context)
    rows += _REQUESTS * (2048 if setting.release == GLM_53 else 512)  # answers, and linear states
    row_bytes = 1000 if setting.kv_cache_dtype.startswith("fp8") else 1400  # with room for padding
    options: dict[str, Any] = {
        "kv_cache_dtype": setting.kv_cache_dtype,
        "kv_cache_memory_bytes": rows * row_bytes * (setting.layers + bool(setting.drafts)),
        "max_model_len": longest,
        "max_num_seqs": _REQUESTS,
        "max_num_batched_tokens": _CHUNK,
        "enable_prefix_caching": False,
        "compilation_config": {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": [1, _REQUESTS],
        },
        "kernel_config": {"enable_jit_warmup": False, "linear_backend": setting.linear_backend},
        "setup": partial(layer_models.set_up_engine, setting.release),
    }
    if setting.drafts:
        drafting = {"method": "mtp", "num_speculative_tokens": setting.drafts}
        options["speculative_config"] = drafting | {"moe_backend": "triton"}
    if setting.release == GLM_53:
        options |= {"language_model_only": True, "additional_config": {"decode_backend": "stock"}}
    return options


def start(folder: Path, name: str, setting: Setting) -> Engine:
    backend = SPARSE_MLA_BACKEND if name == OURS else name
    return Engine(folder, attention_backend=backend, **engine_options(setting))


def long_answer(engine: Engine) -> Answer:
    prompts = random_prompts([_CHUNK - _CHECKED_STEPS], VOCAB_SIZE)
    return engine.generate(prompts, max_tokens=_CHECKED_STEPS)[0]


def check_agreement(answer: Answer, judge: Engine) -> None:
    """The log-probabilities of a prompt's second half and of its answer, against the judge's.

    Near-ties swap keys, so the yardstick is what replacing the first half does.
    """
    (other,) = random_prompts([_CHUNK // 2], VOCAB_SIZE, seed=1)
    sequences = answer.sequence, other + answer.sequence[len(other) :]
    same, changed = (judge.generate([x], max_tokens=1)[0].prompt_logprobs for x in sequences)
    scores = torch.tensor([[*(answer.prompt_logprobs or ()), *answer.logprobs], same, changed])
    parts = scores[:, len(other) : -_CHECKED_STEPS], scores[:, -_CHECKED_STEPS:]
    for phase, (found, expected, moved) in zip(("prefill", "decode"), parts, strict=True):
        gap, yardstick = (found - expected).abs().mean(), (moved - expected).abs().mean()
        print(summary := f"{phase} differs by {gap:.3g}, and two contexts by {yardstick:.3g}")
        if not gap < yardstick / 2:
            raise AssertionError(summary)


def warm_up(engine: Engine, setting: Setting) -> None:
    """Leaves the large batch decoding."""
    engine.call(layer_steps.begin_batch, 1, setting.context)
    engine.call(layer_steps.begin_batch, _REQUESTS, setting.batch_context)
    engine.call(layer_steps.step_kernels, setting.tokens(_REQUESTS))


def time_decode(engines: Engines, setting: Setting, requests: int, context: int) -> Figures:
    work = f"{'Verify' if setting.drafts else 'Decode'}, batch {requests} at {context:,}"
    tokens, times = setting.tokens(requests), defaultdict(list)
    for _ in range(_ROUNDS):
        for name, engine in engines.items():
            times[name].append(engine.call(layer_steps.step_microseconds, tokens))
    figures: Figures = defaultdict(dict)
    for name, engine in engines.items():
        kernels = engine.call(layer_steps.step_kernels, tokens)
        totals = {
            "µs a layer": statistics.median(times[name]),
            "its kernels end to end": sum(kernel.us for kernel in kernels),
            "launches a layer": len(kernels),
        }
        for unit, total in totals.items():
            figures[f"{work}: {unit}"][name] = total / setting.layers
        if setting.kernels:
            print(f"\n{work}, {name}: start and length in µs")
            print(*(f"{x.start_us:8.1f} {x.us:6.1f}  {x.name[:80]}" for x in kernels), sep="\n")
    return figures


def time_first_token(engines: Engines, length: int) -> Figures:
    """Leaves that request decoding."""
    times = {name: x.call(layer_steps.begin_batch, 1, length) for name, x in engines.items()}
    return {f"First token at {length:,}: ms": {name: 1e3 * x for name, x in times.items()}}


def figures(
    release: str, kv_cache_dtype: str, before_timing: Callable[[], None], **sizes: Any
) -> Figures:
    """Off Hopper, vLLM's backend cannot run, and twinhull's decode is checked by its prefill."""
    setting = Setting(release, kv_cache_dtype, **sizes)
    folder = layer_models.checkpoint(release, setting.layers, bool(setting.drafts))
    names = (OURS, RIVAL) if gpu_of(torch.device("cuda")).arch == 90 else (OURS,)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        engines = {name: start(folder, name, setting) for name in names}
        for engine in engines.values():
            stack.push(engine)
        list(threads.map(Engine.__enter__, engines.values()))
        check_agreement(long_answer(engines[OURS]), engines[names[-1]])
        if "sparse_mla_attention" not in dict(engines[OURS].usage()):
            raise AssertionError("twinhull's attention did not run")
        list(threads.map(lambda engine: warm_up(engine, setting), engines.values()))
        before_timing()
        found = time_decode(engines, setting, _REQUESTS, setting.batch_context)
        found |= time_first_token(engines, setting.context)
        found |= time_decode(engines, setting, 1, setting.context)
        return dict(found | time_first_token(engines, setting.longest))


def print_figures(found: Figures) -> None:
    for work, by_name in found.items():
        ours, theirs = by_name[OURS], by_name.get(RIVAL)
        rival = f"{theirs:.1f} ({theirs / ours:.2f}×)" if theirs else "–"
        print(f"| {work} | {ours:.1f} | {rival} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("release", choices=MODELS)
    for field in fields(Setting)[1:]:
        how: Any = {"action": "store_true"} if field.type is bool else {"type": field.type}
        parser.add_argument(f"--{field.name.replace('_', '-')}", default=field.default, **how)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU")
    found = figures(**vars(args), before_timing=lambda: None)
    print(f"\n{args.release} on {torch.cuda.get_device_name()}, cache {args.kv_cache_dtype}\n")
    print(f"| Work | {OURS} | {RIVAL} |\n| --- | --: | --: |")
    print_figures(found)


if __name__ == "__main__":
    main()
