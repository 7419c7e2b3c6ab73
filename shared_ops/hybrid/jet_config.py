"""Jet-Nemotron's config, which loads without the authors' remote code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from transformers import PreTrainedConfig

from shared_ops.hybrid.dtypes import Mamba2StateDType, mamba2_state_dtype
from shared_ops.hybrid.jet_fields import drop_foreign_fields
from shared_ops.hybrid.shapes import Mamba2CacheParams, Mamba2StateShape
from shared_ops.hybrid.sharding import shard, shard_or_replicate
from shared_ops.runtime.checks import check_choice, check_int

_LAYER_TYPES = ("jet", "attn", "swa")
_SECTIONS = "efficient_attention_config"
_JET = f"{_SECTIONS}.jet"


@dataclass(frozen=True, kw_only=True)
class JetBlockConfig:
    """The `jet` section. `mode` and `dconv_implementation` name the authors' kernels: unused."""

    mode: str = "chunk"
    expand_v: float = 2.0
    num_heads: int = 6
    head_dim: int = 256
    norm_eps: float = 1e-5
    conv_size: int = 4
    dconv_generator_reduction: int = 8
    dconv_implementation: str = "triton"

    def __post_init__(self) -> None:
        for name in ("num_heads", "head_dim", "conv_size", "dconv_generator_reduction"):
            check_int(f"{_JET}.{name}", getattr(self, name), 1)
        for name in ("expand_v", "norm_eps"):  # the released configs quote norm_eps
            object.__setattr__(self, name, _positive_float(f"{_JET}.{name}", getattr(self, name)))
        if not math.isclose(self.head_dim * self.expand_v, self.head_v_dim, rel_tol=1e-5):
            raise ValueError(
                f"{_JET}.expand_v ({self.expand_v}) × head_dim ({self.head_dim}) "
                "must be a whole number"
            )
        if self.generator_size < 1:
            raise ValueError(
                f"{_JET}.dconv_generator_reduction ({self.dconv_generator_reduction}) "
                f"exceeds the {self.num_heads * self.head_v_dim} value channels"
            )

    @classmethod
    def from_dict(cls, section: Mapping[str, Any]) -> Self:
        if unknown := sorted(set(section) - {field.name for field in fields(cls)}):
            raise ValueError(f"{_JET} has unknown keys: {', '.join(unknown)}")
        return cls(**section)

    @property
    def head_v_dim(self) -> int:
        return int(self.head_dim * self.expand_v)

    @property
    def generator_size(self) -> int:
        """The width of the features from which a token's convolution taps are generated."""
        return self.num_heads * self.head_v_dim // self.dconv_generator_reduction

    def heads_per_rank(self, tp_size: int) -> int:
        check_int("tp_size", tp_size, 1)
        return shard(f"{_JET}.num_heads", self.num_heads, tp_size)


class JetNemotronConfig(PreTrainedConfig):
    """A Qwen2-style decoder in which `layer_types` picks each layer's mixer.

    The defaults are the authors'; `layer_types` and `efficient_attention_config` must be given.
    A field that the authors' code ignores is dropped, so that no engine can act on it.
    """

    model_type = "jet_nemotron"
    has_no_defaults_at_init = True
    default_theta = 1_000_000.0

    vocab_size: int = 151_936
    hidden_size: int = 1536
    intermediate_size: int = 8960
    num_hidden_layers: int = 28
    num_attention_heads: int = 12
    num_key_value_heads: int = 2
    hidden_act: str = "silu"
    max_position_embeddings: int = 32_768
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] | None = None
    tie_word_embeddings: bool = True
    layer_types: list[str] | None = None
    efficient_attention_config: dict[str, dict[str, Any]] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        self.rms_norm_eps = _positive_float("rms_norm_eps", self.rms_norm_eps)
        self.is_encoder_decoder = False
        self.validate()
        self.rope_parameters, kwargs = drop_foreign_fields(
            self.rope_parameters, self.max_position_embeddings, kwargs
        )
        super().__post_init__(**kwargs)

    def validate(self) -> None:
        """Replaces transformers' checks, which know none of these layer types."""
        for name in (
            "vocab_size",
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "num_attention_heads",
            "num_key_value_heads",
            "max_position_embeddings",
        ):
            check_int(name, getattr(self, name), 1)
        check_choice("hidden_act", self.hidden_act, ("silu",))
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if not isinstance(self.attention_head_dim, int) or self.attention_head_dim % 2:
            raise ValueError(f"head_dim must be even, for rope; got {self.attention_head_dim!r}")
        if not isinstance(self.layer_types, list | tuple):
            raise ValueError(f"layer_types must be a list; got {self.layer_types!r}")
        for layer, kind in enumerate(self.layer_types):
            check_choice(f"layer_types[{layer}]", kind, _LAYER_TYPES)
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, "
                f"but num_hidden_layers is {self.num_hidden_layers}"
            )
        JetBlockConfig.from_dict(self._section("jet"))
        if "swa" in self.layer_types:
            check_int(f"{_SECTIONS}.swa.window_size", self._section("swa").get("window_size", 0), 1)

    def check_tensor_parallel(self, tp_size: int) -> None:
        """Raise unless every kind of layer divides among `tp_size` ranks."""
        self.jet_block.heads_per_rank(tp_size)
        shard("num_attention_heads", self.num_attention_heads, tp_size)
        shard_or_replicate("num_key_value_heads", self.num_key_value_heads, tp_size)
        shard("intermediate_size", self.intermediate_size, tp_size)

    @property
    def jet_block(self) -> JetBlockConfig:
        return JetBlockConfig.from_dict(self._section("jet"))

    @property
    def attention_head_dim(self) -> int:
        return getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads

    @property
    def full_attention_layer_ids(self) -> list[int]:
        """The layers that keep keys and values, window layers included."""
        return self._layers_of("attn", "swa")

    @property
    def linear_layer_ids(self) -> list[int]:
        return self._layers_of("jet")

    def attention_window(self, layer: int) -> int | None:
        """How many keys a token sees in this layer, itself included. None is all of them."""
        return self._section("swa")["window_size"] if layer in self._layers_of("swa") else None

    def cache_params(
        self, tp_size: int = 1, *, dtype: Mamba2StateDType | None = None
    ) -> Mamba2CacheParams:
        block = self.jet_block
        heads = block.heads_per_rank(tp_size)
        channels = block.num_heads * block.head_v_dim
        # Not Mamba2StateShape.create, which would convolve the queries and keys too.
        shape = Mamba2StateShape(
            conv=[(heads * block.head_v_dim, block.conv_size - 1)],
            temporal=(heads, block.head_v_dim, block.head_dim),
            intermediate_size=channels,
            conv_dim=channels,
            num_heads=block.num_heads,
            head_dim=block.head_v_dim,
            state_size=block.head_dim,
            conv_kernel=block.conv_size,
            num_k_heads_per_tp=heads,
        )
        dtype = dtype or mamba2_state_dtype(self)
        return Mamba2CacheParams(shape=shape, layers=self.linear_layer_ids, dtype=dtype)

    def _layers_of(self, *kinds: str) -> list[int]:
        return [layer for layer, kind in enumerate(self.layer_types or ()) if kind in kinds]

    def _section(self, name: str) -> Mapping[str, Any]:
        sections = self.efficient_attention_config
        if not isinstance(sections, Mapping) or not isinstance(sections.get(name), Mapping):
            raise ValueError(f"{_SECTIONS} has no {name!r} section")
        return sections[name]


def _positive_float(field: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{field} must be a positive number; got {value!r}")
    return number
