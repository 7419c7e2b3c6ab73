"""The values that the mHC backends receive. A call's arguments have been checked."""

from typing import NamedTuple

from torch import Tensor


class MixCall(NamedTuple):
    """`mhc_pre`; or `mhc_head`, which has no `post` and no `comb`."""

    streams: Tensor
    fn: Tensor
    scale: Tensor
    base: Tensor
    norm_weight: Tensor | None
    norm_eps: float
    eps: float
    iterations: int
    out: Tensor
    post: Tensor | None
    comb: Tensor | None
