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
    claim = _locked(_GPU_LOCK, fcntl.LOCK_EX) if gib == WHOLE_GPU else None
    gib = int(min(gib, pool))
    while not (claim := claim or _try_to_claim(gib, pool)):
        time.sleep(0.2)
    _wait_until_free(gib)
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
    folder = kept_folder("gpu-memory")
    with _locked(folder / "turn", fcntl.LOCK_EX), ExitStack() as held:
        try:
            held.enter_context(_locked(_GPU_LOCK, fcntl.LOCK_SH | fcntl.LOCK_NB))
        except BlockingIOError:
            return None
        for slot in range(pool):
            with suppress(BlockingIOError):
                held.enter_context(_locked(folder / str(slot), fcntl.LOCK_EX | fcntl.LOCK_NB))
                gib -= 1
            if not gib:
                return held.pop_all()
    return None


def _locked(path, how):
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, how)
        return stack.pop_all()
