"""vLLM's encoder attention call, as arguments for `encoder_attention`."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.models.vision import get_multimodal_config, get_vit_attn_backend
from vllm.platforms import current_platform

from shared_ops import encoder_attention
from shared_ops.encoder.backends import MAX_HEAD_SIZE
from shared_ops.models.encoder import warm_up_encoder
from shared_ops.runtime.dispatch import kernel_refusal
from vllm_plugin.names import ENCODER_VARIABLE


class TwinhullMMEncoderAttention(MMEncoderAttention):
    """Takes `[batch, length, heads · d]` or `[batch, length, heads, d]`, and returns the same."""

    backend: str | None = None

    def __init__(self, num_heads: int, head_size: int, *args: Any, **kwargs: Any) -> None:
        if current_platform.is_rocm() or current_platform.is_xpu():
            raise _unsupported("ROCm or XPU")
        if head_size > MAX_HEAD_SIZE:
            raise _unsupported(f"a head size of {head_size}, which is over {MAX_HEAD_SIZE}")
        if getattr(get_multimodal_config(), "mm_encoder_attn_dtype", None) == "fp8":
            raise _unsupported("--mm-encoder-attn-dtype fp8")
        # Models rewrite cu_seqlens into another format for this one.
        if get_vit_attn_backend(head_size, torch.get_default_dtype()).name == "FLASHINFER":
            raise _unsupported("--mm-encoder-attn-backend FLASHINFER")
        super().__init__(num_heads, head_size, *args, **kwargs)
        if current_platform.is_cuda():
            _refuse_graphs_on_the_reference()
            warm_up_encoder(num_heads, self.num_kv_heads, head_size, torch.get_default_dtype())

    def forward_oot(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        max_seqlen: torch.Tensor | int | None = None,
        sequence_lengths: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # As with vLLM's FlashAttention, the offsets run over the whole batch.
        def rows(x: torch.Tensor, heads: int) -> torch.Tensor:
            x = x.reshape(*x.shape[:2], heads, self.head_size)
            return x if cu_seqlens is None else x.flatten(0, 1)

        out = encoder_attention(
            rows(query, self.num_heads),
            rows(key, self.num_kv_heads),
            rows(value, self.num_kv_heads),
            cu_seqlens,
            max_seqlen=_known_on_host(max_seqlen),
            scale=self.scale,
            backend=self.backend,
        )
        return out.view(query.shape)

    forward_cuda = forward_cpu = forward_native = forward_oot


class AscendMMEncoderAttention310(TwinhullMMEncoderAttention):
    """The same on an Ascend 310P. It has not run on the chip."""

    backend = "ascend310p"


def _refuse_graphs_on_the_reference() -> None:
    """The reference reads the offsets on the host, which no CUDA graph can hold."""
    in_graphs = getattr(get_current_vllm_config().compilation_config, "cudagraph_mm_encoder", False)
    if in_graphs and (reason := kernel_refusal(torch.device("cuda"))):
        raise _unsupported(f"cudagraph_mm_encoder on the reference operators ({reason})")


def _known_on_host(length: torch.Tensor | int | None) -> int | None:
    """The longest segment only guides tuning, so it is not worth a sync or a graph break."""
    if isinstance(length, torch.Tensor) and (torch.compiler.is_compiling() or not length.is_cpu):
        return None
    return None if length is None else int(length)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"twinhull's encoder attention does not support {what}. "
        f"Set {ENCODER_VARIABLE}=off to use vLLM's own"
    )
