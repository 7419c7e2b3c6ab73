"""An A100's code path, on whichever GPU is at hand."""

from importlib.util import find_spec

import pytest
import torch

from testbed.folders import kept_folder


def a100_variables():
    """For an engine's process. A newer GPU needs `as_older_gpu`, a module that reads AS_SM."""
    if torch.cuda.get_device_capability() < (8, 9):
        return {}
    if not find_spec("as_older_gpu"):
        pytest.skip("needs an older GPU's code path")
    # Its kernels are assembled for the newer GPU, so they must stay out of the usual caches.
    caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    # The driver compiles Marlin for this GPU, and keeps it only in a cache this large.
    variables = {"AS_SM": "80", "CUDA_CACHE_MAXSIZE": "4000000000"}
    return variables | {cache: str(kept_folder(f"sm80-{cache.lower()}")) for cache in caches}
