"""One request's caches on one GPU of each pipeline stage, for a model of any known family."""

from typing import Any

import torch

from shared_ops.formats import FP8_DS_MLA, PLAIN, PageFormat
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.hybrid import RequestMemory, pipeline_stages, request_memory
from shared_ops.hybrid.engine_dtypes import kv_dtype
from shared_ops.hybrid.sharding import shard
from shared_ops.models.sparse.config import shares_topk
from shared_ops.runtime.checks import check_choice

# Each engine's names for a latent cache of fp8 rows, its own first.
FP8_FLAGS = {"vllm": ("fp8_ds_mla", "fp8", "fp8_e4m3"), "sglang": ("fp8_e4m3",)}


def is_sparse(model: Any) -> bool:
    return model.family is not None and model.family.feature == "sparse_mla"


def latent_format(model: Any, engine: str, flag: str, dtype: torch.dtype) -> PageFormat:
    """The format that twinhull's sparse backend takes `--kv-cache-dtype FLAG` for."""
    if flag == "auto":
        return PLAIN if kv_dtype(model, engine, flag, dtype) == dtype else FP8_DS_MLA
    check_choice(
        f"{engine}'s kv_cache_dtype",
        flag,
        ("auto", *plain_flags(engine, dtype), *FP8_FLAGS[engine]),
    )
    return FP8_DS_MLA if flag in FP8_FLAGS[engine] else PLAIN


def plain_flags(engine: str, dtype: torch.dtype) -> tuple[str, ...]:
    """The engine's names for a cache in the model's own dtype."""
    if dtype == torch.bfloat16:
        return ("bfloat16",) if engine == "vllm" else ("bfloat16", "bf16")
    return ("float16",) if (engine, dtype) == ("vllm", torch.float16) else ()


def stage_caches(
    model: Any, context: int, engine: str, tp: int, pp: int, dtype: torch.dtype, flag: str
) -> list[RequestMemory]:
    """`model` is what `build_config` returns, and `flag` the value of `--kv-cache-dtype`."""
    config = model.text_config
    stages = pipeline_stages(config.num_hidden_layers, pp, engine)
    if not is_sparse(model):
        options: dict[str, Any] = {"dtype": dtype, "kv_cache_dtype": flag, "engine": engine}
        return [
            request_memory(model, context, tp_size=tp, pp_size=pp, pp_rank=rank, **options)
            for rank in range(pp)
        ]
    # The heads are divided, but every rank keeps whole latent rows and index keys.
    shard("num_attention_heads", config.num_attention_heads, tp)
    kv_format = latent_format(model, engine, flag, dtype)
    row = kv_format.row_bytes(config.kv_lora_rank + config.qk_rope_head_dim, dtype)
    key = config.index_head_dim + SCALE_BYTES
    return [
        RequestMemory(
            layers=layers,
            state_layers=0,
            kv_layers=len(layers),
            state_bytes=0,
            kv_bytes=context * sum(row + key * (not shares_topk(config, i)) for i in layers),
            state_dtype=None,
            kv_dtype=dtype if kv_format is PLAIN else torch.float8_e4m3fn,
        )
        for layers in stages
    ]
