"""The bytes of weights on one GPU, from the shapes of the checkpoint's tensors."""

from collections import Counter, defaultdict
from functools import cache
from math import prod
from typing import Any, NamedTuple

from shared_ops.hybrid.sharding import shard, shard_or_replicate
from shared_ops.jet import projection_layout
from shared_ops.models.checkpoint import Shapes
from shared_ops.models.families import Family
from shared_ops.models.jet.shapes import checkpoint_shapes as jet_shapes
from shared_ops.models.sparse.tensors import checkpoint_shapes as sparse_shapes
from shared_ops.runtime.arithmetic import round_up
from twinhull.planning.weight_formats import BLOCK, weight_format

_HALF = 2  # bytes of a value that is not quantised
_VOCABULARY_MULTIPLE = 64  # both engines pad to it, then divide among the ranks
_MOST_EXPERTS = 100_000  # in all layers together; released models have 20,000
_LARGEST_DIMENSION = 2**24
# The dimension that tensor parallelism divides, by module. Every rank holds the others whole.
_DIVIDED = {
    **dict.fromkeys(("q_b_proj", "kv_b_proj", "gate_proj", "up_proj", "w2"), 0),
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj"), 0),
    **dict.fromkeys(("o_proj", "down_proj"), 1),
}
_NEVER_QUANTIZED = ("gate", "weights_proj", "wk")  # the engines widen `wk` as they load it


class _Tensor(NamedTuple):
    module: str
    shape: tuple[int, ...]
    quantized: bool
    kv_heads: int | None  # where its rows are KV heads, which ranks share if there are too few


class Weights:
    """A settled config's weights. The MTP layers are left out, as they are without speculation."""

    def __init__(self, config: Any, family: Family, engine: str, arch: int) -> None:
        self._config, self._engine, self._arch = config, engine, arch
        self.format = weight_format(getattr(config, "quantization_config", None) or {})
        self._layers: dict[int, Counter[_Tensor]] = defaultdict(Counter)
        for name, shape in _checked_shapes(config, family).items():
            if name.startswith("model.layers."):
                layer = int(name.split(".")[2])
                self._layers[layer][self._describe(name, shape, layer)] += 1
        self._layer_bytes = cache(self._bytes_of_layers)

    def stage_bytes(self, layers: range, tp_size: int) -> int:
        """On each rank of the stage that holds `layers`. Raises if the ranks cannot divide them."""
        config = self._config
        vocabulary = round_up(config.vocab_size, _VOCABULARY_MULTIPLE)
        table = shard("the padded vocab_size", vocabulary, tp_size) * config.hidden_size * _HALF
        tables = (layers.start == 0) + (layers.stop == config.num_hidden_layers)
        if config.model_type == "jet_nemotron" and config.tie_word_embeddings:
            # The sparse models get a head of their own. Jet's is one table, on any stage.
            tables = min(tables, 1)
        return tables * table + sum(self._layer_bytes(tp_size)[layers.start : layers.stop])

    def _describe(self, name: str, shape: tuple[int, ...], layer: int) -> _Tensor:
        path = name.rpartition(".")[0]
        module = path.rpartition(".")[2]
        is_matrix = len(shape) == 2 and module not in _NEVER_QUANTIZED
        has_kv = module in ("k_proj", "v_proj") and layer not in self._config.linear_layer_ids
        kv_heads = self._config.num_key_value_heads if has_kv else None
        return _Tensor(module, shape, is_matrix and self.format.covers(path), kv_heads)

    def _bytes_of_layers(self, tp_size: int) -> list[int]:
        shard("num_attention_heads", self._config.num_attention_heads, tp_size)
        jet_layers = getattr(self._config, "linear_layer_ids", ())
        padding = self._jet_padding(tp_size) if jet_layers else 0
        return [
            sum(count * self._bytes(tensor, tp_size) for tensor, count in tensors.items())
            + (padding if layer in jet_layers else 0)
            for layer, tensors in sorted(self._layers.items())
        ]

    def _jet_padding(self, tp_size: int) -> int:
        """The rows that align a Jet layer's fused input projection."""
        block = self._config.jet_block
        sizes = (block.head_dim, block.head_v_dim, block.generator_size)
        layout = projection_layout(block.heads_per_rank(tp_size), *sizes)
        return (layout.width - layout.beta.stop) * self._config.hidden_size * _HALF

    def _bytes(self, tensor: _Tensor, tp_size: int) -> int:
        shape = list(tensor.shape)
        if tensor.kv_heads:
            heads = shard_or_replicate("num_key_value_heads", tensor.kv_heads, tp_size)
            shape[0] = shape[0] // tensor.kv_heads * heads
        elif (axis := _DIVIDED.get(tensor.module)) is not None:
            shape[axis] = shard(f"{tensor.module}'s width", shape[axis], tp_size)
            if tensor.quantized and tp_size > 1 and shape[axis] % BLOCK:
                raise ValueError(
                    f"{tp_size} ranks would cut the quantised {tensor.module}'s blocks"
                )
        plain = prod(shape) * _HALF
        size = self.format.matrix_bytes(shape, self._arch) if tensor.quantized else plain
        # MLA multiplies by this matrix's two halves in 16 bits. vLLM can use views of a plain one.
        is_copied = tensor.module == "kv_b_proj" and (tensor.quantized or self._engine == "sglang")
        return size + is_copied * plain


def _checked_shapes(config: Any, family: Family) -> Shapes:
    if (getattr(config, "n_routed_experts", 0) * config.num_hidden_layers) > _MOST_EXPERTS:
        raise ValueError(f"n_routed_experts × num_hidden_layers must be at most {_MOST_EXPERTS:,}")
    shapes = (sparse_shapes if family.feature == "sparse_mla" else jet_shapes)(config)
    for name, shape in shapes.items():
        if not 0 < min(shape) <= max(shape) <= _LARGEST_DIMENSION:
            raise ValueError(f"the config gives {name} the impossible shape {list(shape)}")
    return shapes
