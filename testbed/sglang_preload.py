"""Imported once by the process that SGLang's test runners are forked from."""

import gc
import os
import sys
from importlib import import_module

from testbed.sglang_server import unused_models

os.environ.pop("TRITON_INTERPRET", None)
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # every fork would compile SGLang's helpers again
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
sys.dont_write_bytecode = False

import_module("sglang.srt.plugins").load_plugins()
for module in ("sglang.benchmark.model_batch", "sglang.srt.models.registry"):
    import_module(module)
gc.freeze()
