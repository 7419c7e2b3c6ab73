"""Seeded sampling whose draws do not depend on the rest of the batch."""

from collections.abc import Sequence

import numpy as np
import torch


def sample_tokens(
    logits: torch.Tensor,
    temperatures: Sequence[float],
    seeds: Sequence[int],
    positions: Sequence[int],
) -> torch.Tensor:
    """One token for each row of `logits`, by the Gumbel-max trick. Temperature 0 is greedy."""
    tokens = logits.argmax(dim=-1)
    for row, temperature in enumerate(temperatures):
        if temperature > 0:
            # NumPy keeps all 64 bits of a seed; torch's CPU generator keeps 32.
            generator = np.random.default_rng([seeds[row] % 2**64, positions[row]])
            noise = torch.from_numpy(generator.gumbel(size=logits.shape[-1]))
            tokens[row] = (logits[row].double() / temperature + noise).argmax()
    return tokens
