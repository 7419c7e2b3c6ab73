"""Encoder attention in plain PyTorch, in float32, a bounded piece at a time."""

from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention

from shared_ops.encoder.call import EncoderCall, equal_runs, lengths_from_offsets

# Of scores, of queries, and of keys and values together, in one piece: 64 MB of each. Only one
# head's keys and values of one segment are never divided.
MAX_VALUES = 1 << 24
_WINDOWED_ROWS = 256  # queries in one piece, which takes only the keys that they see


def attend(call: EncoderCall) -> None:
    q, k, v, out = call[:4]
    if call.cu_seqlens is None or call.cu_seqlens_k is None:
        _attend_batch(call, q, k, v, out)
        return
    query_lengths = lengths_from_offsets(call.cu_seqlens.tolist(), len(q), "cu_seqlens")
    key_lengths = lengths_from_offsets(call.cu_seqlens_k.tolist(), len(k), "cu_seqlens_k")
    out.zero_()
    for run in equal_runs(query_lengths, key_lengths):
        _attend_batch(call, *run.batches(q, k, v, out))


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _attend_batch(
    call: EncoderCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor
) -> None:
    """Fill `out`; all four are `[batch, length, heads, d]`."""
    q, k, v, out = (x.transpose(1, 2) for x in (q, k, v, out))
    batch, heads, queries, head_size = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    left, right = call.window or (keys, queries)
    most_seen = min(keys, left + _WINDOWED_ROWS + right)
    values_a_row = group * max(most_seen, head_size)  # for each of the keys' heads, as is the next
    values_a_head = max(values_a_row * queries, 2 * group * keys * head_size)
    most_heads = max(1, MAX_VALUES // values_a_head)
    most_segments, most_rows = max(1, most_heads // kv_heads), max(1, MAX_VALUES // values_a_row)
    if call.window:
        most_rows = min(most_rows, _WINDOWED_ROWS)
    for segments, kv in product(_slices(batch, most_segments), _slices(kv_heads, most_heads)):
        own_heads = slice(kv.start * group, kv.stop * group)
        k_float, v_float = (x[segments, kv].float().contiguous() for x in (k, v))
        sinks = None if call.sinks is None else call.sinks[own_heads]
        for rows in _slices(queries, most_rows):
            position = rows.start + keys - queries  # of the first query, among the keys
            seen = slice(max(position - left, 0), max(rows.stop + keys - queries + right, 0))
            piece = segments, own_heads, rows
            qkv = q[piece].float(), k_float[:, :, seen], v_float[:, :, seen]
            out[piece] = _attend_piece(call, *qkv, position - seen.start, sinks)


def _attend_piece(
    call: EncoderCall,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    position: int,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """All three are `[batch, heads, length, d]`. The first query stands at key `position`."""
    group, keys = q.shape[1] // k.shape[1], k.shape[2]
    if not keys:
        return torch.zeros_like(q)
    # Logits that all overflow to −inf would give zeros, which pass for an answer. This gives NaN.
    largest_key = k.abs().amax((2, 3), keepdim=True).repeat_interleave(group, 1)
    zero_or_nan = q.abs().sum(-1, keepdim=True) * largest_key * max(call.scale, 1) * 0
    if q.is_cpu and call.window is None and sinks is None:  # faster, where this backend serves
        result = scaled_dot_product_attention(q, k, v, scale=call.scale, enable_gqa=group > 1)
        return result.add_(zero_or_nan)

    logits = (q @ k.repeat_interleave(group, 1).mT).mul_(call.scale)
    visible = torch.ones(logits.shape[2:], dtype=torch.bool, device=q.device)
    if call.window:
        visible = visible.triu(position - call.window[0]).tril(position + call.window[1])
    sink = logits.new_full((), -torch.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([logits.masked_fill_(~visible, -torch.inf), sink.expand(*q.shape[:3], 1)], 3)
    result = logits.softmax(3)[..., :keys] @ v.repeat_interleave(group, 1)
    return torch.where(visible.any(1, keepdim=True), result.add_(zero_or_nan), 0)
