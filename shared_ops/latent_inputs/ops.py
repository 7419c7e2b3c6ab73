"""The public function for the inputs of sparse MLA: checks, allocation and dispatch."""

from torch import Tensor

from shared_ops.formats import format_named
from shared_ops.formats.page import LATENT_DIM
from shared_ops.latent_inputs.backends import PREPARE_LATENT_INPUTS
from shared_ops.latent_inputs.call import LatentCall
from shared_ops.rope.call import NormRope, check_rope
from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    check_dense_rows,
    check_not_empty,
    check_positive,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.replay import replayed
from shared_ops.runtime.torch_ops import opaque_op


@forward_only
@replayed
def prepare_latent_inputs(
    q: Tensor, key_weights: Tensor, rows: Tensor, positions: Tensor,
    rope: tuple[Tensor, ...] | None, kv: Tensor, slots: Tensor,
    *, norm_weight: Tensor, norm_eps: float, kv_format: str = "plain",
    out: Tensor | None = None, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """All between a layer's projections and `sparse_mla_attention`.

    Each query's first channels are multiplied by its head's `key_weights`, and each row's latent
    values pass an RMS norm. Rope turns adjacent pairs of the other channels of both. The rows are
    then stored as `write_mla_cache` does.

    Args:
        q: [tokens, heads, nope + rope].
        key_weights: [heads, nope, latent] with any strides: the keys' part of `kv_b_proj`.
        rows: [tokens, latent + rope].
        positions: int32 or int64 [tokens]. One past the tables gives NaN.
        rope: the cosines and the sines, each [positions, rope / 2], or None for a model without.
        kv, slots, kv_format: as for `write_mla_cache`.
        norm_weight: [latent].
        norm_eps: what the norm adds to the mean square.
        out: where to put the result. It must overlap no other argument.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        The queries for `sparse_mla_attention`, [tokens, heads, latent + rope].
    """
    check_tensor("q", q, ("tokens", "heads", "nope + rope"), FLOAT_DTYPES)
    (tokens, heads, dim), like_q = q.shape, ((q.dtype,), q.device)
    cos, sin, rope_dim = None, None, 0
    if rope is not None:
        check_rope(rope, dim, q.device)
        cos, sin, rope_dim = rope[0], rope[1], 2 * rope[0].shape[1]
    check_tensor("key_weights", key_weights, (heads, dim - rope_dim, "latent"), *like_q)
    check_not_empty("key_weights", key_weights)
    latent, page_format = key_weights.shape[2], format_named(kv_format)
    if page_format.widths and latent != LATENT_DIM:
        raise ValueError(f"{kv_format} holds {LATENT_DIM} latent values; key_weights has {latent}")
    check_tensor("rows", rows, (tokens, latent + rope_dim), *like_q)
    page_format.check(kv, latent + rope_dim, q)
    check_tensor("positions", positions, (tokens,), INDEX_DTYPES, q.device)
    check_tensor("slots", slots, (tokens,), INDEX_DTYPES, q.device)
    check_tensor("norm_weight", norm_weight, (latent,), FLOAT_DTYPES, q.device)
    check_positive("norm_eps", norm_eps)
    if out is None:
        out = q.new_empty((tokens, heads, latent + rope_dim))
    else:
        check_tensor("out", out, (tokens, heads, latent + rope_dim), *like_q)
        check_dense_rows("out", out)
    _prepare(
        q, key_weights, rows, positions, cos, sin, norm_weight, float(norm_eps),
        kv, kv_format, slots, out, backend,
    )  # fmt: skip
    return out


@opaque_op("prepare_latent_inputs", mutates=("kv", "out"))
def _prepare(
    q: Tensor, key_weights: Tensor, rows: Tensor, positions: Tensor,
    cos: Tensor | None, sin: Tensor | None, norm_weight: Tensor, norm_eps: float,
    kv: Tensor, kv_format: str, slots: Tensor, out: Tensor, backend: str | None,
) -> None:  # fmt: skip
    page_format = format_named(kv_format)
    rope, norm = NormRope(None, None, cos, sin), (norm_weight, norm_eps)
    run = PREPARE_LATENT_INPUTS.select(
        *(backend, q.device, q.dtype),
        widths=(len(norm_weight), 2 * rope.pairs),
        kv_format=page_format,
        alignment=page_format.alignment_of(kv),
    )
    if len(q):
        run(LatentCall(q, key_weights, rows, positions, rope, *norm, kv, page_format, slots, out))
