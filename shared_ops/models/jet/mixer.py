"""The Jet layer that both engines run, between two of the engine's own linear layers."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from shared_ops.jet import JetWeights, SequenceBatch, jet_core, projection_layout

if TYPE_CHECKING:
    from shared_ops.hybrid import JetBlockConfig

GENERATOR = "dynamic_conv1d.kernel_generator"
FEATURES = f"{GENERATOR}.w1"
# The checkpoint's modules that `in_proj` stacks, in the order of `projection_layout`.
IN_PARTS = ("q_proj", "k_proj", "v_proj", "g_proj", FEATURES, "a_proj", "b_proj")
_PARAMETER_OF = {
    f"{GENERATOR}.w2.weight": "taps_weight",
    f"{GENERATOR}.w2.bias": "taps_bias",
    "A_log": "a_log",
    "dt_bias": "dt_bias",
    "o_norm.weight": "norm_weight",
    "o_proj.weight": "o_proj.weight",
}


class Route(NamedTuple):
    """One call of a parameter's `weight_loader`."""

    parameter: str
    tensor: torch.Tensor
    shard: tuple[str | int, ...] = ()  # which part of a stacked parameter


class JetMixer(nn.Module):
    """One tensor-parallel rank's heads of a Jet layer, in torch's default dtype and device.

    `column` and `row` build the engine's merged column-parallel and row-parallel linear layers,
    through which it shards, quantizes and adapts the projections. `prefix` is this layer's path.
    """

    def __init__(
        self,
        hidden_size: int,
        block: "JetBlockConfig",
        *,
        column: Callable[..., Any],
        row: Callable[..., Any],
        prefix: str,
        tp_size: int = 1,
        tp_rank: int = 0,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        heads = block.heads_per_rank(tp_size)
        self.tp_size, self.tp_rank, self.backend = tp_size, tp_rank, backend
        self.norm_eps = block.norm_eps
        self.channels = heads * block.head_v_dim
        *parts, self.width = projection_layout(
            heads, block.head_dim, block.head_v_dim, block.generator_size
        )
        self.padding = self.width - parts[-1].stop
        # The engine splits every part evenly, so each rank's copy of the features counts.
        sizes = [*(part.stop - part.start for part in parts), self.padding]
        self.in_sizes = [size * tp_size for size in sizes if size]
        self.in_proj = column(hidden_size, self.in_sizes, bias=False, prefix=f"{prefix}.in_proj")
        self.o_proj = row(
            self.channels * tp_size, hidden_size, bias=False, prefix=f"{prefix}.o_proj"
        )
        self.taps_weight = self._parameter(self.channels * block.conv_size, block.generator_size)
        self.taps_bias = self._parameter(self.channels * block.conv_size)
        self.a_log = self._parameter(heads, dtype=torch.float32)
        self.dt_bias = self._parameter(heads, dtype=torch.float32)
        self.norm_weight = self._parameter(block.head_v_dim)

    def mix(
        self,
        projected: torch.Tensor,
        conv_state: torch.Tensor,
        state: torch.Tensor,
        batch: SequenceBatch,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """From `in_proj`'s output to `o_proj`'s input: the one step that depends on the batch."""
        weights = JetWeights(
            self.taps_weight,
            self.taps_bias,
            self.a_log,
            self.dt_bias,
            self.norm_weight,
            self.norm_eps,
        )
        return jet_core(projected, weights, conv_state, state, batch, out=out, backend=self.backend)

    def warm_up(self, conv_state: torch.Tensor, state: torch.Tensor) -> None:
        """A first call compiles every kernel for such pools. This one holds only padding."""
        bounds = torch.arange(2, dtype=torch.int32, device=state.device)
        batch = SequenceBatch(bounds, bounds[:1] - 1, bounds[:1].bool())
        self.mix(self.taps_weight.new_zeros(1, self.width), conv_state, state, batch)

    def routes(self, name: str, tensor: torch.Tensor) -> Iterator[Route]:
        """Where a checkpoint tensor goes. Both names are relative to this layer."""
        part = name.removesuffix(".weight")
        if part not in IN_PARTS:
            yield Route(_PARAMETER_OF[name], tensor)
            return
        if part == FEATURES and self.tp_size > 1:
            tensor = tensor.repeat(self.tp_size, 1)
        yield Route("in_proj.weight", tensor, (IN_PARTS.index(part),))
        if part == IN_PARTS[-1] and self.padding:  # nothing reads it, but it counts in an fp8 scale
            zeros = torch.zeros(self.in_sizes[-1], tensor.shape[1], dtype=tensor.dtype)
            yield Route("in_proj.weight", zeros, (len(IN_PARTS),))

    def _parameter(self, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
        parameter = nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)
        parameter.weight_loader = self._load_rows  # type: ignore[attr-defined]
        return parameter

    def _load_rows(self, param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        """A tensor longer than its parameter is split among the ranks."""
        rows = param.shape[0]
        first = self.tp_rank * rows if loaded_weight.shape[0] > rows else 0
        param.data.copy_(loaded_weight.narrow(0, first, rows))
