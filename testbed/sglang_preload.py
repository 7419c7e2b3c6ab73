"""Imported once by the process that SGLang's test runners and servers are forked from."""

import gc
import os
import sys
from importlib import import_module

from testbed.sglang_server import unused_models

if "testbed.sglang_preload_interpreted" not in sys.modules:
    os.environ.pop("TRITON_INTERPRET", None)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # every fork would compile SGLang's helpers again
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
sys.dont_write_bytecode = False

import_module("sglang.srt.plugins").load_plugins()
for module in (
    "sglang.benchmark.model_batch",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
):
    import_module(module)
gc.freeze()
