"""The bytes of weights on one GPU, from the shapes of the checkpoint's tensors."""

import re
from collections import Counter, defaultdict
from functools import cache
from math import prod

from shared_ops.hybrid.sharding import shard, shard_or_replicate
from shared_ops.models.checkpoint import Shapes
from shared_ops.runtime.arithmetic import round_up
from twinhull.footprints.base import Footprint, Held, Split
from twinhull.footprints.weight_formats import BLOCK, HALF_BYTES, QUANTIZED, stored_bytes

_VOCABULARY_MULTIPLE = 64  # both engines pad to it, then divide among the ranks
_MOST_EXPERTS = 100_000  # in all layers together; released models have 24,000
_LARGEST_DIMENSION = 2**24
_FIRST_FP8_ARCH = 89
_LAYER = re.compile(r"\blayers\.(\d+)\.")


class Weights:
    """A settled config's weights. The MTP layers are left out, as they are without speculation."""

    def __init__(self, footprint: Footprint, arch: int) -> None:
        self._footprint = footprint
        self.format = footprint.weight_format()
        self._layers: dict[int, Counter[tuple[Held, bool]]] = defaultdict(Counter)
        for name, shape in _checked_shapes(footprint).items():
            if layer := _LAYER.search(name):
                held = footprint.held(name, shape, self.format)
                # In SGLang they run on twinhull's kernel, which takes them as they are stored.
                is_ours = footprint.engine == "sglang" and ".experts." in name
                self._layers[int(layer[1])][held, arch < _FIRST_FP8_ARCH and not is_ours] += 1
        self._layer_bytes = cache(self._bytes_of_layers)

    def stage_bytes(self, layers: range, split: Split) -> int:
        """On each rank of the stage that holds `layers`. Raises if the ranks cannot divide them."""
        config = self._footprint.config
        vocabulary = round_up(config.vocab_size, _VOCABULARY_MULTIPLE)
        rows = shard("the padded vocab_size", vocabulary, split.tp)
        others = self._footprint.outside_layers(
            layers, split, rows * config.hidden_size * HALF_BYTES
        )
        return others + sum(self._layer_bytes(split.tp)[layers.start : layers.stop])

    def _bytes_of_layers(self, tp_size: int) -> list[int]:
        return [
            sum(count * self._bytes(*tensor, tp_size) for tensor, count in tensors.items())
            for _, tensors in sorted(self._layers.items())
        ]

    def _bytes(self, tensor: Held, on_marlin: bool, tp_size: int) -> int:
        shape = list(tensor.shape)
        if tensor.kv_heads:
            heads = shard_or_replicate("num_key_value_heads", tensor.kv_heads, tp_size)
            shape[0] = shape[0] // tensor.kv_heads * heads
        elif (axis := tensor.axis) is not None:
            shape[axis] = shard(f"{tensor.module}'s width", shape[axis], tp_size)
            if tensor.storage in QUANTIZED and tp_size > 1 and shape[axis] % BLOCK:
                raise ValueError(
                    f"{tp_size} ranks would cut the quantised {tensor.module}'s blocks"
                )
        size = stored_bytes(tensor.storage, shape, on_marlin)
        return size + tensor.is_copied * prod(shape) * HALF_BYTES


def _checked_shapes(footprint: Footprint) -> Shapes:
    config = footprint.config
    if (getattr(config, "n_routed_experts", 0) * config.num_hidden_layers) > _MOST_EXPERTS:
        raise ValueError(f"n_routed_experts × num_hidden_layers must be at most {_MOST_EXPERTS:,}")
    shapes = footprint.shapes()
    for name, shape in shapes.items():
        if not 0 < min(shape) <= max(shape) <= _LARGEST_DIMENSION:
            raise ValueError(f"the config gives {name} the impossible shape {list(shape)}")
    return shapes
