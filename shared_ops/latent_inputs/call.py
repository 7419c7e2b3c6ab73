"""What `prepare_latent_inputs` gives its backends. A call's arguments have been checked."""

from typing import NamedTuple

from torch import Tensor

from shared_ops.formats.page import PageFormat
from shared_ops.rope.call import NormRope


class LatentCall(NamedTuple):
    q: Tensor
    key_weights: Tensor
    rows: Tensor
    positions: Tensor
    rope: NormRope  # without a norm
    norm_weight: Tensor
    norm_eps: float
    kv: Tensor
    kv_format: PageFormat
    slots: Tensor
    out: Tensor
