"""Rope's backends."""

from shared_ops.runtime.dispatch import Operator, reference_backend

APPLY_ROPE = Operator("apply_rope", reference_backend("shared_ops.rope.reference:apply_rope"))
