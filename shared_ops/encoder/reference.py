"""Encoder attention in plain PyTorch, in float32, a bounded piece at a time."""

from itertools import product

import torch
from torch.nn.functional import scaled_dot_product_attention

from shared_ops.encoder.call import EncoderCall, equal_runs, lengths_from_offsets

# Of scores, of queries, and of keys and values together, in one piece: 64 MB of each. Only one
# head's keys and values of one segment are never divided.
MAX_VALUES = 1 << 24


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
    values_a_row = group * max(keys, head_size)  # for each of the keys' heads, as is the next
    values_a_head = max(values_a_row * queries, 2 * group * keys * head_size)
    most_heads = max(1, MAX_VALUES // values_a_head)
    most_segments, most_rows = max(1, most_heads // kv_heads), max(1, MAX_VALUES // values_a_row)
    for segments, kv in product(_slices(batch, most_segments), _slices(kv_heads, most_heads)):
        k_piece, v_piece = _dense_float(k[segments, kv]), _dense_float(v[segments, kv])
        largest_key = k_piece.abs().amax((2, 3), keepdim=True).repeat_interleave(group, 1)
        for rows in _slices(queries, most_rows):
            piece = segments, slice(kv.start * group, kv.stop * group), rows
            q_piece = _dense_float(q[piece])
            result = scaled_dot_product_attention(
                q_piece, k_piece, v_piece, scale=call.scale, enable_gqa=group > 1
            )
            # PyTorch gives zeros where every logit overflowed to −inf. This makes them NaN.
            bound = q_piece.abs().sum(-1, keepdim=True) * largest_key * max(call.scale, 1)
            out[piece] = result.add_(bound * 0)


def _dense_float(x: torch.Tensor) -> torch.Tensor:
    """A copy: on CUDA, PyTorch picks a kernel that fails on rows not aligned to 16 bytes."""
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
