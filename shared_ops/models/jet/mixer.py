"""The Jet layer that both engines run."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import nn

from shared_ops.jet.batch import SequenceBatch
from shared_ops.jet.core import JetWeights, jet_core
from shared_ops.jet.layout import projection_layout

if TYPE_CHECKING:
    from shared_ops.hybrid import JetBlockConfig

GENERATOR = "dynamic_conv1d.kernel_generator"


def _parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


class JetMixer(nn.Module):
    """One tensor-parallel rank's heads of a Jet layer, in torch's default dtype and device.

    The result is a partial sum: with more than one rank, the engine all-reduces it.
    """

    def __init__(
        self,
        hidden_size: int,
        block: "JetBlockConfig",
        *,
        tp_size: int = 1,
        tp_rank: int = 0,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        heads = block.heads_per_rank(tp_size)
        if not 0 <= tp_rank < tp_size:
            raise ValueError(f"tp_rank must be from 0 to {tp_size - 1}; got {tp_rank}")
        self.tp_rank = tp_rank
        self.backend = backend
        self.norm_eps = block.norm_eps
        self.channels = heads * block.head_v_dim
        self.layout = projection_layout(
            heads, block.head_dim, block.head_v_dim, block.generator_size
        )
        self.in_weight = _parameter(self.layout.width, hidden_size)
        self.taps_weight = _parameter(self.channels * block.conv_size, block.generator_size)
        self.taps_bias = _parameter(self.channels * block.conv_size)
        self.a_log = _parameter(heads, dtype=torch.float32)
        self.dt_bias = _parameter(heads, dtype=torch.float32)
        self.norm_weight = _parameter(block.head_v_dim)
        self.out_weight = _parameter(hidden_size, self.channels)

    def forward(
        self,
        hidden_states: torch.Tensor,
        conv_state: torch.Tensor,
        state: torch.Tensor,
        batch: SequenceBatch,
    ) -> torch.Tensor:
        return self.project_out(self.mix(self.project_in(hidden_states), conv_state, state, batch))

    def project_in(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return F.linear(hidden_states, self.in_weight)

    def mix(
        self,
        projected: torch.Tensor,
        conv_state: torch.Tensor,
        state: torch.Tensor,
        batch: SequenceBatch,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The only step that depends on the batch: an engine may compile the other two apart."""
        weights = JetWeights(
            self.taps_weight,
            self.taps_bias,
            self.a_log,
            self.dt_bias,
            self.norm_weight,
            self.norm_eps,
        )
        return jet_core(projected, weights, conv_state, state, batch, out=out, backend=self.backend)

    def project_out(self, mixed: torch.Tensor) -> torch.Tensor:
        return F.linear(mixed, self.out_weight)

    def load_tensor(self, name: str, tensor: torch.Tensor) -> nn.Parameter:
        """Copy this rank's part of a checkpoint tensor, named as below `self_attn`."""
        everything, layout = slice(None), self.layout
        # Each tensor's parameter, its rows there, and the dimension that is split among ranks.
        parameter, rows, split = {
            "q_proj.weight": (self.in_weight, layout.q, 0),
            "k_proj.weight": (self.in_weight, layout.k, 0),
            "v_proj.weight": (self.in_weight, layout.v, 0),
            "g_proj.weight": (self.in_weight, layout.gate, 0),
            "a_proj.weight": (self.in_weight, layout.decay, 0),
            "b_proj.weight": (self.in_weight, layout.beta, 0),
            f"{GENERATOR}.w1.weight": (self.in_weight, layout.features, None),
            f"{GENERATOR}.w2.weight": (self.taps_weight, everything, 0),
            f"{GENERATOR}.w2.bias": (self.taps_bias, everything, 0),
            "A_log": (self.a_log, everything, 0),
            "dt_bias": (self.dt_bias, everything, 0),
            "o_norm.weight": (self.norm_weight, everything, None),
            "o_proj.weight": (self.out_weight, everything, 1),
        }[name]
        target = parameter.data[rows]
        if split is not None:
            tensor = tensor.narrow(split, self.tp_rank * target.shape[split], target.shape[split])
        target.copy_(tensor)
        return parameter
