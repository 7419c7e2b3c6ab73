"""A GPU's memory among tests that run side by side: each waits until its claim fits.

A claim is a file lock for each GiB, so it ends when its processes do. Only `pytest --gpu` sets the
pool's size, and without that nothing waits.
"""

import fcntl
import gc
import math
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch

from testbed.folders import kept_folder

POOL_VARIABLE = "TESTBED_POOL_GIB"
_CLAIM_VARIABLE = "TESTBED_CLAIM_GIB"
SMALL_ENGINE_GIB = 2
WHOLE_GPU = math.inf
# Locked exclusively for the whole GPU. Other claims share it, as do the suites in the Makefile.
_GPU_LOCK = __file__
_MOST_QUERIES = 40
_QUEUED_GIB = 5  # an engine at a released model's widths


def is_shared():
    return POOL_VARIABLE in os.environ


@contextmanager
def claimed(gib):
    """For this process's own tensors. Not to be nested, nor entered while its engine runs."""
    with _claim(gib):
        try:
            yield
        finally:
            release_cached()


def release_cached():
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def claim_variables(gib):
    """For an engine, which claims the memory itself, once its imports are done."""
    return {_CLAIM_VARIABLE: str(gib)}


@cache
def claim_until_exit():
    return _claim(float(os.environ[_CLAIM_VARIABLE]))


def _claim(gib):
    if not is_shared():
        return ExitStack()
    pool = int(os.environ[POOL_VARIABLE])
    slots = int(min(gib, pool))
    if gib == WHOLE_GPU:
        claim = _locked(_GPU_LOCK, fcntl.LOCK_EX)
    elif gib >= _QUEUED_GIB:
        claim = _claim_in_turn(slots, pool)
    else:
        while not (claim := _try_to_claim(slots, pool)):
            time.sleep(0.2)
    _wait_until_free(slots)
    return claim


def _wait_until_free(gib):
    """The driver frees a process's memory a little after its locks have gone."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or 0
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.free", "--format=csv,noheader"]
    for _ in range(_MOST_QUERIES if shutil.which(query[0]) else 0):
        mib = subprocess.run(query, capture_output=True, text=True).stdout.partition(" ")[0]
        if not mib.isdigit() or int(mib) >= gib << 10:
            return
        time.sleep(0.5)


def _try_to_claim(gib, pool):
    """All or nothing, so that no two wait for each other's part."""
    with ExitStack() as held:
        try:
            held.enter_context(_locked(_GPU_LOCK, fcntl.LOCK_SH | fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        return held.pop_all() if _take_free(held, gib, pool) == gib else None


def _claim_in_turn(gib, pool):
    """One at a time keeps what comes free. Smaller claims would otherwise pass it to the end."""
    with _locked(kept_folder("gpu-memory") / "queue", fcntl.LOCK_EX), ExitStack() as held:
        held.enter_context(_locked(_GPU_LOCK, fcntl.LOCK_SH))
        while gib := gib - _take_free(held, gib, pool):
            time.sleep(0.2)
        return held.pop_all()


def _take_free(held, most, pool):
    """Adds free GiB to `held`, and returns how many."""
    folder, taken = kept_folder("gpu-memory"), 0
    with _locked(folder / "turn", fcntl.LOCK_EX):
        for slot in range(pool):
            with suppress(BlockingIOError):
                held.enter_context(_locked(folder / str(slot), fcntl.LOCK_EX | fcntl.LOCK_NB))
                taken += 1
            if taken == most:
                break
    return taken


def _locked(path, how):
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, how)
        return stack.pop_all()
