"""An A100's code path, on whichever GPU is at hand."""

import pytest
import torch

from testbed import older_gpu

A100_BACKENDS = {"ampere", "triton"}
KERNEL_BACKENDS = {"hopper", *A100_BACKENDS}


def fastest_sparse_kernels():
    """The operators and backends that a sparse model must have used on this GPU."""
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    attention, indexer = ("hopper", "hopper") if is_hopper else ("ampere", "triton")
    return {("sparse_mla_attention", attention), ("indexer_topk", indexer)}


def a100_variables():
    """For an engine's process."""
    capability = torch.cuda.get_device_capability()
    if capability < (8, 9):
        return {}
    if capability != (9, 0):
        pytest.skip("needs sm80, sm86 or sm90")
    return older_gpu.variables(80)
