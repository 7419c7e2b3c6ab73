"""One request's caches on one GPU of each pipeline stage, for a model of any known family."""

from typing import Any

import torch

from shared_ops.formats import PLAIN
from shared_ops.hybrid import RequestMemory, pipeline_stages, request_memory
from shared_ops.hybrid.engine_dtypes import kv_dtype
from shared_ops.hybrid.sharding import shard
from shared_ops.models import families
from shared_ops.runtime.checks import check_choice
from twinhull.footprints.base import Cache, Footprint, Split
from twinhull.footprints.glm53 import Glm53Footprint
from twinhull.footprints.jet import JetFootprint
from twinhull.footprints.latent import LatentFootprint
from twinhull.footprints.v4 import V4Footprint

# Each engine's names for a latent cache of fp8 rows, its own first.
FP8_FLAGS = {"vllm": ("fp8_ds_mla", "fp8", "fp8_e4m3"), "sglang": ("fp8_e4m3",)}
_FOOTPRINTS: dict[str, type[Footprint]] = {
    families.DEEPSEEK_V32.name: LatentFootprint,
    families.DEEPSEEK_V4.name: V4Footprint,
    families.GLM_5.name: LatentFootprint,
    families.GLM_53_FLASH.name: Glm53Footprint,
    families.JET_NEMOTRON.name: JetFootprint,
}


def footprint_of(model: Any, engine: str) -> Footprint:
    return _FOOTPRINTS[model.family.name](model, engine)


def is_sparse(model: Any) -> bool:
    return model.family is not None and model.family.feature == "sparse_mla"


def cache_under(flag: str, footprint: Footprint, dtype: torch.dtype) -> Cache:
    """What twinhull makes of `--kv-cache-dtype FLAG`."""
    engine = footprint.engine
    if flag == "auto":
        is_fp8 = kv_dtype(footprint.model, engine, flag, dtype) != dtype
    else:
        flags = ("auto", *plain_flags(engine, dtype), *FP8_FLAGS[engine])
        check_choice(f"{engine}'s kv_cache_dtype", flag, flags)
        is_fp8 = flag in FP8_FLAGS[engine]
    return Cache((is_fp8 and footprint.fp8_format) or PLAIN, dtype, flag)


def plain_flags(engine: str, dtype: torch.dtype) -> tuple[str, ...]:
    """The engine's names for a cache in the model's own dtype."""
    if dtype == torch.bfloat16:
        return ("bfloat16",) if engine == "vllm" else ("bfloat16", "bf16")
    return ("float16",) if (engine, dtype) == ("vllm", torch.float16) else ()


def checked_stages(footprint: Footprint, split: Split) -> list[range]:
    """Each stage's layers. Raises ValueError for a split that would be refused."""
    config = footprint.config
    stages = pipeline_stages(config.num_hidden_layers, split.pp, footprint.engine)
    shard("num_attention_heads", config.num_attention_heads, split.tp)
    footprint.check(split, stages)
    return stages


def stage_caches(
    model: Any, context: int, engine: str, tp: int, pp: int, dtype: torch.dtype, flag: str
) -> list[RequestMemory]:
    """`model` is what `build_config` returns, and `flag` the value of `--kv-cache-dtype`."""
    if not is_sparse(model):
        options: dict[str, Any] = {"dtype": dtype, "kv_cache_dtype": flag, "engine": engine}
        return [
            request_memory(model, context, tp_size=tp, pp_size=pp, pp_rank=rank, **options)
            for rank in range(pp)
        ]
    footprint, split = footprint_of(model, engine), Split(tp, pp)
    cache = cache_under(flag, footprint, dtype)
    stages = checked_stages(footprint, split)
    return [footprint.request(layers, context, split, cache) for layers in stages]
