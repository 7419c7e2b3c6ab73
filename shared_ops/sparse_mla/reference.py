"""The sparse MLA operators in plain PyTorch."""

import torch

from shared_ops.formats.page import PageFormat
from shared_ops.sparse_mla.call import AttentionCall, SelectedRows

_TILE_VALUES = 1 << 23  # in the largest intermediate tensor: 32 MB in float32


def attention(call: AttentionCall) -> None:
    (tokens, heads, width), topk = call.q.shape, call.columns
    if not any(map(_can_select, call.caches)):
        call.out.zero_()
        call.max_logits.fill_(-torch.inf)
        call.lse.fill_(torch.inf)
        return
    step = max(1, _TILE_VALUES // max(topk * width, heads * width, heads * topk))
    if call.batch_invariant:  # a batched product may sum in another order than a single one
        step = 1
    for start in range(0, tokens, step):
        _attend(call.of_tokens(start, min(start + step, tokens)))


def _can_select(cache: SelectedRows) -> bool:
    return cache.indices.shape[-1] > 0 and cache.kv.numel() > 0


def _gather(cache: SelectedRows) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 [tokens, columns, width], and which of those rows are valid. The others are zeros."""
    kv, kv_format, indices, lengths = cache
    pages, page_size, _ = kv.shape
    slots = indices.flatten(1).long()
    valid = (slots >= 0) & (slots < pages * page_size)
    if lengths is not None:
        valid &= torch.arange(slots.shape[1], device=slots.device) < lengths[:, None]
    if slots.device.type == "cpu" and valid.any():  # free here; a sync on a GPU
        used = valid.any(0)
        slots, valid = slots[:, used], valid[:, used]
    slots = slots * valid
    keys = kv_format.read(kv, slots // page_size, slots % page_size)
    return keys.masked_fill_(~valid[..., None], 0), valid


def _attend(call: AttentionCall) -> None:
    gathered = [_gather(cache) for cache in call.caches if _can_select(cache)]
    keys, valid = gathered[0]
    if len(gathered) > 1:
        keys, valid = (torch.cat(parts, 1) for parts in zip(*gathered, strict=True))

    logits = call.q.float() @ keys[..., : call.q.shape[2]].mT * call.sm_scale
    logits.masked_fill_(~valid[:, None], -torch.inf)  # [tokens, heads, topk]
    # The maximum and the sum stay apart: beside a huge logit, their log-sum-exp loses the sum.
    top = logits.amax(-1)
    weights = (logits - top[..., None]).exp()
    total = weights.sum(-1)
    denominator = total if call.attn_sink is None else total + (call.attn_sink - top).exp()
    out = (weights / denominator[..., None]) @ keys[..., : call.out.shape[2]]
    empty = ~valid.any(-1, keepdim=True)
    call.out.copy_(out.masked_fill_(empty[..., None], 0))
    call.max_logits.copy_(top)
    call.lse.copy_((top + total.log()).masked_fill_(empty, torch.inf))


def write_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    kv_format: PageFormat,
    slots: torch.Tensor,
) -> None:
    pages, page_size, _ = kv.shape
    slots = slots.long()
    written = ((slots >= 0) & (slots < pages * page_size)).nonzero()[:, 0]
    for tokens in written.split(max(1, _TILE_VALUES // kv.shape[2])) if len(written) else ():
        values = latent[tokens] if rope is None else torch.cat([latent[tokens], rope[tokens]], -1)
        kv_format.write(kv, slots[tokens] // page_size, slots[tokens] % page_size, values)


def read_cache(
    kv: torch.Tensor, kv_format: PageFormat, slots: torch.Tensor, out: torch.Tensor
) -> None:
    step = max(1, _TILE_VALUES // kv.shape[2])
    for some, target in zip(slots.split(step), out.split(step), strict=True):
        rows = _gather(SelectedRows(kv, kv_format, some[:, None], None))[0][:, 0, : out.shape[1]]
        if out.dtype == torch.float16 and kv.dtype != out.dtype:  # as the kernels' `narrow`
            rows.masked_fill_(rows.abs() > torch.finfo(out.dtype).max, torch.nan)
        target.copy_(rows)


def positions_to_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    out: torch.Tensor,
) -> None:
    requests, pages = block_table.shape
    step = max(1, _TILE_VALUES // (2 * positions.shape[1]))  # they are widened to int64
    for some, ids, slots in zip(
        *(x.split(step) for x in (positions, request_ids, out)), strict=True
    ):
        request, column = ids[:, None].long(), some.long() // page_size
        valid = (request >= 0) & (request < requests) & (column >= 0) & (column < pages)
        page = block_table[request * valid, column * valid].long()
        valid &= (page >= 0) & (page < (1 << 31) // page_size)
        slots.copy_(torch.where(valid, page * page_size + some % page_size, -1))
