"""What `prepare_index_inputs` gives its backends, beside the tensors of a batch."""

from typing import NamedTuple

import torch


class Steps(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    norm_eps: float
    interleaved: bool
    hadamard: bool
