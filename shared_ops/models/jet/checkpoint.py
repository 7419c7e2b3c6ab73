"""Loading a Jet-Nemotron checkpoint into either engine's model, with every tensor checked."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from shared_ops.models.checkpoint import EMBEDDING, HEAD, TensorCheck, Tensors
from shared_ops.models.jet.mixer import JetMixer, Route
from shared_ops.models.jet.shapes import checkpoint_shapes
from shared_ops.runtime.log import warn_once

if TYPE_CHECKING:
    from shared_ops.hybrid import JetNemotronConfig

# The modules that both engines stack outside the Jet layers, and their names for the parts.
STACKED: dict[str, dict[str, str | int]] = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
}
_STACK_OF = {part: stack for stack, parts in STACKED.items() for part in parts}
_LAYER_TENSOR = re.compile(r"(model\.layers\.\d+\.\w+)\.(.+)")


class CheckpointLoader:
    """Fills one rank's model: whole the first time, and then in updates of any size.

    The model's modules are named as in the checkpoint, except for those in `STACKED` and inside a
    `JetMixer`. A parameter's `weight_loader` shards it. A tied model's `lm_head` is a module of
    its own that shares the embedding's parameter.
    """

    def __init__(self, config: "JetNemotronConfig", *, quantized: bool = False) -> None:
        self.shapes = checkpoint_shapes(config)
        self.is_tied = config.tie_word_embeddings
        self.is_quantized = quantized
        self.is_loaded = False  # also set by a model that the engine filled in another way

    def check_update(self) -> None:
        if self.is_loaded and self.is_quantized:
            raise ValueError("twinhull: Jet-Nemotron's weights cannot be updated once quantized")

    def load(self, model: nn.Module, tensors: Tensors) -> set[str]:
        """Returns the names of the parameters that were written."""
        self.check_update()
        parameters = _parameters(model)
        if HEAD in parameters and parameters[HEAD] is parameters.get(EMBEDDING):
            self.is_tied = True  # vLLM ties a head that it finds equal to the embedding
        check, filled = TensorCheck(self.shapes | {HEAD: self.shapes[EMBEDDING]}), set()
        for name, tensor in check.each(tensors):
            if self.is_tied and name in (EMBEDDING, HEAD):
                self._load_tied(model, name, tensor, is_second=check.seen >= {EMBEDDING, HEAD})
                filled |= {EMBEDDING, HEAD}
                continue
            for route in _routes(model, name, tensor):
                if route.parameter in parameters:
                    _write(parameters[route.parameter], route.tensor, *route.shard)
                    filled.add(route.parameter)
        if not self.is_loaded:
            held = (name for name in self.shapes if _holds(parameters, name))
            check.require(name for name in held if not (name == EMBEDDING and name in filled))
        self.is_loaded = True
        return filled & parameters.keys()

    def _load_tied(
        self, model: nn.Module, name: str, tensor: torch.Tensor, is_second: bool
    ) -> None:
        """As in transformers, either name fills both, and two tensors that differ untie them."""
        parameters = _parameters(model)
        if (shared := parameters.get(EMBEDDING)) is None:
            return
        first = shared.data.clone() if is_second else None
        _write(shared, tensor)
        if first is None or torch.equal(first, shared):
            return
        if self.is_loaded:  # CUDA graphs hold the one tensor's address
            shared.data.copy_(first)
            raise ValueError(f"the update's {HEAD} differs from the {EMBEDDING} it is tied to")
        warn_once(f"tie_word_embeddings is set, but the checkpoint has its own {HEAD}: using it")
        self.is_tied = False
        head = first
        if name == HEAD:
            head = shared.data.clone()
            shared.data.copy_(first)
        if HEAD in parameters:
            own = model.get_submodule("lm_head").weight = nn.Parameter(head, requires_grad=False)
            vars(own).update(vars(shared))  # how the engine shards it


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their names without LoRA, for which both engines move a layer to `base_layer`."""
    named = model.named_parameters(remove_duplicate=False)
    return {name.replace(".base_layer.", "."): parameter for name, parameter in named}


def _holds(parameters: dict[str, nn.Parameter], name: str) -> bool:
    """False for the tensors of another pipeline stage."""
    if match := _LAYER_TENSOR.fullmatch(name):
        return any(held.startswith(f"{match[1]}.") for held in parameters)
    return name in parameters


def _routes(model: nn.Module, name: str, tensor: torch.Tensor) -> Iterator[Route]:
    if not (match := _LAYER_TENSOR.fullmatch(name)):
        yield Route(name, tensor)
        return
    path, rest = match.groups()
    try:
        module = model.get_submodule(path)
    except AttributeError:  # it is on another pipeline stage
        return
    part, _, kind = rest.partition(".")
    if isinstance(module, JetMixer):
        for route in module.routes(rest, tensor):
            yield route._replace(parameter=f"{path}.{route.parameter}")
    elif stack := _STACK_OF.get(part):
        yield Route(f"{path}.{stack}.{kind}", tensor, (STACKED[stack][part],))
    else:
        yield Route(name, tensor)


def _write(parameter: nn.Parameter, tensor: torch.Tensor, *shard: str | int) -> None:
    if loader := getattr(parameter, "weight_loader", None):
        loader(parameter, tensor, *shard)
    else:
        parameter.data.copy_(tensor)
