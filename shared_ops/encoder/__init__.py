"""Bidirectional attention over packed segments, for vision and audio towers."""

from shared_ops.encoder.ascend_device import is_ascend_310p
from shared_ops.encoder.backends import MAX_HEAD_SIZE
from shared_ops.encoder.ops import encoder_attention

__all__ = ["MAX_HEAD_SIZE", "encoder_attention", "is_ascend_310p"]
