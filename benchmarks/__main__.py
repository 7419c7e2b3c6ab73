"""Time twinhull beside its rivals on this GPU, and print the results as Markdown."""

import argparse
import json
import os
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import torch
import triton

from benchmarks import suite_job
from benchmarks.before import PACKAGE, copy_operators
from benchmarks.harness import SUITES, hardware_limits
from benchmarks.jobs import Failure, Job, run_jobs
from benchmarks.tables import LAYERS, Section, markdown
from testbed import older_gpu

_HOPPER = 90
# The older GPUs whose code Hopper runs by default, and the suites that it leaves out for them.
_LEFT_OUT = {
    80: ("small_operators", "scaling"),
    89: ("small_operators", "scaling", "sparse_prefill", "encoder"),
}
_MODELS = {
    "V3.2, bf16 cache": ("DeepSeek-V3.2", "auto"),
    "V3.2, fp8 cache": ("DeepSeek-V3.2", "fp8_ds_mla"),
    "GLM-5.2, bf16 cache": ("GLM-5.2-FP8", "auto"),
}


def kernel_jobs(args: argparse.Namespace, own: int, scratch: Path) -> list[Job]:
    if args.before:
        copy_operators(args.before, scratch)
    jobs, memory = [], (suite_job.PEAK_BYTES, suite_job.WAITING_BYTES)
    for arch in args.sm or ([*_LEFT_OUT, own] if own == _HOPPER else [own]):
        variables, left_out = {}, [LAYERS]
        if arch != own:
            variables = older_gpu.variables(arch)
            left_out += () if args.suites else _LEFT_OUT.get(arch, ())
        for suite in args.suites or SUITES:
            if suite not in left_out:
                run = partial(suite_job.time_suite, suite, args.match, args.before and scratch)
                jobs.append(Job((f"sm{arch}", suite), run, *memory, variables))
    return sorted(jobs, key=lambda job: job.name[1] != "jet_kernels")  # fla compiles longest


def layer_jobs(args: argparse.Namespace) -> list[Job]:
    if args.suites and LAYERS not in args.suites:
        return []
    from benchmarks.layers import GPU_BYTES, figures

    return [
        Job((LAYERS, title), partial(figures, *model), GPU_BYTES, GPU_BYTES)
        for title, model in _MODELS.items()
        if args.match in title
    ]


def setup(section: str, own: int) -> str:
    gpu = torch.cuda.get_device_name()
    software = f"torch {torch.__version__}, Triton {triton.__version__}"
    if section == LAYERS:
        return f"{gpu}, vLLM {version('vllm')}, {software}"
    flops, traffic = (rate / 1e6 for rate in hardware_limits())
    code = "" if section == f"sm{own}" else f" running {section} code"
    return f"{gpu}{code}, {software}; limits {flops:.0f} TFLOP/s in bf16 and {traffic:.2f} TB/s"


def parse_arguments() -> tuple[argparse.Namespace, int]:
    """Also this GPU's architecture."""
    names = LAYERS, *SUITES
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--sm", type=int, action="append", help="on Hopper, only this GPU's code")
    parser.add_argument("--match", default="", help="only the rows whose name contains this")
    parser.add_argument("--before", type=Path, help="also time the operators of this checkout")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(names):
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    if args.before and not (args.before / PACKAGE / "__init__.py").is_file():
        parser.error(f"{args.before} is no checkout of twinhull: it has no {PACKAGE} package")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")
    major, minor = torch.cuda.get_device_capability()
    own = 10 * major + minor
    possible = [*older_gpu.SHARED_MEMORY, own] if own == _HOPPER else [own]
    if set(args.sm or ()) - set(possible):
        parser.error(f"on this GPU, --sm takes {', '.join(map(str, possible))}")
    return args, own


def main(scratch: Path) -> None:
    (args, own), began = parse_arguments(), time.monotonic()
    stages = kernel_jobs(args, own, scratch), layer_jobs(args)
    names = sorted({job.name[0] for job in chain(*stages)})
    sections = {name: Section(setup=setup(name, own), tables={}) for name in names}
    torch.cuda.empty_cache()
    room, failed = (torch.cuda.mem_get_info()[0], len(os.sched_getaffinity(0))), []
    for job, result in chain.from_iterable(run_jobs(jobs, *room) for jobs in stages):
        print(f"{time.monotonic() - began:.0f} s:", *job.name, file=sys.stderr)
        if isinstance(result, Failure):
            print(result.reason, file=sys.stderr)
            failed.append(" ".join(job.name))
            continue
        sections[job.name[0]]["tables"][job.name[1]] = result
        if args.json:
            args.json.write_text(json.dumps(sections, indent=1) + "\n")
    for name, section in sections.items():
        if section["tables"]:
            print(f"### {name}\n\n{markdown(name, section)}")
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
