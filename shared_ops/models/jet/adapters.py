"""A PEFT adapter's low-rank factors, stacked as the model's layers are."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from shared_ops.models.checkpoint import check_shape
from shared_ops.models.jet.checkpoint import STACKED
from shared_ops.models.jet.mixer import FEATURES, IN_PARTS
from shared_ops.models.jet.shapes import checkpoint_shapes

if TYPE_CHECKING:
    from shared_ops.hybrid import JetNemotronConfig

Factors = dict[str, torch.Tensor]

_FACTOR = re.compile(
    r"(?:base_model\.model\.)?(model\.layers\.(\d+)\.\w+)\.(.+)\.(lora_[AB])\.weight"
)
# The generator's second layer is missing: it runs inside the convolution's kernel.
_JET_STACKS = {"in_proj": IN_PARTS, "o_proj": ("o_proj",)}
_OTHER_STACKS = {**STACKED, "o_proj": ("o_proj",), "down_proj": ("down_proj",)}


def stack_factors(
    config: "JetNemotronConfig", factors: Mapping[str, torch.Tensor], rank: int, tp_size: int = 1
) -> Factors:
    """Each stacked layer's A and B, by name: its parts' rows in turn, zeros for a part left out.

    B's rows are those of the layer's weight before it is split among `tp_size` ranks. A factor
    that is misshapen, lacks its partner or belongs to no such layer is an error.
    """
    shapes, stacked = checkpoint_shapes(config), {}
    given: Factors = {}
    layers: dict[
        str, dict[str, tuple[int, ...]]
    ] = {}  # each one's parts, with their weights' shapes
    for name, factor in factors.items():
        match = _FACTOR.fullmatch(name)
        path, layer, part, side = match.groups() if match else ("", "-1", "", "")
        is_jet = path.endswith("self_attn") and int(layer) in config.linear_layer_ids
        stacks = _JET_STACKS if is_jet else _OTHER_STACKS
        stack = next((stack for stack, parts in stacks.items() if part in parts), None)
        if stack is None or f"{path}.{part}.weight" not in shapes:
            raise ValueError(f"twinhull: Jet-Nemotron cannot apply the adapter's {name}")
        outputs, inputs = shapes[f"{path}.{part}.weight"]
        check_shape(name, factor, (rank, inputs) if side == "lora_A" else (outputs, rank))
        given[f"{path}.{part}.{side}"] = factor
        parts = (f"{path}.{part}" for part in stacks[stack])
        layers[f"{path}.{stack}"] = {part: shapes[f"{part}.weight"] for part in parts}
    for layer, weights in layers.items():
        pairs = [_pair(given, part, shape, rank, tp_size) for part, shape in weights.items()]
        for side, rows in zip("AB", zip(*pairs, strict=True), strict=True):
            stacked[f"{layer}.lora_{side}.weight"] = torch.cat(rows)
    return stacked


def _pair(
    given: Factors, part: str, shape: tuple[int, ...], rank: int, tp_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = given.get(f"{part}.lora_A"), given.get(f"{part}.lora_B")
    if a is None and b is None:
        like = next(iter(given.values()))
        a, b = like.new_zeros(rank, shape[1]), like.new_zeros(shape[0], rank)
    if a is None or b is None:
        raise ValueError(f"twinhull: the adapter has only one of lora_A and lora_B for {part}")
    return a, b.repeat(tp_size, 1) if part.endswith(FEATURES) else b
