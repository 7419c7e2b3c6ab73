"""The shapes of one request's recurrent state on one rank, under SGLang's names."""

from dataclasses import dataclass, field
from math import prod
from typing import Generic, Self, TypeVar

from shared_ops.hybrid.dtypes import Mamba2StateDType, mamba2_state_dtype
from shared_ops.hybrid.sharding import shard, shard_or_replicate
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.checks import check_int


@dataclass(frozen=True, kw_only=True)
class Mamba2StateShape:
    conv: list[tuple[int, int]]  # (channels, window) on one rank
    temporal: tuple[int, int, int]  # (heads, head_dim, state_size) on one rank
    intermediate_size: int
    conv_dim: int
    num_heads: int
    head_dim: int
    state_size: int
    conv_kernel: int
    num_k_heads_per_tp: int = 1

    @property
    def ssm_state_size(self) -> int:
        return self.state_size

    @classmethod
    def create(
        cls,
        tp_world_size: int,
        intermediate_size: int,
        n_groups: int,
        num_heads: int,
        head_dim: int,
        state_size: int,
        conv_kernel: int,
    ) -> Self:
        """One rank's share of a layer with these whole sizes.

        Args:
            tp_world_size: the number of tensor-parallel ranks.
            intermediate_size: the value channels, usually `num_heads` × `head_dim`.
            n_groups: the groups of heads that share keys and queries (B and C).
            num_heads: the value heads.
            head_dim: the width of a value head.
            state_size: the width of a key; 0 for a layer with a convolution alone.
            conv_kernel: the convolution's taps.
        """
        check_int("tp_world_size", tp_world_size, 1)
        check_int("intermediate_size", intermediate_size, 1)
        check_int("head_dim", head_dim, 1)
        check_int("state_size", state_size, 0)
        check_int("conv_kernel", conv_kernel, 1)
        heads = shard("num_heads", num_heads, tp_world_size)
        groups = shard_or_replicate("n_groups", n_groups, tp_world_size)
        channels = shard("intermediate_size", intermediate_size, tp_world_size)
        channels += 2 * groups * state_size
        return cls(
            conv=[(channels, conv_kernel - 1)],
            temporal=(heads, head_dim, state_size),
            intermediate_size=intermediate_size,
            conv_dim=channels * tp_world_size,
            num_heads=num_heads,
            head_dim=head_dim,
            state_size=state_size,
            conv_kernel=conv_kernel,
            num_k_heads_per_tp=groups,
        )


@dataclass(frozen=True, kw_only=True)
class KimiLinearStateShape:
    conv: list[tuple[int, int]]  # (window, channels) on one rank: the reverse of Mamba2's
    temporal: tuple[int, int, int]
    num_heads: int
    head_dim: int
    num_k_heads: int
    head_k_dim: int
    conv_kernel: int
    num_spec: int
    num_k_heads_per_tp: int = 1

    @classmethod
    def create(
        cls,
        tp_world_size: int,
        num_heads: int,
        head_dim: int,
        num_k_heads: int | None = None,
        head_k_dim: int | None = None,
        conv_kernel_size: int = 4,
        num_spec: int = 0,
    ) -> Self:
        """One rank's share of a layer with these whole sizes.

        Args:
            tp_world_size: the number of tensor-parallel ranks.
            num_heads: the value heads.
            head_dim: the width of a value head.
            num_k_heads: the key heads. By default, `num_heads`.
            head_k_dim: the width of a key head. By default, `head_dim`.
            conv_kernel_size: the convolution's taps.
            num_spec: the speculated tokens, which are recorded but take no state.
        """
        num_k_heads = num_heads if num_k_heads is None else num_k_heads
        head_k_dim = head_dim if head_k_dim is None else head_k_dim
        check_int("tp_world_size", tp_world_size, 1)
        heads = shard("num_heads", num_heads, tp_world_size)
        check_int("head_dim", head_dim, 1)
        check_int("num_k_heads", num_k_heads, 1)
        check_int("head_k_dim", head_k_dim, 1)
        check_int("conv_kernel_size", conv_kernel_size, 1)
        check_int("num_spec", num_spec, 0)
        key_channels = shard("num_k_heads × head_k_dim", num_k_heads * head_k_dim, tp_world_size)
        return cls(
            conv=[(conv_kernel_size - 1, heads * head_dim + 2 * key_channels)],
            temporal=(heads, head_dim, head_dim),
            num_heads=num_heads,
            head_dim=head_dim,
            num_k_heads=num_k_heads,
            head_k_dim=head_k_dim,
            conv_kernel=conv_kernel_size,
            num_spec=num_spec,
            num_k_heads_per_tp=cdiv(num_k_heads, tp_world_size),
        )


Shape = TypeVar("Shape", Mamba2StateShape, KimiLinearStateShape)


@dataclass(frozen=True, kw_only=True)
class _CacheParams(Generic[Shape]):
    shape: Shape
    layers: list[int]
    dtype: Mamba2StateDType = field(default_factory=mamba2_state_dtype)

    def __post_init__(self) -> None:
        if self.dtype is None:
            object.__setattr__(self, "dtype", mamba2_state_dtype())

    @property
    def mamba_cache_per_req(self) -> int:
        """Bytes of state for one request on one rank, over all of `layers`."""
        conv = sum(map(prod, self.shape.conv)) * self.dtype.conv.itemsize
        temporal = prod(self.shape.temporal) * self.dtype.temporal.itemsize
        return (conv + temporal) * len(self.layers)

    @property
    def is_kda(self) -> bool:
        """Whether the decay is per channel (Kimi delta attention) instead of per head."""
        return False


@dataclass(frozen=True, kw_only=True)
class Mamba2CacheParams(_CacheParams[Mamba2StateShape]):
    """A layer's `shape`, the `layers` that keep such a state, and its `dtype`."""


@dataclass(frozen=True, kw_only=True)
class KimiLinearCacheParams(_CacheParams[KimiLinearStateShape]):
    """A layer's `shape`, the `layers` that keep such a state, and its `dtype`."""

    @property
    def is_kda(self) -> bool:
        return True
