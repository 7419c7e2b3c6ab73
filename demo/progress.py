"""The demo's lines, and a sign of life during each wait."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_A_DOT = 2


def show(label: str, text: object, end: str = "\n") -> None:
    print(f"  {label:<11}{text}", end=end, flush=True)


@contextmanager
def waiting(label: str, text: str) -> Iterator[None]:
    """One line that grows by dots, which suits a log as well as a terminal, then the time taken."""
    done, start = threading.Event(), time.monotonic()

    def tick() -> None:
        while not done.wait(_SECONDS_A_DOT):
            print(".", end="", flush=True)

    show(label, f"{text} .", end="")
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        print(f" {time.monotonic() - start:.0f} s", flush=True)
