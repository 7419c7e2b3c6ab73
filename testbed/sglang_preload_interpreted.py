"""As sglang_preload.py, for the servers whose Triton kernels run in the interpreter."""

import os
from importlib import import_module

from testbed.interpreter import skip_idle_work

os.environ["TRITON_INTERPRET"] = "1"
skip_idle_work()
import_module("testbed.sglang_preload")
