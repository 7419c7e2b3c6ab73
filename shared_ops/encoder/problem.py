"""What every backend is given."""

from typing import NamedTuple

import torch


class Problem(NamedTuple):
    """Checked arguments, none of them empty. A backend fills all of `out`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    cu_seqlens: torch.Tensor | None  # None for the batched layout, as is the next
    cu_seqlens_k: torch.Tensor | None
    longest: int  # a guess at the most keys in a segment, for tuning only
    scale: float
