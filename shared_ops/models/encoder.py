"""What both engines do as they build a vision or audio tower's attention layer."""

from functools import cache

import torch

from shared_ops import encoder_attention


@cache
def warm_up_encoder(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> None:
    """Compiles this layer's kernels for the current GPU, so that no request waits for them.

    An engine's own warm-up can be turned off, and may never reach the tower.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    fused = torch.zeros(1, 2, heads + 2 * kv_heads, head_size, dtype=dtype, device=device)
    q, k, v = fused.split([heads, kv_heads, kv_heads], dim=2)
    encoder_attention(q, k, v)
    encoder_attention(q[0], k[0], v[0], torch.tensor([0, 2], dtype=torch.int32, device=device))
