"""SGLang on the CPU with speculation, whose kernels then run in Triton's interpreter."""

import runpy
import sys
from pkgutil import resolve_name

from testbed.server import Server
from testbed.sglang_server import SglangServer, unused_models


class InterpretedServer(SglangServer):
    def __init__(self, model, *flags):
        env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1"}
        env["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
        launcher = (sys.executable, "-m", __name__, "--model-path", model)
        Server.__init__(self, [*launcher, *flags], env)


if __name__ == "__main__":
    resolve_name("sglang.srt.plugins:load_plugins")()
    # For an XPU, SGLang has these kernels in Triton.
    resolve_name("sglang.kernels.ops.speculative.spec_tree")._is_xpu = True
    resolve_name("sglang_plugin.sparse_mla.speculation").OFFERED = True
    platform = resolve_name("sglang.srt.platforms").current_platform
    platform.supports_speculative_algorithm = lambda algorithm: True
    resolve_name("torch.cuda").synchronize = lambda: None
    runpy.run_module("testbed.sglang_forking", run_name="__main__")
