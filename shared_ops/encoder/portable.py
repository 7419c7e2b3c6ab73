"""The host side of encoder attention's `triton` backend, and what `hopper` shares with it."""

from functools import cache
from typing import Any

import torch

from shared_ops.encoder import tuning
from shared_ops.encoder.call import EncoderCall, lengths_from_offsets
from shared_ops.encoder.kernels.attention import encoder_attend, mark_malformed
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher

_VECTOR = 8  # 16-bit elements in a 16-byte load
_MAX_ROW_STRIDE = 1 << 23  # offsets inside one tile are 32-bit; those between tiles are not
_MARK_MALFORMED = Launcher(mark_malformed)
_compiled: set[tuple[Any, ...]] = set()


def _stride_unit(head_size: int) -> int:
    """The elements that the kernels count strides in.

    Triton widens its loads only for strides that it knows to divide by 16, which 72 does not.
    Multiplying by a constant unit inside the kernel tells it enough.
    """
    return 1 if head_size % _VECTOR else _VECTOR


def _addressable(x: torch.Tensor, unit: int) -> tuple[torch.Tensor, list[int]]:
    """`x`, copied if its layout would need another kernel, and its batch, row and head strides."""
    batch, row, head, column = (0, *x.stride())[-4:]
    if column != 1 or row >= _MAX_ROW_STRIDE or (batch | row | head) % unit or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
        batch, row, head, _ = (0, *x.stride())[-4:]
    return x, [batch // unit, row // unit, head // unit]


def _device_offsets(name: str, offsets: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The offsets beside their tokens. Those given on the host are checked: that needs no sync."""
    if offsets.is_cpu:
        lengths_from_offsets(offsets.tolist(), len(tokens), name)
        offsets = offsets.to(tokens.device)
    return dense_rows(offsets)


def segment_arguments(call: EncoderCall) -> tuple[Any, ...]:
    """Both offsets, or None for a batch, and the counts of segments, queries and keys."""
    q, k, offsets, key_offsets = call.q, call.k, call.cu_seqlens, call.cu_seqlens_k
    queries, keys = q.shape[-3], k.shape[-3]
    if offsets is None or key_offsets is None:
        return None, None, q.shape[0], queries, keys
    shared = key_offsets is offsets and queries == keys
    offsets = _device_offsets("cu_seqlens", offsets, q)
    key_offsets = offsets if shared else _device_offsets("cu_seqlens_k", key_offsets, k)
    return offsets, key_offsets, offsets.shape[0] - 1, queries, keys


def launch(
    kernel: Launcher, other: Launcher, programs: int, call: EncoderCall, segments: tuple[Any, ...]
) -> None:
    """The first launch also compiles `other`, which other lengths take, so that none waits."""
    unit = _stride_unit(call.q.shape[-1])
    (q, q_strides), (k, k_strides), (v, v_strides) = (_addressable(x, unit) for x in call[:3])
    sinks = None if call.sinks is None else dense_rows(call.sinks)
    softmax = call.scale, *(call.window or (None, None)), sinks
    arguments = q, k, v, call.out, *segments, *q_strides, *k_strides, *v_strides, *softmax
    dtypes = [getattr(x, "dtype", None) for x in (q, *segments[:2], sinks)]
    if (variant := (kernel, other, q.device, *dtypes)) not in _compiled:
        other((0,), *arguments)
        _compiled.add(variant)
    kernel((programs,), *arguments)


@cache
def _kernel(heads: int, group: int, head_size: int, arch: int, tiles: tuning.Tiles) -> Launcher:
    main, rest = tuning.split_head(head_size, arch)
    return Launcher(
        encoder_attend,
        HEADS=heads, GROUP=group, UNIT=_stride_unit(head_size), D=head_size, MAIN=main, REST=rest,
        BLOCK_Q=tiles.queries, BLOCK_K=tiles.keys, FIXED_PEAK=tiles.fixed_peak,
        num_warps=tiles.warps, num_stages=tiles.stages,
        **({"maxnreg": tiles.registers} if tiles.registers else {}),  # an option of NVIDIA's only
    )  # fmt: skip


def attend(call: EncoderCall) -> None:
    q, segments, gpu = call.q, segment_arguments(call), gpu_of(call.q.device)
    batch, queries, heads, head_size = (1, *q.shape)[-4:]
    choices = tuning.short_now_and_later(call.longest, call.window is not None)
    tiles, other = (tuning.tiles(gpu, head_size, q.dtype, short) for short in choices)
    shape = heads, heads // call.k.shape[-2], head_size, gpu.arch
    if call.cu_seqlens is None:
        count = batch * cdiv(queries, tiles.queries)
    else:
        count = queries // tiles.queries + len(call.cu_seqlens)
    launch(_kernel(*shape, tiles), _kernel(*shape, other), count * heads, call, segments)
    if call.cu_seqlens is not None:
        _MARK_MALFORMED((1,), call.out, call.out.numel(), *segments)
