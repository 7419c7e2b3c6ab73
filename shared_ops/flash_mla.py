"""FlashMLA's sparse calls, on any GPU that twinhull supports and on the CPU.

The signatures and layouts are FlashMLA's, with the arguments that vLLM's build of it adds. Both
functions are views of `sparse_mla_attention`.
"""

from typing import Any, NoReturn

import torch

from shared_ops.formats import FP8_DS_MLA, FP8_DSV4, PageFormat
from shared_ops.runtime.checks import INT32, check_is_tensor, check_tensor
from shared_ops.runtime.dispatch import FLOAT_DTYPES
from shared_ops.sparse_mla.ops import sparse_mla_attention

# FlashMLA's interface has no argument that names a format: the width of q stands for it.
_FORMATS = {576: FP8_DS_MLA, 512: FP8_DSV4}
_BYTE_DTYPES = (torch.float8_e4m3fn, torch.int8, torch.uint8)


class FlashMLASchedMeta:
    """Empty, since each call plans from its own shapes. One may serve any number of calls."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of a decode call. Arguments are ignored."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sparse decode over one or two fp8 caches, under one softmax.

    Args:
        q: [batch, queries, heads, d], with d 576 or 512.
        k_cache: e4m3, int8 or uint8 [pages, page_size, 1, bytes]: "fp8_ds_mla" for d = 576, and
            "fp8_dsv4" for d = 512.
        block_table: unused, since `indices` are slots already.
        cache_seqlens: unused.
        head_dim_v: the width of the output.
        tile_scheduler_metadata: from `get_mla_metadata`.
        num_splits: must be None.
        softmax_scale: multiplies the logits; 1 / √d by default.
        causal: must be False.
        is_fp8_kvcache: must be True.
        indices: int32 slots, [batch, queries, topk]. One outside the cache is skipped.
        attn_sink: float32 [heads]; one more logit in the softmax's denominator, with no value.
        extra_k_cache: a second cache in the same format, with its own page size.
        extra_indices_in_kvcache: as `indices`, for `extra_k_cache`.
        topk_length: int32 [batch]; a request's queries ignore the columns from there on.
        extra_topk_length: the same, for `extra_indices_in_kvcache`.
        out: where to put the output.
        enable_batch_invariant: make a query's result bitwise independent of the rest of the batch.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        `out` [batch, queries, heads, head_dim_v], and the natural log-sum-exp of the scaled logits,
        float32 [batch, heads, queries], without the sink. A query with no valid slot gives 0 and
        +inf.
    """
    if indices is None:
        _refuse_dense("flash_mla_with_kvcache without indices")
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        raise TypeError("tile_scheduler_metadata must come from this module's get_mla_metadata")
    if num_splits is not None:
        raise ValueError("num_splits must be None")
    if causal:
        raise ValueError("causal must be False: indices alone say what a query sees")
    if not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache must be True; flash_mla_sparse_fwd takes 16-bit rows")
    check_tensor("q", q, ("batch", "queries", "heads", "d"), FLOAT_DTYPES)
    batch, queries, heads, width = q.shape
    if width not in _FORMATS:
        raise ValueError(f"q must be 576 or 512 wide; got {width}")
    page_format = _FORMATS[width]

    extra: dict[str, Any] = {}
    if any(x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        extra = {
            "extra_kv": _pages("extra_k_cache", extra_k_cache, page_format, q),
            "extra_indices": _slots("extra_indices_in_kvcache", extra_indices_in_kvcache, q),
            "extra_topk_length": _lengths("extra_topk_length", extra_topk_length, q),
        }
    if out is not None:
        check_tensor("out", out, (batch, queries, heads, head_dim_v), (q.dtype,), q.device)
        if batch > 1 and queries > 1 and out.stride(0) != queries * out.stride(1):
            raise ValueError(f"out's queries must be evenly spaced; got strides {out.stride()}")
    result, _, lse = sparse_mla_attention(
        q.flatten(0, 1),
        _pages("k_cache", k_cache, page_format, q),
        _slots("indices", indices, q),
        width**-0.5 if softmax_scale is None else softmax_scale,
        head_dim_v,
        topk_length=_lengths("topk_length", topk_length, q),
        attn_sink=attn_sink,
        **extra,
        kv_format=page_format.name,
        batch_invariant=enable_batch_invariant,
        out=None if out is None else out.flatten(0, 1),
        backend=backend,
    )
    if out is None or result.requires_grad:
        out = result.unflatten(0, (batch, queries))
    return out, lse.unflatten(0, (batch, queries)).mT


def _pages(name: str, cache: Any, page_format: PageFormat, q: torch.Tensor) -> torch.Tensor:
    shape = ("pages", "page_size", 1, page_format.row_bytes(q.shape[3], q.dtype))
    hint = f" ({page_format.name}, since q is {q.shape[3]} wide)"
    check_tensor(name, cache, shape, _BYTE_DTYPES, q.device, hint)
    pages = cache.view(torch.uint8)[:, :, 0]
    page_format.check(pages, q.shape[3], q, name)
    return pages


def _slots(name: str, indices: Any, q: torch.Tensor) -> torch.Tensor:
    check_tensor(name, indices, (*q.shape[:2], "topk"), INT32, q.device)
    return indices.flatten(0, 1)


def _lengths(name: str, lengths: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    """A request's length, for each of its queries."""
    if lengths is None:
        return None
    check_tensor(name, lengths, (q.shape[0],), INT32, q.device)
    return lengths[:, None].expand(q.shape[:2]).flatten()


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sparse prefill over rows in q's dtype.

    Args:
        q: [tokens, heads, d], with d 576 or 512.
        kv: [rows, 1, d].
        indices: int32 [tokens, 1, topk]. One outside `kv` is skipped.
        sm_scale: multiplies the logits.
        d_v: the width of the output.
        attn_sink: float32 [heads]; one more logit in the softmax's denominator, with no value.
        topk_length: int32 [tokens]; columns from there on are ignored.
        out: where to put the output.
        backend: a backend's name, or None for the fastest that supports the call.

    Returns:
        `out` [tokens, heads, d_v], and the maximum and the natural log-sum-exp of the scaled
        logits, float32 [tokens, heads], without the sink. A token with no valid slot gives 0,
        −inf and +inf.
    """
    check_is_tensor("kv", kv)
    if kv.ndim != 3 or kv.shape[1] != 1:  # more heads would pass for the rows of a page
        raise ValueError(f"kv must have shape [rows, 1, d]; got {list(kv.shape)}")
    return sparse_mla_attention(
        q, kv, indices, sm_scale, d_v,
        topk_length=topk_length, attn_sink=attn_sink, out=out, backend=backend,
    )  # fmt: skip


def _refuse_dense(call: str) -> NoReturn:
    raise NotImplementedError(
        f"{call} is dense attention; twinhull has FlashMLA's sparse calls only"
    )


def flash_attn_varlen_func(*args: Any, **kwargs: Any) -> NoReturn:
    """Refused. It is here so that a program which only imports it still starts."""
    _refuse_dense("flash_attn_varlen_func")


def flash_attn_varlen_qkvpacked_func(*args: Any, **kwargs: Any) -> NoReturn:
    """Refused, as `flash_attn_varlen_func` is."""
    _refuse_dense("flash_attn_varlen_qkvpacked_func")


def flash_attn_varlen_kvpacked_func(*args: Any, **kwargs: Any) -> NoReturn:
    """Refused, as `flash_attn_varlen_func` is."""
    _refuse_dense("flash_attn_varlen_kvpacked_func")
