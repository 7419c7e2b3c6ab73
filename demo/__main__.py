"""For each scene: starts a real server, checks its answer and the operators that ran, stops it."""

import argparse
import os
import signal
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from demo.progress import show, waiting
from twinhull.tables import print_table

_NAMES = "chat, sparse_mla, deepseek_v4, glm53, jet and vision"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("scenes", nargs="*", help=f"any of {_NAMES} (default: all)")
    arguments = parser.parse_args()
    if find_spec(arguments.engine) is None:
        parser.error(f"{arguments.engine} is not installed here; `make demo` sets it up")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice on faster kernels
    # Servers have their own session, so only unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    print(f"Small models, served by {arguments.engine} with twinhull")
    with waiting("loading", "torch and transformers"):
        from demo.scenes import SCENES, perform

        engine = import_module(f"demo.{arguments.engine}")
    if unknown := [name for name in arguments.scenes if name not in engine.SCENES]:
        parser.error(f"no scene {unknown[0]!r}; choose from {', '.join(engine.SCENES)}")
    scenes = SCENES | getattr(engine, "OWN_SCENES", {})
    chosen = arguments.scenes or engine.SCENES
    rows, failures = [], 0
    for number, name in enumerate(chosen, 1):
        print(f"\n[{number}/{len(chosen)}] {scenes[name].title}", flush=True)
        try:
            rows.append((name, "ok", perform(scenes[name], partial(engine.serve, name))))
        except (AssertionError, OSError, RuntimeError) as error:  # the next may need no download
            show("FAILED", error)
            rows.append((name, "FAILED", str(error).partition("\n")[0]))
            failures += 1
    print()
    print_table("Summary", ("Scene", "Result", "Detail"), rows)
    if failures:
        sys.exit(f"{failures} of {len(rows)} scenes failed. `twinhull doctor` may say why.")
    print("Next: `twinhull plan MODEL --gpu NAME --gpus N` prints the command for your model.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
