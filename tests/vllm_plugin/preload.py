"""Imported once by the process that test engines are forked from. Loads no general plugin."""

import os
import sys
from importlib import import_module

os.environ.pop("TRITON_INTERPRET", None)
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
sys.dont_write_bytecode = False

for module in ("vllm.entrypoints.llm", "vllm_plugin.cpu.worker", "tests.vllm_plugin.harness"):
    import_module(module)
