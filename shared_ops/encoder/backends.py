"""Encoder attention's backends, and their reasons to refuse a call."""

import torch

from shared_ops.encoder import ascend_device
from shared_ops.runtime.dispatch import (
    HALF_DTYPES,
    Backend,
    Operator,
    hopper_backend,
    reference_backend,
    triton_backend,
)

MAX_HEAD_SIZE = 256  # on every backend


def _hopper_refusal(
    device: torch.device, dtype: torch.dtype, head_size: int = 64, **traits: object
) -> str | None:
    if head_size % 8 or head_size > 128:
        return f"its head size must be a multiple of 8 up to 128, not {head_size}"
    return None


ENCODER_ATTENTION = Operator(
    "encoder_attention",
    hopper_backend("shared_ops.encoder.hopper:attend", HALF_DTYPES, _hopper_refusal),
    triton_backend("shared_ops.encoder.portable:attend"),
    Backend(
        "ascend310p",
        "shared_ops.encoder.ascend310p:attend",
        refusal=ascend_device.refusal,
        automatic=lambda device: device.type == "npu",
    ),
    reference_backend("shared_ops.encoder.reference:attend"),
)
