"""What stands between a DeepSeek V3.2 or GLM-5 checkpoint and either engine's own loader."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from shared_ops.models.checkpoint import EMBEDDING, HEAD, Shapes, TensorCheck, Tensors
from shared_ops.models.quantized import QuantizedCheck
from shared_ops.models.sparse.config import shares_topk
from shared_ops.models.sparse.tensors import FINAL_NORM, checkpoint_shapes, draft_shapes

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_EXPERT = re.compile(r"(.+\.mlp)\.(?:experts\.(\d+)|shared_experts)\.(gate|up|down)_proj")
_EXPERT_PARAMETER = re.compile(r"(.+\.mlp)\.experts\.(?:\w+\.)*(w13|w2)_(\w+)")
_STACKED_EXPERTS = re.compile(r"(.+\.mlp\.experts)\.(gate_up|down)_proj")
# The modules into which one engine or the other fuses a matrix.
_FUSED = {
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj",),
    "q_a_proj": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
    "kv_a_proj_with_mqa": ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa"),
}


class CheckedLoad:
    """Checks each load of one rank's model. Build it right after the model, whose head is untied.

    `layers` are the pipeline stage's. `experts` are those whose weights reach this rank, if the
    engine filters them. `converts` picks the modules that take a matrix in any form.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        layers: range,
        *,
        quantized: bool,
        experts: Collection[int] | None = None,
        converts: Callable[[str, nn.Module], bool] = lambda name, module: False,
    ) -> None:
        self.whole = True  # whether the next load must fill the model, or only updates it
        self._config, self._layers, self._experts = config, layers, experts
        self._quantized = quantized
        self._shapes = self._shapes_of(config)
        self.head_is_embedding = False
        # Read now, because an engine repacks its parameters once they are loaded.
        self._parameters: dict[str, set[str] | None] = _parameter_suffixes(model, converts)

    def _shapes_of(self, config: Any) -> Shapes:
        return checkpoint_shapes(config)

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors to load. Raises at a wrong one, and at the end for missing ones."""
        whole = self.whole
        check = TensorCheck(self._shapes, self._is_unused)
        if self._quantized:
            quantization = getattr(self._config, "quantization_config", None) or {}
            check = QuantizedCheck(self._shapes, self._is_unused, quantization, self._is_needed)
        yield from check.each(self._with_tied_head(_one_expert_each(tensors), whole))
        if whole and isinstance(check, QuantizedCheck):
            check.require_filled(filter(self._is_needed, self._shapes), self._parameters_of)
        elif whole:
            check.require(filter(self._is_needed, self._shapes))

    def _with_tied_head(self, tensors: Tensors, whole: bool) -> Tensors:
        """As in transformers, a head in the checkpoint wins over `tie_word_embeddings`."""
        if whole:
            self.head_is_embedding = self._config.tie_word_embeddings
        embedding = None
        for name, tensor in tensors:
            if name == HEAD:
                self.head_is_embedding = False
            elif name == EMBEDDING and self.head_is_embedding:
                embedding = tensor.clone()  # a streaming loader reuses its buffer
            yield name, tensor
        if embedding is not None and self.head_is_embedding:
            yield HEAD, embedding

    def _is_unused(self, name: str) -> bool:
        """MTP layers, and the indexers that some checkpoints keep for layers that share a top-k."""
        if not (match := _LAYER.match(name)):
            return False
        layer = int(match[1])
        is_shared = ".indexer." in name and shares_topk(self._config, layer)
        return is_shared or layer >= self._config.num_hidden_layers

    def _is_needed(self, name: str) -> bool:
        if name == EMBEDDING:
            return self._layers.start == 0
        if name in (FINAL_NORM, HEAD):
            return self._layers.stop == self._config.num_hidden_layers
        expert = _EXPERT.match(name)
        if expert and expert[2] and self._experts is not None:
            return int(expert[2]) in self._experts and int(name.split(".")[2]) in self._layers
        return int(name.split(".")[2]) in self._layers

    def _parameters_of(self, matrix: str) -> set[str] | None:
        parent, _, module = matrix.rpartition(".")
        homes = [matrix, *(f"{parent}.{fused}" for fused in _FUSED.get(module, ()))]
        if expert := _EXPERT.fullmatch(matrix):  # an engine may stack the shared one with the rest
            homes.append(f"{expert[1]}.{'w2' if expert[3] == 'down' else 'w13'}")
        return next((self._parameters[home] for home in homes if home in self._parameters), None)


class CheckedDraftLoad(CheckedLoad):
    """For the MTP layer. `block` is the path of its decoder layer in `model`."""

    def __init__(self, model: nn.Module, config: Any, block: str, **options: Any) -> None:
        layer = config.num_hidden_layers
        super().__init__(model, config, range(layer, layer + 1), **options)
        self._prefix = f"model.layers.{layer}."
        self._parameters = {
            path.replace(f"{block}.", self._prefix): suffixes
            for path, suffixes in self._parameters.items()
        }

    def _shapes_of(self, config: Any) -> Shapes:
        return draft_shapes(config)

    def _is_unused(self, name: str) -> bool:
        """Both engines give the layer the model's own embedding and head."""
        is_copy = ".embed_tokens." in name or ".shared_head.head." in name
        return is_copy or not name.startswith(self._prefix)


def _parameter_suffixes(
    model: nn.Module, converts: Callable[[str, nn.Module], bool]
) -> dict[str, Any]:
    """By module. A layer's experts count as the two modules `mlp.w13` and `mlp.w2`."""
    suffixes, converting = defaultdict(set), []
    for path, module in model.named_modules(remove_duplicate=False):
        for suffix, parameter in module.named_parameters(recurse=False):
            home = path
            if stacked := _EXPERT_PARAMETER.fullmatch(f"{path}.{suffix}"):
                home, suffix = f"{stacked[1]}.{stacked[2]}", stacked[3]
            if converts(path, module):
                converting.append(home)
            elif parameter.numel() and not suffix.endswith("bias"):
                suffixes[home].add(suffix)
    return suffixes | dict.fromkeys(converting)


def _one_expert_each(tensors: Tensors) -> Tensors:
    """transformers keeps a layer's experts in two tensors, and trainers send them so."""
    for name, tensor in tensors:
        if not (stacked := _STACKED_EXPERTS.fullmatch(name)):
            yield name, tensor
            continue
        parts = stacked[2].split("_")
        for expert, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                yield f"{stacked[1]}.{expert}.{part}_proj.weight", matrix
