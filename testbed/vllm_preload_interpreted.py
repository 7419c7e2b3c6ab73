"""As vllm_preload.py, for the engines of vllm_interpreted.py."""

import os
import sys
from importlib import import_module

from testbed.interpreter import skip_idle_work
from testbed.vllm_interpreted import OPTIONS, use_the_gpu_runner

os.environ.update(OPTIONS["env"], OMP_NUM_THREADS="1")
sys.dont_write_bytecode = False
use_the_gpu_runner()
skip_idle_work()
import_module("testbed.vllm_preload")
