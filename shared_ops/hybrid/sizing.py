"""How much cache memory one request needs on one rank."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from shared_ops.hybrid.dtypes import Mamba2StateDType
from shared_ops.hybrid.engine_dtypes import ENGINES, kv_dtype, served_dtype, state_dtypes
from shared_ops.hybrid.families import cache_layout, text_config_of
from shared_ops.hybrid.shapes import (
    KimiLinearCacheParams,
    KimiLinearStateShape,
    Mamba2CacheParams,
)
from shared_ops.runtime.checks import check_choice, check_int


@dataclass(frozen=True, kw_only=True)
class RequestMemory:
    """One request on one tensor-parallel rank of one pipeline stage, before any page rounding."""

    layers: range
    state_layers: int
    kv_layers: int
    state_bytes: int
    kv_bytes: int
    state_dtype: Mamba2StateDType | None  # None for a model with no recurrent layer
    kv_dtype: torch.dtype

    @property
    def total_bytes(self) -> int:
        return self.state_bytes + self.kv_bytes


def pipeline_stages(num_layers: int, pp_size: int, engine: str = "vllm") -> list[range]:
    """Each pipeline stage's layers.

    Args:
        num_layers: the model's depth.
        pp_size: the number of stages.
        engine: "vllm" or "sglang", which differ only in the stages that take the remainder.
    """
    check_int("pp_size", pp_size, 1)
    check_choice("engine", engine, ENGINES)
    if pp_size > num_layers:
        raise ValueError(f"pp_size ({pp_size}) exceeds num_hidden_layers ({num_layers})")
    size, remainder = divmod(num_layers, pp_size)
    end = pp_size - 1 if engine == "vllm" else pp_size  # vLLM spares the stage with the LM head
    sizes = (size + (end - remainder <= stage < end) for stage in range(pp_size))
    return [range(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def hybrid_cache_params(
    config: Any,
    tp_size: int = 1,
    *,
    layers: Collection[int] | None = None,
    dtype: Mamba2StateDType | None = None,
    engine: str = "vllm",
) -> Mamba2CacheParams | KimiLinearCacheParams:
    """The recurrent state of one request on one rank.

    Args:
        config: a transformers config of a hybrid family, or one that wraps it as `text_config`.
        tp_size: the number of tensor-parallel ranks.
        layers: the layers to count, such as one pipeline stage's. By default, all.
        dtype: the state's dtypes. By default, those that `engine` would allocate.
        engine: "vllm" or "sglang".
    """
    layout = cache_layout(config, tp_size)
    held = [layer for layer in layout.state_layers if layers is None or layer in layers]
    dtype = dtype or state_dtypes(config, engine, served_dtype(config, engine))
    if isinstance(layout.state_shape, KimiLinearStateShape):
        return KimiLinearCacheParams(shape=layout.state_shape, layers=held, dtype=dtype)
    return Mamba2CacheParams(shape=layout.state_shape, layers=held, dtype=dtype)


def request_memory(
    config: Any,
    context: int,
    *,
    tp_size: int = 1,
    pp_size: int = 1,
    pp_rank: int = 0,
    dtype: torch.dtype | None = None,
    state_dtype: Mamba2StateDType | None = None,
    kv_cache_dtype: str = "auto",
    engine: str = "vllm",
) -> RequestMemory:
    """The state and KV bytes of one request on one rank.

    Args:
        config: a transformers config, or one that wraps it as `text_config`.
        context: the request's tokens, prompt and answer together.
        tp_size: the number of tensor-parallel ranks.
        pp_size: the number of pipeline stages.
        pp_rank: the stage to size, from 0.
        dtype: the one that the model is served in. By default, the one that `engine` would pick.
        state_dtype: the recurrent state's. By default, those that `engine` would allocate.
        kv_cache_dtype: the value of the engine's `--kv-cache-dtype`.
        engine: "vllm" or "sglang". It also decides which stages take an uneven split's remainder.
    """
    check_int("context", context, 0)
    check_int("pp_rank", pp_rank, 0)
    layout = cache_layout(config, tp_size)
    text_config = text_config_of(config)
    stages = pipeline_stages(text_config.num_hidden_layers, pp_size, engine)
    if pp_rank >= pp_size:
        raise ValueError(f"pp_rank ({pp_rank}) must be below pp_size ({pp_size})")
    layers = stages[pp_rank]
    dtype = dtype or served_dtype(config, engine)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype; got {dtype!r}")
    state_dtype = state_dtype or state_dtypes(config, engine, dtype)
    cache_dtype = kv_dtype(config, engine, kv_cache_dtype, dtype)
    state = hybrid_cache_params(config, tp_size, layers=layers, dtype=state_dtype)
    # SGLang frees the keys behind a window only in models that ask for a second pool, as ours does.
    frees_keys = engine == "vllm" or text_config.model_type == "jet_nemotron"
    kept_tokens = [
        min(context, window) if window and frees_keys else context
        for layer, window in layout.kv_windows.items()
        if layer in layers
    ]
    return RequestMemory(
        layers=layers,
        state_layers=len(state.layers),
        kv_layers=len(kept_tokens),
        state_bytes=state.mamba_cache_per_req,
        kv_bytes=sum(kept_tokens) * layout.kv_width * cache_dtype.itemsize,
        state_dtype=state_dtype,
        kv_dtype=cache_dtype,
    )
