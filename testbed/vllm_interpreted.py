"""vLLM's GPU model runner on the CPU, under Triton's interpreter.

Only that runner speculates, or shares a request's cache among ranks. `Engine(model, **OPTIONS)` and
`serve(model, **SERVER)` start it; importing this module starts nothing.
"""

from pkgutil import resolve_name
from unittest.mock import patch

_INTERPRET = {"TRITON_INTERPRET": "1"}
OPTIONS = {"preload": "testbed.vllm_preload_interpreted", "env": _INTERPRET}
SERVER = OPTIONS | {"env": _INTERPRET | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}}


def use_the_gpu_runner():
    """For this process, and those that are forked from it."""
    # vLLM turns Triton off unless it finds one active driver.
    with patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True):
        resolve_name("vllm.triton_utils")
    # Its merge of context-parallel ranks asks a kernel for these, as of a compiled one.
    resolve_name("triton.runtime.interpreter:InterpretedFunction").constexprs = property(
        lambda kernel: [
            k for k, kind in kernel.fn.__annotations__.items() if "constexpr" in str(kind)
        ]
    )
    platform = resolve_name("vllm_plugin.cpu.platform:TwinhullPlatform")
    platform.uses_standalone_cpu_model_runner = classmethod(lambda cls: False)
    worker = resolve_name("vllm_plugin.cpu.worker")
    worker.StandaloneCPUModelRunner = resolve_name("vllm.v1.worker.cpu.model_runner:CPUModelRunner")
