"""The cosines and sines of DeepSeek V4's two ropes."""

import math
from typing import Any

import torch

from shared_ops.models.v4.config import rope_of


def rope_table(config: Any, compressed: bool, positions: int) -> torch.Tensor:
    """float32 [positions, 64] on the default device: each pair's cosine, then each pair's sine."""
    # The CPU's powers, as in the reference: an error in the last bit grows with the position.
    with torch.device("cpu"):
        frequencies = _frequencies(rope_of(config, compressed), config.qk_rope_head_dim)
    steps = torch.arange(positions, dtype=torch.float32)
    angles = torch.outer(steps, frequencies.to(steps.device))
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _frequencies(rope: dict[str, Any], width: int) -> torch.Tensor:
    pairs = torch.arange(width // 2, dtype=torch.float32)
    periods = rope["rope_theta"] ** (2 * pairs / width)
    if rope["rope_type"] == "default":
        return 1 / periods

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return width / 2 * math.log(period, rope["rope_theta"])

    # YaRN keeps the fast pairs, slows the slow ones by `factor`, and blends those between.
    first = max(math.floor(pair_that_turns(rope.get("beta_fast") or 32)), 0)
    last = min(math.ceil(pair_that_turns(rope.get("beta_slow") or 1)), width - 1)
    kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return 1 / (rope["factor"] * periods) * (1 - kept) + 1 / periods * kept
