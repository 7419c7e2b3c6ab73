"""vLLM's GPU model runner on the CPU, under Triton's interpreter: only that runner speculates.

`Engine(model, **OPTIONS)` starts it.
"""

from pkgutil import resolve_name
from unittest.mock import patch


def _use_the_gpu_runner():
    # vLLM turns Triton off unless it finds one active driver.
    with patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True):
        resolve_name("vllm.triton_utils")
    platform = resolve_name("vllm_plugin.cpu.platform:TwinhullPlatform")
    platform.uses_standalone_cpu_model_runner = classmethod(lambda cls: False)
    worker = resolve_name("vllm_plugin.cpu.worker")
    worker.StandaloneCPUModelRunner = resolve_name("vllm.v1.worker.cpu.model_runner:CPUModelRunner")
    registry = resolve_name("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()  # as in vllm_preload.py


OPTIONS = {"fresh": True, "setup": _use_the_gpu_runner, "env": {"TRITON_INTERPRET": "1"}}
