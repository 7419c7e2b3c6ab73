"""An older GPU's code on Hopper. The instructions are that GPU's, and the times are Hopper's."""

import os
from pathlib import Path

from wrapt import ObjectProxy, when_imported

from testbed.folders import kept_folder

VARIABLE = "AS_SM"
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376}


def variables(arch):
    """With these, a Python process and its children pose as that GPU from their start."""
    folder = Path(__file__).parent
    path = [os.environ.get("PYTHONPATH"), str(folder), str(folder.parents[1])]
    # The binaries are filed as the older GPU's, which could not load them.
    caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    return {name: str(kept_folder(f"sm{arch}-{name.lower()}")) for name in caches} | {
        VARIABLE: str(arch),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "CUDA_CACHE_MAXSIZE": "4000000000",  # or the driver compiles vLLM's Marlin every time
    }


def pose_as(arch):
    """torch and NVML report that GPU. Compilers write PTX for it, and assemble that for sm90."""
    major, minor = divmod(arch, 10)
    claims = {"major": major, "minor": minor, "shared_memory_per_block_optin": SHARED_MEMORY[arch]}

    @when_imported("torch.cuda")
    def _(cuda):
        ask, claiming = cuda.get_device_properties, type("Claiming", (ObjectProxy,), claims)
        cuda.get_device_properties = lambda device=None: claiming(ask(device))

    @when_imported("pynvml")
    @when_imported("vllm.third_party.pynvml")
    def _(nvml):
        nvml.nvmlDeviceGetCudaComputeCapability = lambda handle: (major, minor)

    @when_imported("triton.compiler.compiler")
    def _(compiler):
        compiler.max_shared_mem = lambda device: SHARED_MEMORY[arch]

    @when_imported("triton.backends.nvidia.compiler")
    def _(compiler):
        make_cubin = compiler.CUDABackend.make_cubin
        compiler.CUDABackend.make_cubin = lambda *arguments: make_cubin(*arguments[:-1], 90)

    @when_imported("sglang.kernels.jit.utils.compile.toolchain")
    def _(toolchain):
        toolchain.target_flags = lambda *_, **__: [f"-gencode=arch=compute_{arch},code=sm_90"]
