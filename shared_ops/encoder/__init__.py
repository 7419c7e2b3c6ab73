"""Bidirectional attention over packed segments, for vision and audio towers."""

from shared_ops.encoder.ascend_device import is_ascend_310p
from shared_ops.encoder.attention import encoder_attention

__all__ = ["encoder_attention", "is_ascend_310p"]
