"""What stands between a GLM-5.3-Flash checkpoint and either engine's own loader."""

import re
from copy import copy
from typing import Any

from torch import nn

from shared_ops.models.checkpoint import Shapes
from shared_ops.models.glm53.tensors import TEXT, TOWER, text_shapes, tower_shapes
from shared_ops.models.sparse.checkpoint import CheckedLoad

_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")
_INPUTS = ("in_proj_qkvbfg_a", "fused_qkvbfg_a_proj")
# The modules into which one engine or the other fuses a matrix, or renames it.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), (*_INPUTS, "qkv_proj")),
    **dict.fromkeys(("b_proj", "f_a_proj", "g_a_proj"), (*_INPUTS, "fused_bfg_a_proj")),
    **dict.fromkeys(("f_b_proj", "g_b_proj"), ("fused_fg_b_proj",)),
    "qkv": ("qkv_proj",),
}


class CheckedGlm53Load(CheckedLoad):
    """Takes the whole model and its config. `has_tower`: whether the engine built the tower."""

    def __init__(
        self, model: nn.Module, config: Any, layers: range, *, has_tower: bool, **options: Any
    ) -> None:
        self._tower_shapes = tower_shapes(config.vision_config) if has_tower else {}
        text = copy(config.text_config)
        text.quantization_config = getattr(config, "quantization_config", None)
        super().__init__(model, text, layers, **options)
        self._parameters = {
            path.removeprefix("language_model."): suffixes
            for path, suffixes in self._parameters.items()
        }

    def _shapes_of(self, config: Any) -> Shapes:
        return text_shapes(config) | self._tower_shapes

    def _is_unused(self, name: str) -> bool:
        """MTP layers, and the tower of a server that takes no pictures."""
        if layer := _LAYER.match(name):
            return int(layer[1]) >= self._config.num_hidden_layers
        return name.startswith(f"{TOWER}.") and not self._tower_shapes

    def _is_needed(self, name: str) -> bool:
        return name in self._tower_shapes or super()._is_needed(_engine_name(name))

    def _parameters_of(self, matrix: str) -> set[str] | None:
        matrix = _engine_name(matrix)
        parent, _, module = matrix.rpartition(".")
        homes = (f"{parent}.{fused}" for fused in _FUSED.get(module, ()))
        return super()._parameters_of(next(filter(self._parameters.__contains__, homes), matrix))


def _engine_name(name: str) -> str:
    return name.replace(TEXT, "model").replace(TOWER, "visual")
