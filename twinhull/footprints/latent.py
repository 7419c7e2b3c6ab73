"""DeepSeek V3.2 and GLM-5: a latent row a layer, and an index key in layers that select."""

import torch

from shared_ops.formats import FP8_DS_MLA, PLAIN
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.hybrid import RequestMemory
from shared_ops.models.checkpoint import Shapes
from shared_ops.models.sparse.config import shares_topk
from shared_ops.models.sparse.tensors import checkpoint_shapes
from shared_ops.runtime.arithmetic import cdiv
from twinhull.footprints.base import Cache, Footprint, Held, Split
from twinhull.footprints.weight_formats import UNQUANTIZED, WeightFormat

AXES = {
    **dict.fromkeys(("q_b_proj", "kv_b_proj", "gate_proj", "up_proj"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}
_NEVER_QUANTIZED = ("gate", "weights_proj", "wk")  # the engines widen `wk` as they load it


def row_dtype(cache: Cache) -> torch.dtype:
    return cache.dtype if cache.format is PLAIN else torch.float8_e4m3fn


class LatentFootprint(Footprint):
    fp8_format = FP8_DS_MLA
    shares_context = True

    def shapes(self) -> Shapes:
        return checkpoint_shapes(self.config)

    def held(self, name: str, shape: tuple[int, ...], stored: WeightFormat) -> Held:
        path = name.rpartition(".")[0]
        module = path.rpartition(".")[2]
        is_matrix = len(shape) == 2 and module not in _NEVER_QUANTIZED
        storage = stored.storage_of(path) if is_matrix else UNQUANTIZED
        # MLA multiplies by this matrix's two halves in 16 bits. vLLM can use views of a plain one.
        is_copied = module == "kv_b_proj" and (storage != UNQUANTIZED or self.engine == "sglang")
        return Held(module, shape, storage, AXES.get(module), is_copied=is_copied)

    def request(self, layers: range, context: int, split: Split, cache: Cache) -> RequestMemory:
        """The heads are divided, but every rank keeps whole latent rows and index keys."""
        config = self.config
        row = cache.format.row_bytes(config.kv_lora_rank + config.qk_rope_head_dim, cache.dtype)
        key = config.index_head_dim + SCALE_BYTES
        rows = cdiv(context, split.cp)
        keys = rows if self.engine == "vllm" else context  # SGLang shares out only the rows
        return RequestMemory(
            layers=layers,
            state_layers=0,
            kv_layers=len(layers),
            state_bytes=0,
            kv_bytes=sum(rows * row + keys * key * (not shares_topk(config, i)) for i in layers),
            state_dtype=None,
            kv_dtype=row_dtype(cache),
        )

    def check(self, split: Split, stages: list[range]) -> None:
        inherits_topk = any(shares_topk(self.config, stage.start) for stage in stages)
        if self.engine == "vllm" and split.cp > 1 and inherits_topk:
            raise ValueError("with context parallelism, each stage must begin with an indexer")

    def flags(self, split: Split) -> tuple[str, ...]:
        """An engine may otherwise give each rank the whole group's query projections."""
        flag = "--no-dcp-q-replicate" if self.engine == "vllm" else "--no-dcp-replicate-q-proj"
        return (flag,) if split.cp > 1 else ()
