"""The columns of a Jet layer's fused input projection, on one rank."""

from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

# Whole rows of the projection stay aligned for wide loads and tensor cores.
_ALIGNMENT = 64


class ProjectionLayout(NamedTuple):
    """The narrow parts come last, so that they put no other part off its alignment."""

    q: slice
    k: slice
    v: slice
    gate: slice
    features: slice  # of the tap generator; every rank computes all of them
    decay: slice
    beta: slice
    width: int


@cache
def projection_layout(heads: int, key_dim: int, value_dim: int, features: int) -> ProjectionLayout:
    keys, values = heads * key_dim, heads * value_dim
    edges = list(accumulate((keys, keys, values, values, features, heads, heads), initial=0))
    q, k, v, gate, generator, decay, beta = (slice(*bounds) for bounds in pairwise(edges))
    width = -(-edges[-1] // _ALIGNMENT) * _ALIGNMENT
    return ProjectionLayout(q, k, v, gate, generator, decay, beta, width)
