"""One small call of each of a layer's lesser operators, by name."""

import torch

from tests.shared_ops.experts.problems import Experts
from tests.shared_ops.latent_inputs.problems import problem as latent_inputs
from tests.shared_ops.mhc import problems as mhc
from tests.shared_ops.pooling.problems import V4_INDEX, Requests
from tests.shared_ops.rope.problems import rope_tables


def _rope(device, tokens=3):
    x, positions = torch.randn(tokens, 2, 16, device=device), torch.arange(tokens, device=device)
    return {"x": x, "positions": positions, "rope": rope_tables(8, 4, device), "norm_eps": 1e-6}


def _pool(device, tokens=5):
    call = Requests(device, [8], **V4_INDEX).arguments((0, 0, tokens))
    return call | {"out_dtype": torch.float16}


def _expansion(device, tokens=3):
    pools = torch.randint(4, (tokens, 2), dtype=torch.int32, device=device)
    return {"pools": pools, "positions": torch.arange(tokens, device=device) + 14, "ratio": 4}


def _post(device, tokens=3):
    shapes = {"y": (64,), "streams": (4, 64), "post": (4,), "comb": (4, 4)}
    return {name: torch.randn(tokens, *shape, device=device) for name, shape in shapes.items()}


CALLS = {
    "apply_rope": _rope,
    "prepare_latent_inputs": latent_inputs,
    "gated_pool": _pool,
    "pools_to_tokens": _expansion,
    "mhc_pre": lambda device, tokens=2: mhc.arguments(device, tokens),
    "mhc_head": lambda device, tokens=2: mhc.arguments(device, tokens, head=True),
    "mhc_post": _post,
    "routed_experts": lambda device, tokens=2: Experts(device, "mxfp4", 2, 32, 32).arguments(
        tokens
    ),
}
