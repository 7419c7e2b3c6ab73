"""`python -m testbed.shared_gpu MODULE ...` runs an engine's server beside others on one GPU.

It claims its memory as it starts its first worker. Where that is safe a worker is forked, which
spares it the engine's imports; setting VLLM_WORKER_MULTIPROC_METHOD leaves them as they are.
"""

import ctypes
import os
import runpy
import sys
from functools import partial
from multiprocessing.context import ForkProcess
from multiprocessing.process import BaseProcess

_CUDA_ERROR_NOT_INITIALIZED = 3
_WITHOUT_GPU = {"run_detokenizer_process"}


def cuda_has_started():
    """A fork of this process could then not use it. A library may start it unknown to torch."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def prepare_workers():
    start, may_fork = BaseProcess.start, "VLLM_WORKER_MULTIPROC_METHOD" not in os.environ

    def start_worker(process):
        # Imported late, since the engines set variables before they import torch.
        from testbed.compile_once import tuning_little
        from testbed.gpu_memory import claim_until_exit

        claim_until_exit()
        if target := process._target:
            needs_no_gpu = getattr(target, "__name__", None) in _WITHOUT_GPU
            if may_fork and (needs_no_gpu or not cuda_has_started()):
                process.__class__ = ForkProcess
            process._target = partial(tuning_little, target)
        start(process)

    BaseProcess.start = start_worker


if __name__ == "__main__":
    del sys.argv[0]
    prepare_workers()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
