"""Jet-Nemotron: a state in most layers, and keys and values in the few others."""

from shared_ops.hybrid import RequestMemory, pipeline_stages, request_memory
from shared_ops.jet.call import projection_layout
from shared_ops.models.checkpoint import Shapes
from shared_ops.models.jet.shapes import checkpoint_shapes
from twinhull.footprints.base import Cache, Footprint, Held, Split
from twinhull.footprints.weight_formats import HALF_BYTES, UNQUANTIZED, WeightFormat

_AXES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj"), 0),
    **dict.fromkeys(("gate_proj", "up_proj", "w2"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}


class JetFootprint(Footprint):
    def shapes(self) -> Shapes:
        return checkpoint_shapes(self.config)

    def held(self, name: str, shape: tuple[int, ...], stored: WeightFormat) -> Held:
        path, layer = name.rpartition(".")[0], int(name.split(".")[2])
        module = path.rpartition(".")[2]
        has_kv = module in ("k_proj", "v_proj") and layer not in self.config.linear_layer_ids
        storage = stored.storage_of(path) if len(shape) == 2 else UNQUANTIZED
        kv_heads = self.config.num_key_value_heads if has_kv else None
        return Held(module, shape, storage, _AXES.get(module), kv_heads)

    def request(self, layers: range, context: int, split: Split, cache: Cache) -> RequestMemory:
        stage = pipeline_stages(self.config.num_hidden_layers, split.pp, self.engine).index(layers)
        return request_memory(
            self.model, context, tp_size=split.tp, pp_size=split.pp, pp_rank=stage,
            dtype=cache.dtype, kv_cache_dtype=cache.flag, engine=self.engine,
        )  # fmt: skip

    def check(self, split: Split, stages: list[range]) -> None:
        if split.pp > 1 and self.engine == "sglang":
            raise ValueError("Jet-Nemotron has no pipeline stages in SGLang")

    def outside_layers(self, layers: range, split: Split, table_bytes: int) -> int:
        """One table if the head is tied, and the rows that align each fused input projection."""
        config, block = self.config, self.config.jet_block
        tables = super().outside_layers(layers, split, table_bytes)
        sizes = (block.head_dim, block.head_v_dim, block.generator_size)
        layout = projection_layout(block.heads_per_rank(split.tp), *sizes)
        padding = (layout.width - layout.beta.stop) * config.hidden_size * HALF_BYTES
        padded = sum(layer in layers for layer in config.linear_layer_ids)
        return (
            min(tables, table_bytes) if config.tie_word_embeddings else tables
        ) + padded * padding
