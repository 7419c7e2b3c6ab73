"""Running an attention kernel: its grid, its scratch memory and the merge of split tokens."""

from functools import cache
from typing import Any

import torch

from shared_ops.runtime.checks import dense_rows
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher
from shared_ops.sparse_mla import tuning
from shared_ops.sparse_mla.call import AttentionCall
from shared_ops.sparse_mla.formats import FP8_DS_MLA, LATENT_DIM, paging
from shared_ops.sparse_mla.kernels.merge import sparse_mla_merge
from shared_ops.sparse_mla.kernels.portable import sparse_mla_portable

_PART_SIZE = LATENT_DIM + 8  # 16-bit elements: a head's output, and four float32 statistics
_MERGE_BLOCK = 256


class Plan:
    """One kernel at one tiling. All the attention kernels take the same arguments."""

    def __init__(
        self,
        kernel: Any,
        tiling: tuning.Tiling,
        device: torch.device,
        early_merge: bool = False,
        **constants: Any,
    ) -> None:
        self._tiling = tiling
        self._capacity = gpu_of(device).multiprocessors * tiling.resident
        self._attend = Launcher(kernel, num_warps=tiling.warps, **constants)
        self._merge = Launcher(
            sparse_mla_merge,
            D_V=constants["D_V"],
            MAX_SPLITS=tuning.MAX_SPLITS,
            BLOCK_D=_MERGE_BLOCK,
            EARLY=early_merge,
            FP8=constants["FP8"],
            num_warps=1,
            **({"launch_pdl": True} if early_merge else {}),
        )
        self._warm: set[tuple[Any, ...]] = set()

    def run(self, call: AttentionCall) -> None:
        tokens, heads, _ = call.q.shape
        topk, head_blocks = call.indices.shape[-1], -(-heads // self._tiling.heads)
        whole, size = tuning.divide(tokens, head_blocks, topk, self._tiling, self._capacity)
        if call.batch_invariant:
            whole = tokens
        if whole:
            self._launch(call.of_tokens(0, whole), head_blocks, max(topk, 1))
        if whole < tokens:
            self._launch(call.of_tokens(whole, tokens), head_blocks, size)

    def is_long(self, tokens: int) -> bool:
        """Whether so many tokens make enough waves for the last one's idle time not to count."""
        return tokens > tuning.MAX_WAVES_WITH_A_TAIL * self._capacity

    def warm_up(self, call: AttentionCall) -> None:
        """Compiles for calls like this one, by launching an empty grid."""
        if _kind(call) not in self._warm:
            self._launch(call, 0, max(call.indices.shape[-1], 1))

    def _launch(self, call: AttentionCall, head_blocks: int, size: int) -> None:
        q, indices, out = dense_rows(call.q), dense_rows(call.indices), call.out
        lengths = None if call.topk_length is None else dense_rows(call.topk_length)
        sink = None if call.attn_sink is None else dense_rows(call.attn_sink)
        tokens, heads, _ = q.shape
        topk = indices.shape[-1]
        splits, parts = max(1, -(-topk // size)), out
        if splits > 1:
            parts = q.new_empty(tokens * heads * splits * _PART_SIZE)
        slot_count, _, page_stride, row_stride = paging(call.kv)
        out_strides = out.stride()[:2]
        self._attend(
            (tokens * head_blocks, splits), q, call.kv, indices, lengths, sink,
            out, call.max_logits, call.lse, parts,
            call.sm_scale, heads, topk, size, slot_count,
            *q.stride()[:2], page_stride, row_stride, indices.stride(0), *out_strides,
        )  # fmt: skip

        # An empty grid compiles the merge during warm-up, whatever batch that runs.
        if splits > 1 or _kind(call) not in self._warm:
            self._warm.add(_kind(call))
            grid = (tokens * heads if splits > 1 else 0, LATENT_DIM // _MERGE_BLOCK)
            self._merge(
                grid, parts, sink, out, call.max_logits, call.lse, heads, splits, *out_strides
            )


def _kind(call: AttentionCall) -> tuple[Any, ...]:
    return call.q.dtype, call.attn_sink is None, call.topk_length is None


def problem_of(call: AttentionCall) -> tuple[torch.device, int, bool, bool, int, int]:
    """What a plan depends on: device, heads, whether rope and fp8, d_v and page size."""
    _, heads, width = call.q.shape
    fp8 = call.kv_format == FP8_DS_MLA
    return call.q.device, heads, width > LATENT_DIM, fp8, call.out.shape[2], paging(call.kv)[1]


@cache
def _portable_plan(
    device: torch.device, heads: int, has_rope: bool, fp8: bool, d_v: int, page_size: int
) -> Plan:
    gpu = gpu_of(device)
    tiling = tuning.portable_tiling(gpu, heads, fp8)
    return Plan(
        sparse_mla_portable,
        tiling,
        device,
        BLOCK_H=tiling.heads,
        BLOCK_N=tiling.rows,
        num_stages=tiling.stages,
        HAS_ROPE=has_rope,
        FP8=fp8,
        D_V=d_v,
        PAGE_SIZE=page_size,
        NATIVE_E4M3=gpu.converts_e4m3,
    )


def portable_attention(call: AttentionCall) -> None:
    _portable_plan(*problem_of(call)).run(call)
