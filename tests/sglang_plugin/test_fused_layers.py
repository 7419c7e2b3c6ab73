"""The CUDA platform's fused norm equals SGLang's PyTorch path."""

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("addends", [0, 1, 2])
@pytest.mark.parametrize(
    "options",
    [{}, {"var_hidden_size": 8}, {"fp32_residual": True}, {"override_orig_dtype": torch.float32}],
    ids=str,
)
def test_norm(device, options, addends):
    from sglang.srt.layers.layernorm import RMSNorm

    from sglang_plugin.platforms.fused_layers import forward_norm

    norm = RMSNorm(1536, eps=0.1, **options).to(device, torch.float16).requires_grad_(False)
    norm.weight.normal_()
    inputs = torch.randn(1 + addends, 3, 2048, dtype=torch.float16, device=device)[..., :1536]
    torch.testing.assert_close(forward_norm(norm, *inputs), norm.forward_native(*inputs))
