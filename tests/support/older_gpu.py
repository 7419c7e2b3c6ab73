"""An A100's code path, on whichever GPU is at hand."""

import pytest
import torch

from testbed import older_gpu


def a100_variables():
    """For an engine's process."""
    capability = torch.cuda.get_device_capability()
    if capability < (8, 9):
        return {}
    if capability != (9, 0):
        pytest.skip("needs sm80, sm86 or sm90")
    return older_gpu.variables(80)
