"""For each scene: starts a real server, prints its answer and the operators that ran, stops it."""

import argparse
import os
import signal
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("scenes", nargs="*", help="chat, sparse_mla, jet or vision (default: all)")
    arguments = parser.parse_args()
    if find_spec(arguments.engine) is None:
        parser.error(f"{arguments.engine} is not installed here; `make demo` sets it up")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Servers have their own session, so only unwinding stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from demo.scenes import SCENES, perform

    engine = import_module(f"demo.{arguments.engine}")
    if unknown := [name for name in arguments.scenes if name not in engine.SCENES]:
        parser.error(f"no scene {unknown[0]!r}; choose from {', '.join(engine.SCENES)}")
    scenes = SCENES | getattr(engine, "OWN_SCENES", {})
    failed = []
    for name in arguments.scenes or engine.SCENES:
        try:
            perform(scenes[name], partial(engine.serve, name))
        except (AssertionError, OSError, RuntimeError) as error:  # the next may need no download
            print(f"  FAILED: {error}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
