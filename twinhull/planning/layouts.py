"""The ways to spread a model over GPUs that its engine and twinhull accept, and what each needs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from shared_ops.formats import FP8_DS_MLA, PLAIN, PageFormat
from shared_ops.hybrid.engine_dtypes import served_dtype
from shared_ops.runtime.arithmetic import cdiv, round_up
from twinhull.caches import FP8_FLAGS, is_sparse, latent_format, plain_flags, stage_caches
from twinhull.planning.gpus import Card
from twinhull.planning.weights import Weights

MOST_GPUS = 256
_MOST_STAGES = 32
PAGE = 64  # tokens; the engines hand out whole pages, and keep one aside
_MIB, _GIB = 2**20, 2**30


class Stage(NamedTuple):
    """Bytes on each GPU of a pipeline stage."""

    layers: range
    weight_bytes: int
    cache_bytes: int  # what is left for caches, which is negative if the weights do not fit
    token_bytes: int  # of one more token, once a request has filled any windows
    request_bytes: int


@dataclass(frozen=True)
class Layout:
    tp: int
    pp: int
    nodes: int
    kv_format: PageFormat
    kv_cache_dtype: str  # the engine's name for that format
    stages: list[Stage]

    @property
    def requests(self) -> int:
        return min(stage.cache_bytes // stage.request_bytes for stage in self.stages)

    @property
    def shortfall(self) -> int:
        """The bytes that the fullest GPU lacks for one request."""
        return max(stage.request_bytes - stage.cache_bytes for stage in self.stages)

    @property
    def rank(self) -> tuple[bool, int, bool]:
        """Lower is better: all-reduces within a node, then few stages, then exact cache rows."""
        return self.nodes > self.pp, self.pp, self.kv_format is not PLAIN


def reserved_bytes(card: Card, gpus: int) -> int:
    """For the driver, activations, CUDA graphs and collectives.

    SGLang sets this much aside by rule. vLLM measures its need as it starts, so is given the same.
    """
    tiers = ((20, 2048, 8), (60, 4096, 160), (160, 8192, 512))
    fitting = (sizes for below, *sizes in tiers if card.memory < below * _GIB)
    batch_tokens, graph_batch = next(fitting, [16384, 512])
    driver, fixed = 1024, 512
    return (driver + fixed + batch_tokens * 3 // 2 + graph_batch * 2 + gpus * 128) * _MIB


class Planner:
    """`model` is what `build_config` returns, settled."""

    def __init__(self, model: Any, engine: str, card: Card, gpus_per_node: int) -> None:
        self.model, self.engine, self.card = model, engine, card
        self._gpus_per_node = gpus_per_node
        self.dtype = served_dtype(model, "vllm")  # SGLang would take float32 down to float16
        self.weights = Weights(model.text_config, model.family, engine, card.arch)
        for _, flag in self._cache_formats():  # on one GPU, an error is the config's own
            self._stages(1, 1, flag, PAGE)

    def layouts(self, gpus: int, context: int) -> list[Layout]:
        """Those of exactly `gpus` GPUs, best first, whether or not they fit."""
        found = []
        for tp, pp, nodes in self._splits(gpus):
            for kv_format, flag in self._cache_formats():
                with suppress(ValueError):  # some width does not divide among these ranks
                    stages = self._stages(tp, pp, flag, context)
                    found.append(Layout(tp, pp, nodes, kv_format, flag, stages))
        return sorted(found, key=lambda layout: layout.rank)

    def fitting(self, gpus: int, context: int) -> list[Layout]:
        whole = self.weights.stage_bytes(range(self.model.text_config.num_hidden_layers), 1)
        if whole > gpus * self.card.memory:
            return []
        return [layout for layout in self.layouts(gpus, context) if layout.shortfall <= 0]

    def _splits(self, gpus: int) -> Iterator[tuple[int, int, int]]:
        """Tensor ranks, stages and nodes. A stage lies within a node, or fills whole nodes."""
        nodes = cdiv(gpus, self._gpus_per_node)
        has_stages = is_sparse(self.model) or self.engine == "vllm"
        for pp in range(1, _MOST_STAGES + 1 if has_stages else 2):
            if gpus % pp == gpus % nodes == 0 and (pp % nodes == 0 or nodes % pp == 0):
                yield gpus // pp, pp, nodes

    def _cache_formats(self) -> Iterator[tuple[PageFormat, str]]:
        # SGLang has no name for a float16 cache but `auto`, which a checkpoint may turn to fp8.
        flag = next(iter(plain_flags(self.engine, self.dtype)), "auto")
        if latent_format(self.model, self.engine, flag, self.dtype) is PLAIN:
            yield PLAIN, flag
        if is_sparse(self.model):
            yield FP8_DS_MLA, FP8_FLAGS[self.engine][0]

    def _stages(self, tp: int, pp: int, flag: str, context: int) -> list[Stage]:
        request, long, longer = (
            stage_caches(self.model, tokens, self.engine, tp, pp, self.dtype, flag)
            for tokens in (round_up(context, PAGE), 2**62, 2**62 + 1)
        )
        usable = self.card.memory - reserved_bytes(self.card, tp * pp)
        stages = []
        for cache, before, after in zip(request, long, longer, strict=True):
            weights = self.weights.stage_bytes(cache.layers, tp)
            token = after.kv_bytes - before.kv_bytes
            left = usable - weights - PAGE * token
            stages.append(Stage(cache.layers, weights, left, token, cache.total_bytes))
        return stages
