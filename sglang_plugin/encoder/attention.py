"""SGLang's vision attention call, as arguments for `encoder_attention`."""

from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention import vision
from sglang.srt.platforms import current_platform
from torch import nn

from shared_ops import encoder_attention
from shared_ops.models.encoder import warm_up_encoder
from shared_ops.runtime.log import warn_once

_NO_WINDOW = (-1, -1)


class TwinhullVisionAttention(nn.Module):
    """Takes and returns `[batch · length, heads, d]`, like SGLang's other vision backends."""

    def __init__(self, *, softmax_scale: float | None = None, **layer: Any) -> None:
        super().__init__()
        if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
            raise ValueError("twinhull: encoder attention needs SGLANG_VIT_ENABLE_CUDA_GRAPH unset")
        self.scale = softmax_scale
        # A mask says everything about who sees whom, so this never flattens the batch.
        layer |= {"flatten_batch": False, "softmax_scale": softmax_scale}
        self.masked = vision.VisionSdpaAttention(**layer)
        if current_platform.device_type == "cuda":
            shape = layer["num_heads"], layer["num_kv_heads"], layer["head_dim"]
            warm_up_encoder(*shape, torch.get_default_dtype())

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cu_seqlens: Any,
        bsz: int,
        seq_len: int,
        softmax_scale: float | None = None,
        forward_metadata: Any = None,
        attention_mask: torch.Tensor | None = None,
        window_size: tuple[int, int] = _NO_WINDOW,
        s_aux: torch.Tensor | None = None,
        **unused: Any,
    ) -> torch.Tensor:
        scale = self.scale if softmax_scale is None else softmax_scale
        window = None if tuple(window_size) == _NO_WINDOW else (window_size[0], window_size[1])
        if attention_mask is not None:
            if window is not None or s_aux is not None:
                raise NotImplementedError(
                    "twinhull: encoder attention takes a mask, or a window and sinks, but not both"
                )
            warn_once("encoder attention with a mask runs on SGLang's SDPA")
            self.masked.scale = q.shape[-1] ** -0.5 if scale is None else scale
            return self.masked(q, k, v, bsz, attention_mask=attention_mask)

        sinks = None if s_aux is None else s_aux.float()
        attend = partial(encoder_attention, scale=scale, window=window, sinks=sinks)
        offsets, longest = _segments(cu_seqlens, forward_metadata)
        if offsets is None:
            batches = (x.unflatten(0, (bsz, -1)) for x in (q, k, v))
            return attend(*batches).flatten(0, 1)
        if bsz > 1 and len(offsets) == bsz + 1:
            offsets, longest = _separate_padding(offsets, seq_len), seq_len
        if q.device.type == "cuda":
            offsets = offsets.int()  # the type that the kernels were compiled for
        return attend(q, k, v, offsets, max_seqlen=longest)


def _segments(cu_seqlens: Any, metadata: Any) -> tuple[torch.Tensor | None, int | None]:
    """The offsets, or None for one segment per batch row; and the longest segment, if known."""
    if metadata is not None:
        return metadata.cu_seqlens, metadata.max_seqlen
    if isinstance(cu_seqlens, vision.SingletonCache):
        return cu_seqlens.get_data(), None
    if isinstance(cu_seqlens, list):  # [offsets, ..., longest]
        return cu_seqlens[0], cu_seqlens[-1]
    return cu_seqlens, None


def _separate_padding(offsets: torch.Tensor, row_length: int) -> torch.Tensor:
    """In a padded batch, the offsets add up the real lengths, and each image starts its own row.

    Each row's padding becomes a segment of its own, which no real token sees.
    """
    starts = torch.arange(len(offsets), dtype=offsets.dtype, device=offsets.device) * row_length
    separated = starts.repeat_interleave(2)[:-1]
    separated[1::2] += offsets.diff()
    return separated
