"""Imported once by the process that test engines are forked from. Loads no general plugin."""

import gc
import os
import sys
from importlib import import_module

if "vllm" not in sys.modules:  # otherwise vllm_preload_interpreted.py has chosen
    os.environ.pop("TRITON_INTERPRET", None)
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
sys.dont_write_bytecode = False

for module in (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm_plugin.cpu.worker",
    "testbed.vllm_engine",
):
    import_module(module)

# vLLM inspects each new architecture in a fresh interpreter, only to keep CUDA uninitialised.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
# Having looked for a GPU counts as having started CUDA, and vLLM would then spawn its workers.
import_module("vllm.utils.system_utils").cuda_is_in_bad_fork = lambda: False
gc.freeze()  # vLLM collects several times as it starts
