"""Time twinhull's kernels beside their rivals on this GPU."""

import argparse
import json
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.harness import SUITES, Timing, hardware_limits, measure


def describe(timing: Timing) -> str:
    cells = [
        f"{timing.name}: {timing.ours_us:.1f} µs",
        f"{timing.floor_us / timing.ours_us:.0%} of the limit",
        f"host {timing.host_us:.0f} µs",
        f"{timing.extra_mb:.0f} MB",
        *(f"{name} {us:.1f} ({us / timing.ours_us:.2f}×)" for name, us in timing.rivals_us.items()),
        *(f"{name} skipped: {reason}" for name, reason in timing.skipped.items()),
    ]
    return " | ".join(cells)


def run_suite(suite: str, pattern: str) -> list[Timing]:
    timings = []
    for case in import_module(f"benchmarks.{suite}").cases():
        if pattern in case.name:
            timings.append(measure(case))
            print(describe(timings[-1]), flush=True)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--match", default="", help="only the rows whose name contains this")
    parser.add_argument("--json", type=Path, help="also write the timings to this file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")

    torch.manual_seed(0)
    flops_rate, byte_rate = hardware_limits()
    setup = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}; "
        f"measured limits {flops_rate / 1e6:.0f} TFLOP/s in bf16 and {byte_rate / 1e6:.2f} TB/s"
    )
    print(setup)
    with torch.inference_mode():
        suites = {suite: run_suite(suite, args.match) for suite in args.suites or SUITES}
    if args.json:
        rows = {suite: [asdict(timing) for timing in timings] for suite, timings in suites.items()}
        args.json.write_text(json.dumps({"setup": setup, "suites": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
