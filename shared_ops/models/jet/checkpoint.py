"""Loading a Jet-Nemotron checkpoint into either engine's model, with every tensor checked."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn

from shared_ops.models.jet.mixer import GENERATOR, JetMixer

if TYPE_CHECKING:
    from shared_ops.hybrid import JetNemotronConfig

Shapes = dict[str, tuple[int, ...]]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MIXER_TENSOR = re.compile(r"(model\.layers\.\d+\.self_attn)\.(.+)")
# Both engines fuse these projections, and give their parts the same names.
_FUSED: dict[str, tuple[str, str | int]] = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
_NAMES_SHOWN = 8


def _jet_shapes(config: "JetNemotronConfig") -> Shapes:
    block, hidden = config.jet_block, config.hidden_size
    heads = block.num_heads
    keys, values = heads * block.head_dim, heads * block.head_v_dim
    rows = {"q": keys, "k": keys, "v": values, "g": values, "a": heads, "b": heads}
    return {
        **{f"{part}_proj.weight": (size, hidden) for part, size in rows.items()},
        f"{GENERATOR}.w1.weight": (block.generator_size, hidden),
        f"{GENERATOR}.w2.weight": (values * block.conv_size, block.generator_size),
        f"{GENERATOR}.w2.bias": (values * block.conv_size,),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "o_norm.weight": (block.head_v_dim,),
        "o_proj.weight": (hidden, values),
    }


def _attention_shapes(config: "JetNemotronConfig") -> Shapes:
    queries = config.num_attention_heads * config.attention_head_dim
    keys = config.num_key_value_heads * config.attention_head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    return {
        **{f"{part}_proj.weight": (size, config.hidden_size) for part, size in rows.items()},
        **{f"{part}_proj.bias": (size,) for part, size in rows.items()},
        "o_proj.weight": (config.hidden_size, queries),
    }


def checkpoint_shapes(config: "JetNemotronConfig") -> Shapes:
    """The name and shape of every tensor that a checkpoint of this config must hold."""
    hidden, inner = config.hidden_size, config.intermediate_size
    shapes: Shapes = {_EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes[_HEAD] = shapes[_EMBEDDING]
    for layer in range(config.num_hidden_layers):
        is_jet = layer in config.linear_layer_ids
        mixer = _jet_shapes(config) if is_jet else _attention_shapes(config)
        tensors = {
            "input_layernorm.weight": (hidden,),
            **{f"self_attn.{name}": shape for name, shape in mixer.items()},
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in tensors.items()}
    return shapes


class _Destinations:
    """Where the checkpoint's tensors go in one rank's model."""

    def __init__(self, model: nn.Module, tied: bool) -> None:
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self.mixers = {
            path[: path.index("self_attn")] + "self_attn": module
            for path, module in model.named_modules()
            if isinstance(module, JetMixer)
        }
        self.tied = tied
        self.filled: set[int] = set()

    def holds(self, name: str) -> bool:
        """False for the tensors of another pipeline stage."""
        return bool(self._mixer(name) or self._targets(name))

    def load(self, name: str, tensor: torch.Tensor) -> None:
        if found := self._mixer(name):
            self.filled.add(id(found[0].load_tensor(found[1], tensor)))
            return
        for parameter, part in self._targets(name):
            if loader := getattr(parameter, "weight_loader", None):
                loader(parameter, tensor, *part)
            else:
                parameter.data.copy_(tensor)
            self.filled.add(id(parameter))

    def _mixer(self, name: str) -> tuple[JetMixer, str] | None:
        match = _MIXER_TENSOR.fullmatch(name)
        return (self.mixers[match[1]], match[2]) if match and match[1] in self.mixers else None

    def _targets(self, name: str) -> list[tuple[nn.Parameter, tuple[str | int, ...]]]:
        *path, module, kind = name.split(".")
        names: list[str] = [name, _HEAD] if self.tied and name == _EMBEDDING else [name]
        part: tuple[str | int, ...] = ()
        if module in _FUSED:
            names, part = [".".join([*path, _FUSED[module][0], kind])], (_FUSED[module][1],)
        return [(self.parameters[name], part) for name in names if name in self.parameters]


def load_checkpoint(
    model: nn.Module,
    config: "JetNemotronConfig",
    tensors: Iterable[tuple[str, torch.Tensor]],
    *,
    partial: bool = False,
) -> set[str]:
    """Load `tensors`, and return the names of the model's parameters that they went into.

    The model's modules are named as in the checkpoint, except for the engines' `qkv_proj` and
    `gate_up_proj`, and for a `JetMixer` at or below each Jet layer's `self_attn`. A parameter's
    `weight_loader` shards it. A tensor that is unknown or misshapen is an error; so is a missing
    one, unless this is a `partial` update of a loaded model.
    """
    shapes = checkpoint_shapes(config)
    destinations = _Destinations(model, config.tie_word_embeddings)
    missing = dict.fromkeys(filter(destinations.holds, shapes))
    for name, tensor in tensors:
        if name.endswith("rotary_emb.inv_freq") or (name == _HEAD and config.tie_word_embeddings):
            continue
        if name not in shapes:
            raise ValueError(f"the checkpoint has a tensor that its config has no use for: {name}")
        if tensor.shape != shapes[name]:
            raise ValueError(
                f"checkpoint tensor {name} has shape {list(tensor.shape)}, "
                f"but the config needs {list(shapes[name])}"
            )
        destinations.load(name, tensor)
        missing.pop(name, None)
    if missing and not partial:
        more = len(missing) - _NAMES_SHOWN
        shown = ", ".join(list(missing)[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        raise ValueError(f"the checkpoint lacks {shown}")
    return {name for name, p in destinations.parameters.items() if id(p) in destinations.filled}
