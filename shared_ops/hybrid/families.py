"""What each hybrid family's transformers config says about its caches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shared_ops.hybrid.jet_config import JetNemotronConfig
from shared_ops.hybrid.shapes import KimiLinearStateShape, Mamba2StateShape
from shared_ops.hybrid.sharding import shard, shard_or_replicate
from shared_ops.runtime.checks import check_choice, check_int

_LARGEST_SIZE = 2**20  # of a width or a head count; released models stay below 2**15


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """A model's caches on one tensor-parallel rank."""

    state_shape: Mamba2StateShape | KimiLinearStateShape
    state_layers: list[int]
    kv_windows: dict[int, int | None]  # each attention layer's window; None keeps every token
    kv_width: int  # values cached for one token in one layer


def _size(config: Any, field: str) -> int:
    value = getattr(config, field, None)
    if value is None:
        raise ValueError(f"the config has no {field}")
    check_int(field, value, 1)
    if value > _LARGEST_SIZE:
        raise ValueError(f"{field} must be at most {_LARGEST_SIZE:,}; got {value:,}")
    return value


def _heads(config: Any, field: str, tp_size: int, divide: Callable[..., int] = shard) -> int:
    """All ranks' heads, checked here so that an error names the config's own field."""
    divide(field, _size(config, field), tp_size)
    return getattr(config, field)


