"""Writing the latent cache, and finding a request's rows in it: the public functions."""

import torch

from shared_ops.runtime.checks import (
    INDEX_DTYPES,
    INT32,
    check_dense_rows,
    check_int,
    check_tensor,
)
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.runtime.gradients import forward_only
from shared_ops.runtime.torch_ops import opaque_op
from shared_ops.sparse_mla.backends import POSITIONS_TO_SLOTS, WRITE_MLA_CACHE
from shared_ops.sparse_mla.formats import (
    FP8_DS_MLA,
    LATENT_DIM,
    PLAIN,
    check_cache,
    row_alignment,
)


@forward_only
def write_mla_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    *,
    kv_format: str = PLAIN,
    backend: str | None = None,
) -> None:
    """Store each token's `latent` [tokens, 512] and `rope` [tokens, 64] in its slot of `kv`.

    A slot outside the cache is padding, and is skipped. A slot named twice holds no defined row.
    """
    check_tensor("latent", latent, ("tokens", "latent_dim"), FLOAT_DTYPES)
    tokens, width = latent.shape
    if kv_format == FP8_DS_MLA and width != LATENT_DIM:
        raise ValueError(f"latent must be {LATENT_DIM} wide for {FP8_DS_MLA}; got {width}")
    if rope is not None:
        check_tensor("rope", rope, (tokens, "rope_dim"), (latent.dtype,), latent.device)
        width += rope.shape[1]
        rope = rope if rope.shape[1] else None
    check_cache(kv, kv_format, width, latent)
    check_tensor("slots", slots, (tokens,), INDEX_DTYPES, latent.device)
    _write(latent, rope, kv, slots, kv_format, backend)


@opaque_op("write_mla_cache", mutates=("kv",))
def _write(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    kv_format: str,
    backend: str | None,
) -> None:
    run = WRITE_MLA_CACHE.select(
        backend, kv.device, latent.dtype, kv_format=kv_format, alignment=row_alignment(kv)
    )
    if latent.numel() and kv.numel():
        run(latent, rope, kv, slots, kv_format)


@forward_only
def positions_to_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    *,
    out: torch.Tensor | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Turn positions within a request, int32 [tokens, topk], into cache slots.

    `block_table` [requests, pages] lists each request's pages, and `request_ids` [tokens] each
    token's request. Where the position, the request or the page is negative or out of range, the
    slot is −1. `out` may be `positions` itself.
    """
    check_tensor("positions", positions, ("tokens", "topk"), INT32)
    device = positions.device
    check_tensor("block_table", block_table, ("requests", "pages"), INDEX_DTYPES, device)
    check_tensor("request_ids", request_ids, (positions.shape[0],), INDEX_DTYPES, device)
    check_int("page_size", page_size, 1)
    if out is None:
        out = positions.new_empty(positions.shape)
    else:
        check_tensor("out", out, tuple(positions.shape), INT32, device)
        check_dense_rows("out", out)
    _map(positions, block_table, request_ids, page_size, out, backend)
    return out


@opaque_op("positions_to_slots", mutates=("out",), in_place=("positions",))
def _map(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    out: torch.Tensor,
    backend: str | None,
) -> None:
    run = POSITIONS_TO_SLOTS.select(backend, out.device, out.dtype)
    if out.numel() and block_table.numel():
        run(positions, block_table, request_ids, page_size, out)
    else:
        out.fill_(-1)
