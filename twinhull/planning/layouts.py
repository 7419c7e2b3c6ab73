"""The ways to spread a model over GPUs that its engine and twinhull accept, and what each needs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from shared_ops.formats import PLAIN
from shared_ops.hybrid.engine_dtypes import served_dtype
from shared_ops.runtime.arithmetic import cdiv, round_up
from twinhull.caches import FP8_FLAGS, cache_under, checked_stages, footprint_of, plain_flags
from twinhull.footprints.base import Cache, Load, Split
from twinhull.planning.gpus import Card
from twinhull.planning.weights import Weights

MOST_GPUS = 256
_MOST_STAGES = 32
_GB10 = 121
_MIB, _GIB = 2**20, 2**30


class Stage(NamedTuple):
    """Bytes on each GPU of a pipeline stage."""

    layers: range
    weight_bytes: int
    cache_bytes: int  # what is left for caches, which is negative if the weights do not fit
    token_bytes: float  # of one more token, once a request has filled any windows
    request_bytes: int


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    cp: int
    nodes: int
    cache: Cache
    stages: list[Stage]

    @property
    def requests(self) -> int:
        return min(stage.cache_bytes // stage.request_bytes for stage in self.stages)

    @property
    def shortfall(self) -> int:
        """The bytes that the fullest GPU lacks for one request."""
        return max(stage.request_bytes - stage.cache_bytes for stage in self.stages)

    @property
    def rank(self) -> tuple[bool, int, int, bool]:
        """Lower is better: all-reduces within a node, few stages, whole caches, exact rows."""
        return self.nodes > self.pp, self.pp, self.cp, self.cache.format is not PLAIN


def reserved_bytes(card: Card, gpus: int) -> int:
    """For the driver, activations, CUDA graphs and collectives.

    SGLang sets this much aside by rule. vLLM measures its need as it starts, so is given the same.
    """
    tiers = ((20, 2048, 8), (60, 4096, 160), (160, 8192, 512))
    fitting = (sizes for below, *sizes in tiers if card.memory < below * _GIB)
    batch_tokens, graph_batch = next(fitting, [16384, 512])
    driver, fixed = 1024, 512
    return (driver + fixed + batch_tokens * 3 // 2 + graph_batch * 2 + gpus * 128) * _MIB


def vllm_step(card: Card) -> tuple[int, int]:
    """The defaults of `--max-num-batched-tokens` and `--max-num-seqs` in `vllm serve`."""
    if card.memory < 70 * _GIB or "a100" in card.name.lower() or card.arch == _GB10:
        return 2048, 256
    return 8192 if card.memory < 160 * _GIB else 16384, 1024


class Planner:
    """`model` is what `build_config` returns, settled."""

    def __init__(self, model: Any, engine: str, card: Card, gpus_per_node: int) -> None:
        self.model, self.engine, self.card = model, engine, card
        self._gpus_per_node = gpus_per_node
        self.dtype = served_dtype(model, "vllm")  # SGLang would take float32 down to float16
        self.footprint = footprint_of(model, engine)
        self.weights = Weights(self.footprint, card.arch)
        for cache in self._caches():  # on one GPU, an error is the config's own
            self._stages(Split(), cache, self.footprint.page)

    def layouts(self, gpus: int, context: int) -> list[Layout]:
        """Those of exactly `gpus` GPUs, best first, whether or not they fit."""
        found = []
        for (split, nodes), cache in product(self._splits(gpus), self._caches()):
            with suppress(ValueError):  # some width does not divide among these ranks
                found.append(Layout(*split, nodes, cache, self._stages(split, cache, context)))
        return sorted(found, key=lambda layout: layout.rank)

    def fitting(self, gpus: int, context: int) -> list[Layout]:
        whole = self.weights.stage_bytes(range(self.model.text_config.num_hidden_layers), Split())
        if whole > gpus * self.card.memory:
            return []
        return [layout for layout in self.layouts(gpus, context) if layout.shortfall <= 0]

    def _splits(self, gpus: int) -> Iterator[tuple[Split, int]]:
        """Each with its nodes. A stage lies within a node, or fills whole nodes."""
        nodes = cdiv(gpus, self._gpus_per_node)
        for pp in range(1, _MOST_STAGES + 1):
            if gpus % pp == gpus % nodes == 0 and (pp % nodes == 0 or nodes % pp == 0):
                tp = gpus // pp
                yield Split(tp, pp), nodes
                if self.footprint.shares_context and tp > 1:
                    yield Split(tp, pp, min(tp, gpus // nodes)), nodes

    def _caches(self) -> Iterator[Cache]:
        # SGLang has no name for a float16 cache but `auto`, which a checkpoint may turn to fp8.
        flag = next(iter(plain_flags(self.engine, self.dtype)), "auto")
        if (cache := cache_under(flag, self.footprint, self.dtype)).format is PLAIN:
            yield cache
        if self.footprint.fp8_format:
            yield cache_under(FP8_FLAGS[self.engine][0], self.footprint, self.dtype)

    def _stages(self, split: Split, cache: Cache, context: int) -> list[Stage]:
        footprint = self.footprint
        load = Load(round_up(context, footprint.page * split.cp), *vllm_step(self.card))
        usable = self.card.memory - reserved_bytes(self.card, split.tp * split.pp)
        stages = []
        for layers in checked_stages(footprint, split):
            weights = self.weights.stage_bytes(layers, split)
            fixed, request = footprint.allocation(layers, load, split, cache)
            token = footprint.token_bytes(layers, split, cache)
            stages.append(Stage(layers, weights, usable - weights - fixed, token, request))
        return stages
