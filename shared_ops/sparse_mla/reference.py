"""The sparse MLA operators in plain PyTorch."""

import torch

from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.formats import decode_rows, encode_rows

_GATHERED_VALUES = 1 << 23  # held at once: 32 MB in float32


def attention(call: AttentionCall) -> None:
    indices = call.indices.flatten(1)
    tokens, topk = indices.shape
    if topk == 0 or call.kv.numel() == 0:
        call.out.zero_()
        call.max_logits.fill_(-torch.inf)
        call.lse.fill_(torch.inf)
        return
    # A batched product may sum in another order than a single one.
    step = 1 if call.batch_invariant else max(1, _GATHERED_VALUES // (topk * call.q.shape[2]))
    for start in range(0, tokens, step):
        _attend(call, indices, slice(start, start + step))


def _attend(call: AttentionCall, indices: torch.Tensor, tokens: slice) -> None:
    pages, page_size, _ = call.kv.shape
    slots = indices[tokens].long()
    valid = (slots >= 0) & (slots < pages * page_size)
    if call.topk_length is not None:
        valid &= torch.arange(slots.shape[1], device=slots.device) < call.topk_length[tokens, None]
    if slots.device.type == "cpu" and valid.any():  # free here; a sync on a GPU
        used = valid.any(0)
        slots, valid = slots[:, used], valid[:, used]
    slots = slots * valid
    rows = call.kv[slots // page_size, slots % page_size].contiguous()
    keys = decode_rows(rows.masked_fill_(~valid[..., None], 0), call.kv_format)

    q = call.q[tokens].float()
    logits = q @ keys[..., : q.shape[2]].mT * call.sm_scale  # [tokens, heads, topk]
    logits.masked_fill_(~valid[:, None], -torch.inf)
    lse = logits.logsumexp(-1).masked_fill_(~valid.any(-1, keepdim=True), torch.inf)
    total = lse if call.attn_sink is None else torch.logaddexp(lse, call.attn_sink)
    call.out[tokens] = (logits - total[..., None]).exp() @ keys[..., : call.out.shape[2]]
    call.max_logits[tokens] = logits.amax(-1)
    call.lse[tokens] = lse


def write_cache(
    latent: torch.Tensor,
    rope: torch.Tensor | None,
    kv: torch.Tensor,
    slots: torch.Tensor,
    kv_format: str,
) -> None:
    pages, page_size, _ = kv.shape
    slots = slots.long()
    valid = (slots >= 0) & (slots < pages * page_size)
    slots = slots[valid]
    kv[slots // page_size, slots % page_size] = encode_rows(latent, rope, kv_format)[valid]


def positions_to_slots(
    positions: torch.Tensor,
    block_table: torch.Tensor,
    request_ids: torch.Tensor,
    page_size: int,
    out: torch.Tensor,
) -> None:
    requests, pages = block_table.shape
    request, column = request_ids[:, None].long(), positions.long() // page_size
    valid = (request >= 0) & (request < requests) & (column >= 0) & (column < pages)
    page = block_table[request * valid, column * valid].long()
    valid &= (page >= 0) & (page < (1 << 31) // page_size)
    out.copy_(torch.where(valid, page * page_size + positions % page_size, -1))
