"""The mHC operators' backends."""

import torch

from shared_ops.runtime.dispatch import Operator, reference_backend, triton_backend

# A program holds a whole stream of a token, and all its logits, in its registers.
_MAX_STREAMS = 4
_MAX_HIDDEN = 16384


def _too_large(
    device: torch.device, dtype: torch.dtype, streams: int = 4, hidden: int = 4096
) -> str | None:
    if streams > _MAX_STREAMS or hidden > _MAX_HIDDEN:
        return f"it takes up to {_MAX_STREAMS} streams of {_MAX_HIDDEN}, not {streams} of {hidden}"
    return None


def _operator(name: str, function: str) -> Operator:
    return Operator(
        name,
        triton_backend(f"shared_ops.mhc.portable:{function}", refusal=_too_large),
        reference_backend(f"shared_ops.mhc.reference:{function}"),
    )


MHC_PRE = _operator("mhc_pre", "mix")
MHC_POST = _operator("mhc_post", "mhc_post")
MHC_HEAD = _operator("mhc_head", "mix")
