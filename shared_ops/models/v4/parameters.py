"""The parameters of the shared modules, and where each of a checkpoint's tensors goes."""

import re
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import nn

# A checkpoint's name, the parameter's, and which part of it.
_PLACES = (
    (r"attn\.wq_a\.", "attn.fused_wqa_wkv.", 0),
    (r"attn\.wkv\.", "attn.fused_wqa_wkv.", 1),
    (r"compressor\.wkv\.weight", "compressor.wkv_wgate", 0),
    (r"compressor\.wgate\.weight", "compressor.wkv_wgate", 1),
    (r"shared_experts\.w1\.", "shared_experts.gate_up_proj.", 0),
    (r"shared_experts\.w3\.", "shared_experts.gate_up_proj.", 1),
    (r"shared_experts\.w2\.", "shared_experts.down_proj.", None),
    (r"wo_a\.weight", "wo_a", None),
    (r"weights_proj\.weight", "weights_proj", None),
    (r"hc_(attn|ffn|head)_", r"hc_\1.", None),
    (r"gate\.bias", "gate.e_score_correction_bias", None),
)


class Linears(Protocol):
    """An engine's linear layers for one attention module. They may be quantised.

    Each is named by its path below that module, and returns (output, bias) as both engines' do.
    """

    rank: int  # in tensor parallelism
    ranks: int

    def replicated(self, name: str, inputs: int, outputs: list[int]) -> nn.Module:
        """With several `outputs`, its `weight_loader` takes the number of one."""

    def split_by_output(self, name: str, inputs: int, outputs: int) -> nn.Module: ...

    def split_by_input(self, name: str, inputs: int, outputs: int) -> nn.Module:
        """It sums over the ranks."""


def parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


class Norm(nn.RMSNorm):
    eps: float


def norm(width: int, eps: float) -> Norm:
    return Norm(width, eps).requires_grad_(False)


def split_over_ranks(share: nn.Parameter, rank: int) -> nn.Parameter:
    """Makes a parameter load this rank's rows."""

    def load(param: nn.Parameter, loaded_weight: torch.Tensor) -> None:
        param.data.copy_(loaded_weight.narrow(0, rank * len(param), len(param)))

    share.weight_loader = load  # type: ignore[attr-defined]
    return share


def stacked(whole: nn.Parameter) -> nn.Parameter:
    """Makes a parameter load from several tensors of one size."""

    def load(param: nn.Parameter, loaded_weight: torch.Tensor, part: int) -> None:
        param.data.narrow(0, part * len(loaded_weight), len(loaded_weight)).copy_(loaded_weight)

    whole.weight_loader = load  # type: ignore[attr-defined]
    return whole


def load_tensor(parameters: Mapping[str, nn.Parameter], name: str, tensor: torch.Tensor) -> str:
    """Loads anything that `CheckedLoad` yields but a routed expert. Gives the parameter's name."""
    name, part = re.sub(r"\.scale$", ".weight_scale_inv", name), None
    for pattern, place, number in _PLACES:
        name, found = re.subn(pattern, place, name)
        if found:
            part = number
            break
    target = parameters[name]
    if not (loader := getattr(target, "weight_loader", None)):
        target.data.copy_(tensor)
    elif part is None:
        loader(target, tensor)
    else:
        loader(target, tensor, part)
    return name
