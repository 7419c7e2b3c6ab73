"""The values that the Jet backends receive. A call's arguments have been checked."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from shared_ops.runtime.arithmetic import round_up
from shared_ops.runtime.checks import INDEX_DTYPES, check_int, check_tensor

_BOOL = (torch.bool,)
# Whole rows of the projection stay aligned for wide loads and tensor cores.
_ROW_ALIGNMENT = 64


class SequenceBatch(NamedTuple):
    """A packed batch of prefills and decodes, in any order.

    A sequence with a negative slot is padding, as are the tokens past `cu_seqlens[-1]`: they come
    back as zeros and touch no state. An empty sequence leaves its slot alone.

    The reference backend refuses bad values. The kernels cannot, so they answer with NaN and write
    no state: for one sequence if its slot is past the pool, and for the whole batch if `cu_seqlens`
    does not start at 0, decreases, or ends past the last token.

    Attributes:
        cu_seqlens: int32 or int64 `[sequences + 1]`: where each sequence's tokens start.
        state_slots: int32 or int64 `[sequences]`: each sequence's own index into the pools.
        has_state: bool `[sequences]`. False starts from zero, whatever the slot holds.
        num_decodes: How many leading sequences have one token. It saves idle programs; any value
            is correct.
    """

    cu_seqlens: torch.Tensor
    state_slots: torch.Tensor
    has_state: torch.Tensor
    num_decodes: int = 0

    def check(self, device: torch.device) -> None:
        check_tensor("state_slots", self.state_slots, ("sequences",), INDEX_DTYPES, device)
        sequences = self.state_slots.shape[0]
        check_tensor("cu_seqlens", self.cu_seqlens, (sequences + 1,), INDEX_DTYPES, device)
        check_tensor("has_state", self.has_state, (sequences,), _BOOL, device)
        check_int("num_decodes", self.num_decodes, 0)

    def check_values(self, tokens: int, slots: int) -> None:
        """Reads the tensors, so only the reference backend calls it."""
        bounds = self.cu_seqlens.tolist()
        if bounds[0] != 0 or bounds[-1] > tokens or any(a > b for a, b in pairwise(bounds)):
            raise ValueError(
                f"cu_seqlens must start at 0, never fall, and end within the {tokens} tokens"
            )
        used = [slot for _, slot, _ in self.live_sequences()]
        if used and max(used) >= slots:
            raise ValueError(f"state_slots names slot {max(used)} of a pool of {slots}")
        if len(set(used)) < len(used):
            raise ValueError("state_slots gives one slot to two sequences")

    def live_sequences(self) -> Iterator[tuple[slice, int, bool]]:
        """The rows, slot and has_state of each sequence that is neither padding nor empty."""
        bounds = pairwise(self.cu_seqlens.tolist())
        for (start, end), slot, resumes in zip(
            bounds, self.state_slots.tolist(), self.has_state.tolist(), strict=True
        ):
            if slot >= 0 and end > start:
                yield slice(start, end), slot, resumes


class JetWeights(NamedTuple):
    """A Jet layer's parameters between its input and output projections.

    Attributes:
        taps_weight: `[heads · V · W, R]`, the `weight` of `dynamic_conv`.
        taps_bias: `[heads · V · W]`, its `bias`.
        a_log, dt_bias: `[heads]`. The log decay is `−exp(a_log) · softplus(decay + dt_bias)`.
        norm_weight: `[V]`, the `weight` of `gated_rms_norm`.
        norm_eps: Its `eps`.
    """

    taps_weight: torch.Tensor
    taps_bias: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    norm_weight: torch.Tensor
    norm_eps: float


class ProjectionLayout(NamedTuple):
    """Slices of columns. Those of one column a head come last, to leave the others aligned."""

    q: slice
    k: slice
    v: slice
    gate: slice
    features: slice  # of the tap generator; every rank computes all of them
    decay: slice
    beta: slice
    width: int

    def split(self, projected: torch.Tensor) -> list[torch.Tensor]:
        return [projected[:, columns] for columns in self[:-1]]

    def as_columns(self) -> dict[str, int]:
        """Where each part after q starts, by the kernels' names."""
        names = ("K", "X", "GATE", "FEATURES", "DECAY", "BETA")
        return {f"{name}_COLUMN": x.start for name, x in zip(names, self[1:-1], strict=True)}


@cache
def projection_layout(heads: int, key_dim: int, value_dim: int, features: int) -> ProjectionLayout:
    """The columns of a Jet layer's fused input projection, which `jet_core` reads.

    Args:
        heads: The heads on this rank.
        key_dim: K, the size of a head's query and key.
        value_dim: V, the size of a head's value and gate.
        features: R, the hidden size of the tap generator.
    """
    keys, values = heads * key_dim, heads * value_dim
    edges = list(accumulate((keys, keys, values, values, features, heads, heads), initial=0))
    q, k, v, gate, generator, decay, beta = (slice(*bounds) for bounds in pairwise(edges))
    width = round_up(edges[-1], _ROW_ALIGNMENT)
    return ProjectionLayout(q, k, v, gate, generator, decay, beta, width)


class Plan(NamedTuple):
    """A batch, as the kernels divide it."""

    arguments: tuple[
        torch.Tensor, torch.Tensor, torch.Tensor, int, int
    ]  # as every kernel takes them
    tokens: int
    sequences: int
    decodes: int  # leading sequences that are stepped token by token, whatever their length
    compile_only: bool = False

    @classmethod
    def of(cls, batch: SequenceBatch, tokens: int) -> "Plan":
        cu_seqlens, state_slots, has_state, decodes = batch
        sequences = state_slots.shape[0]
        tensors = cu_seqlens.contiguous(), state_slots.contiguous(), has_state.contiguous()
        decodes = sequences if tokens <= sequences else min(decodes, sequences)
        return cls((*tensors, tokens, sequences), tokens, sequences, decodes)

    def grid(self, *sizes: int) -> tuple[int, ...]:
        return (0,) if self.compile_only else sizes


class Pool(NamedTuple):
    """A pool's shape and strides within one slot, which the kernels are compiled for."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, pool: torch.Tensor) -> "Pool":
        return cls(pool.shape[1:], pool.stride()[1:])

    def as_windows(self) -> dict[str, int]:
        channel_stride, age_stride = self.strides
        return {"CHANNEL_STRIDE": channel_stride, "AGE_STRIDE": age_stride, "W": self.shape[1] + 1}

    def as_states(self) -> dict[str, int]:
        names = ("HEADS", "V", "K", "HEAD_STRIDE", "ROW_STRIDE")
        return dict(zip(names, (*self.shape, *self.strides[:2]), strict=True))


class DeltaRuleCall(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    state: torch.Tensor
    batch: SequenceBatch
    out: torch.Tensor


class ConvCall(NamedTuple):
    x: torch.Tensor
    features: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    windows: torch.Tensor
    batch: SequenceBatch
    out: torch.Tensor


class CoreCall(NamedTuple):
    projected: torch.Tensor
    layout: ProjectionLayout
    weights: JetWeights
    windows: torch.Tensor
    state: torch.Tensor
    batch: SequenceBatch
    out: torch.Tensor


class ProjectionCall(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    norm_weight: torch.Tensor | None
    eps: float
    addend: torch.Tensor | None
    gated: bool
    out: torch.Tensor