def _kv_width(config: Any, tp_size: int) -> int:
    heads = _heads(config, "num_attention_heads", tp_size)
    field = "num_key_value_heads"
    kv_heads = shard_or_replicate(field, _size(config, field), tp_size)
    if getattr(config, "head_dim", None) is None:
        check_int("hidden_size", _size(config, "hidden_size"), heads)
        return 2 * kv_heads * (config.hidden_size // heads)
    return 2 * kv_heads * _size(config, "head_dim")


def _by_layer_type(
    config: Any,
    shape: Mamba2StateShape | KimiLinearStateShape,
    kv_width: int,
    recurrent: str = "linear_attention",
    stateless: tuple[str, ...] = (),
) -> CacheLayout:
    kinds = config.layer_types
    if len(kinds) != _size(config, "num_hidden_layers"):
        raise ValueError(
            f"layer_types has {len(kinds)} entries, "
            f"but num_hidden_layers is {config.num_hidden_layers}"
        )
    for layer, kind in enumerate(kinds):
        check_choice(f"layer_types[{layer}]", kind, (recurrent, "full_attention", *stateless))
    return CacheLayout(
        state_shape=shape,
        state_layers=[layer for layer, kind in enumerate(kinds) if kind == recurrent],
        kv_windows={layer: None for layer, kind in enumerate(kinds) if kind == "full_attention"},
        kv_width=kv_width,
    )


def _jet_nemotron(config: Any, tp_size: int) -> CacheLayout:
    if not isinstance(config, JetNemotronConfig):  # the authors' class, or SGLang's
        config = JetNemotronConfig.from_dict(config.to_dict())
    config.check_tensor_parallel(tp_size)
    return CacheLayout(
        state_shape=config.cache_params(tp_size).shape,
        state_layers=config.linear_layer_ids,
        kv_windows={i: config.attention_window(i) for i in config.full_attention_layer_ids},
        kv_width=_kv_width(config, tp_size),
    )


def _nemotron_h(config: Any, tp_size: int) -> CacheLayout:
    heads, head_dim = _heads(config, "mamba_num_heads", tp_size), _size(config, "mamba_head_dim")
    shape = Mamba2StateShape.create(
        tp_world_size=tp_size,
        intermediate_size=heads * head_dim,
        n_groups=_size(config, "n_groups"),
        num_heads=heads,
        head_dim=head_dim,
        state_size=_size(config, "ssm_state_size"),
        conv_kernel=_size(config, "conv_kernel"),
    )
    layout = _by_layer_type(config, shape, _kv_width(config, tp_size), stateless=("mlp", "moe"))
    window = _size(config, "sliding_window") if config.sliding_window else None
    return replace(layout, kv_windows=dict.fromkeys(layout.kv_windows, window))


def _falcon_h1(config: Any, tp_size: int) -> CacheLayout:
    heads, head_dim = _heads(config, "mamba_n_heads", tp_size), _size(config, "mamba_d_head")
    shape = Mamba2StateShape.create(
        tp_world_size=tp_size,
        intermediate_size=heads * head_dim,
        n_groups=_heads(config, "mamba_n_groups", tp_size, shard_or_replicate),
        num_heads=heads,
        head_dim=head_dim,
        state_size=_size(config, "mamba_d_state"),
        conv_kernel=_size(config, "mamba_d_conv"),
    )
    layers = range(_size(config, "num_hidden_layers"))  # each has both mixers, side by side
    return CacheLayout(
        state_shape=shape,
        state_layers=list(layers),
        kv_windows=dict.fromkeys(layers),
        kv_width=_kv_width(config, tp_size),
    )


def _qwen3_next(config: Any, tp_size: int) -> CacheLayout:
    heads = _heads(config, "linear_num_value_heads", tp_size)
    head_dim = _size(config, "linear_value_head_dim")
    shape = Mamba2StateShape.create(
        tp_world_size=tp_size,
        intermediate_size=heads * head_dim,
        n_groups=_heads(config, "linear_num_key_heads", tp_size),
        num_heads=heads,
        head_dim=head_dim,
        state_size=_size(config, "linear_key_head_dim"),
        conv_kernel=_size(config, "linear_conv_kernel_dim"),
    )
    return _by_layer_type(config, shape, _kv_width(config, tp_size))


def _lfm2(config: Any, tp_size: int) -> CacheLayout:
    channels = _heads(config, "hidden_size", tp_size)
    # A convolution alone: one head on each rank, with an empty temporal state.
    shape = Mamba2StateShape.create(
        tp_world_size=tp_size,
        intermediate_size=channels,
        n_groups=1,
        num_heads=tp_size,
        head_dim=channels,
        state_size=0,
        conv_kernel=_size(config, "conv_L_cache"),
    )
    return _by_layer_type(config, shape, _kv_width(config, tp_size), recurrent="conv")


def _kimi_linear(config: Any, tp_size: int) -> CacheLayout:
    _heads(config, "num_attention_heads", tp_size)
    shape = KimiLinearStateShape.create(
        tp_world_size=tp_size,
        num_heads=_heads(config, "linear_num_heads", tp_size),
        head_dim=_size(config, "linear_head_dim"),
        conv_kernel_size=_size(config, "linear_conv_kernel_dim"),
    )
    # MLA: every rank keeps the whole latent row.
    latent_width = _size(config, "kv_lora_rank") + _size(config, "qk_rope_head_dim")
    return _by_layer_type(config, shape, latent_width)


_LAYOUTS = {
    "jet_nemotron": _jet_nemotron,
    "nemotron_h": _nemotron_h,
    "falcon_h1": _falcon_h1,
    "qwen3_next": _qwen3_next,
    "qwen3_5_text": _qwen3_next,
    "qwen3_5_moe_text": _qwen3_next,
    "lfm2": _lfm2,
    "kimi_linear": _kimi_linear,
}
HYBRID_FAMILIES = tuple(_LAYOUTS)  # by model_type


def text_config_of(config: Any) -> Any:
    """The hybrid language model's config: this one, or the one that it wraps."""
    inner = getattr(config, "text_config", None)
    return inner if hasattr(inner, "model_type") else config


def cache_layout(config: Any, tp_size: int) -> CacheLayout:
    check_int("tp_size", tp_size, 1)
    config = text_config_of(config)
    check_choice("model_type", getattr(config, "model_type", None), HYBRID_FAMILIES)
    return _LAYOUTS[config.model_type](config, tp_size)
