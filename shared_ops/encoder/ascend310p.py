"""Encoder attention on the Ascend 310P, through torch_npu. It has not run on the chip.

The chip reports an error at some later operator, so every limit is checked before the first call.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shared_ops.encoder.ascend_device import torch_npu
from shared_ops.encoder.call import EncoderCall, Run, equal_runs, lengths_from_offsets
from shared_ops.runtime.arithmetic import round_up
from shared_ops.runtime.log import warn_once
from shared_ops.runtime.settings import read_setting

PADDING_VARIABLE = "TWINHULL_ASCEND_PADDING"
EXPONENTIAL_VARIABLE = "TWINHULL_ASCEND_EXPONENTIAL"

_ALIGNMENT = 16
_UNPAD_MAX_SEGMENTS = 2000
_APPROXIMATE_KERNEL = 2
_PROMPT_MAX_BATCH = 128
_PROMPT_MAX_HEADS = 256
_PROMPT_MAX_LENGTH = 65535
_NO_WINDOW = 2**31 - 1

# cu_seqlens -> (its stamp when read, its values). Keyed on the tensor, because towers alternate
# between the offsets of their windows and of their images.
_host_offsets = WeakIdKeyDictionary()


def attend(call: EncoderCall) -> None:
    q, k, v, out, cu_seqlens, cu_seqlens_k, _, scale = call[:8]
    if cu_seqlens is None or cu_seqlens_k is None:
        query_lengths, key_lengths = [q.shape[1]] * len(q), [k.shape[1]] * len(k)
    else:
        query_lengths = lengths_from_offsets(_on_host(cu_seqlens), len(q), "cu_seqlens")
        key_lengths = lengths_from_offsets(_on_host(cu_seqlens_k), len(k), "cu_seqlens_k")
    # The unpad operator is unsafe when a segment's queries and keys differ in number.
    unpad = _unpad_operator() if query_lengths == key_lengths else None
    runs = [] if unpad else list(equal_runs(query_lengths, key_lengths))
    _check_prompt_limits(runs, heads=q.shape[-2])
    if q.dtype != torch.float16:
        warn_once(
            "the 310P attends in float16 only, so encoder attention converts its inputs; "
            "values beyond 65504 overflow. Run the model with dtype float16 to avoid the copies"
        )

    q, k, v, padded_out = _pad_to_float16(q, k, v)
    if unpad:
        _attend_unpad(unpad, q, k, v, padded_out, query_lengths, scale)
    for run in runs:
        _attend_prompt(*run.batches(q, k, v, padded_out), scale)
    out.flatten(0, -3).copy_(padded_out[..., : out.shape[-1]])


def padded_head_size(head_size: int) -> int:
    to_128 = read_setting(PADDING_VARIABLE) == "128"
    if to_128 and 64 < head_size < 128:
        return 128
    return round_up(head_size, _ALIGNMENT)


def _on_host(offsets: torch.Tensor) -> list[int]:
    """The offsets' values, at the price of one sync for each tensor and each change to it."""
    stamp = _stamp(offsets)
    known = _host_offsets.get(offsets)
    if known is None or known[0] != stamp:
        known = _host_offsets[offsets] = stamp, offsets.tolist()
    return known[1]


def _stamp(offsets: torch.Tensor) -> object:
    """Something that changes when the tensor does, and costs no sync."""
    if offsets.is_cpu:
        return offsets.numpy().tobytes()
    # An inference tensor counts no versions: refilling one on the device goes unnoticed.
    return offsets.data_ptr(), None if offsets.is_inference() else offsets._version


def _pad_to_float16(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """q, k, v and a zeroed output as contiguous `[tokens, heads, padded size]`, in one buffer.

    A single copy of each input gathers its strides, converts it and pads it.
    """
    head_size = q.shape[-1]
    padded_size = padded_head_size(head_size)
    sizes = [x.numel() // head_size for x in (q, k, v, q)]
    buffer = q.new_zeros((sum(sizes), padded_size), dtype=torch.float16)
    copies = [
        copy.view(*x.shape[:-1], padded_size)
        for copy, x in zip(buffer.split(sizes), (q, k, v, q), strict=True)
    ]
    for copy, x in zip(copies, (q, k, v), strict=False):
        copy[..., :head_size].copy_(x)
    return [copy.flatten(0, -3) for copy in copies]


def _unpad_operator() -> Callable[..., None] | None:
    if read_setting(EXPONENTIAL_VARIABLE) == "exact":
        return getattr(torch_npu(), "_npu_flash_attention_unpad", None)
    if not hasattr(torch_npu(), "_npu_flash_attention_unpad_v2"):
        raise ValueError(
            f"{EXPONENTIAL_VARIABLE}=approximate needs _npu_flash_attention_unpad_v2, "
            "which this torch_npu lacks"
        )
    return partial(torch_npu()._npu_flash_attention_unpad_v2, kernel_type=_APPROXIMATE_KERNEL)


def _attend_unpad(
    operator: Callable[..., None],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lengths: list[int],
    scale: float,
) -> None:
    lengths = [length for length in lengths if length]
    calls = [
        lengths[first : first + _UNPAD_MAX_SEGMENTS]
        for first in range(0, len(lengths), _UNPAD_MAX_SEGMENTS)
    ]
    bounds = pairwise(accumulate(map(sum, calls), initial=0))
    for call_lengths, (start, end) in zip(calls, bounds, strict=True):
        operator(
            query=q[start:end],
            key=k[start:end],
            value=v[start:end],
            seq_len=torch.tensor(call_lengths, dtype=torch.int32, device="cpu"),
            scale_value=scale,
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            out=out[start:end],
        )


def _check_prompt_limits(runs: list[Run], heads: int) -> None:
    operator = "the 310P's npu_prompt_flash_attention"
    if runs and heads > _PROMPT_MAX_HEADS:
        raise ValueError(f"q has {heads} heads; {operator} takes at most {_PROMPT_MAX_HEADS}")
    for run in runs:
        for name, rows in (("q", run.query_rows), ("k", run.key_rows)):
            if (length := (rows.stop - rows.start) // run.segments) > _PROMPT_MAX_LENGTH:
                raise ValueError(
                    f"{name} has a segment of {length} tokens; "
                    f"{operator} takes at most {_PROMPT_MAX_LENGTH}"
                )


def _attend_prompt(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor, scale: float
) -> None:
    """Fill `out`; all four are `[batch, length, heads, padded size]`."""
    heads = q.shape[2]
    if (repeats := heads // k.shape[2]) > 1:
        k, v = k.repeat_interleave(repeats, dim=2), v.repeat_interleave(repeats, dim=2)
    for first in range(0, len(q), _PROMPT_MAX_BATCH):
        batch = slice(first, first + _PROMPT_MAX_BATCH)
        out[batch] = torch_npu().npu_prompt_flash_attention(
            q[batch],
            k[batch],
            v[batch],
            num_heads=heads,
            scale_value=scale,
            pre_tokens=_NO_WINDOW,
            next_tokens=_NO_WINDOW,
            input_layout="BSND",
            num_key_value_heads=0,
        )
