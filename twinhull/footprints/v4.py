"""DeepSeek V4: a window of rows in every layer, and pooled entries with their states."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shared_ops.formats import FP8_DSV4
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.hybrid import RequestMemory
from shared_ops.hybrid.sharding import shard
from shared_ops.models.checkpoint import Shapes
from shared_ops.models.v4 import tensors
from shared_ops.models.v4.config import DENSE_RATIO, INDEXED_RATIO, pool_span, pool_width, ratios
from shared_ops.runtime.arithmetic import cdiv, round_up
from twinhull.footprints.base import Allocation, Cache, Footprint, Held, Load, Split
from twinhull.footprints.latent import row_dtype
from twinhull.footprints.weight_formats import FLOAT32, MXFP4, UNQUANTIZED, WeightFormat

_AXES = {"wq_b": 0, "wo_a": 0, "wo_b": 1, "w1": 0, "w3": 0, "w2": 1}
_FLOAT32_BYTES = 4
_ROPE_BYTES = 2 * 64 * _FLOAT32_BYTES  # a position, in both tables

_VLLM_WINDOW_PAGE, _VLLM_STATE_PAGES = 64, {INDEXED_RATIO: 4, DENSE_RATIO: 8}
_VLLM_ALIGNMENT = 512
_VLLM_ENTRY_BYTES = 2 * 4  # it keeps each int32 block table twice
_SGLANG_WINDOW_SHARE, _SGLANG_REQUESTS = 0.1, 256
_SGLANG_FP8_ALIGNMENT = 576


class _Pool(NamedTuple):
    """One compressor's caches."""

    ratio: int
    entry_bytes: int
    state_bytes: int  # a token, of the last `pool_span(ratio)`


class V4Footprint(Footprint):
    page = 256
    fp8_format = FP8_DSV4

    def weight_format(self) -> WeightFormat:
        stored = super().weight_format()
        if stored.name != UNQUANTIZED and getattr(self.config, "expert_dtype", None) == "fp4":
            return WeightFormat(stored.name, experts=MXFP4)
        return stored

    def shapes(self) -> Shapes:
        return tensors.checkpoint_shapes(self.config)

    def held(self, name: str, shape: tuple[int, ...], stored: WeightFormat) -> Held:
        module = name.removesuffix(".weight").rpartition(".")[2]
        storage = UNQUANTIZED
        if tensors.ROUTED_EXPERT.fullmatch(name):
            storage = stored.experts
        elif tensors.BLOCK_FP8.fullmatch(name) and module != "wo_a":  # widened as it loads
            storage = stored.name
        elif module.startswith("hc_") or module in ("ape", "attn_sink", "bias", "tid2eid"):
            storage = FLOAT32
        return Held(module, shape, storage, None if ".indexer." in name else _AXES.get(module))

    def check(self, split: Split, stages: list[range]) -> None:
        shard("o_groups", self.config.o_groups, split.tp)

    def request(self, layers: range, context: int, split: Split, cache: Cache) -> RequestMemory:
        """Every rank keeps all of it."""
        pools = list(self._pools(layers, cache))
        window = min(context, self.config.sliding_window) * self._row(cache) * len(layers)
        return RequestMemory(
            layers=layers,
            state_layers=sum(map(bool, ratios(self.config)[layers.start : layers.stop])),
            kv_layers=len(layers),
            state_bytes=sum(pool_span(pool.ratio) * pool.state_bytes for pool in pools),
            kv_bytes=window + sum(context // pool.ratio * pool.entry_bytes for pool in pools),
            state_dtype=None,
            kv_dtype=row_dtype(cache),
        )

    def allocation(self, layers: range, load: Load, split: Split, cache: Cache) -> Allocation:
        if self.engine == "vllm":
            fixed, request = self._vllm_blocks(layers, load, split, cache)
        else:
            fixed, request = self._sglang_pools(layers, load.context, cache)
        return Allocation(fixed + load.context * _ROPE_BYTES, request)

    def _vllm_blocks(self, layers: range, load: Load, split: Split, cache: Cache) -> Allocation:
        """All caches draw on one pool of blocks. A prefill holds a state for each of its tokens."""
        full, sliding = 0, Counter[tuple[int, int]]()  # by a page's tokens and the window's
        window = _VLLM_WINDOW_PAGE, self.config.sliding_window
        sliding[window] = len(layers) * _aligned(_VLLM_WINDOW_PAGE * self._row(cache))
        for ratio, entry_bytes, state_bytes in self._pools(layers, cache):
            full += _aligned(self.page // ratio * entry_bytes)
            page = _VLLM_STATE_PAGES[ratio]
            sliding[page, pool_span(ratio)] += _aligned(page * state_bytes)
        block = max(full, sliding[window] // len(layers))
        entries = columns = load.context // self.page if full else 0
        kept = in_flight = 0
        tokens = min(load.context, (split.pp + 1) * load.step_tokens)  # it schedules a step ahead
        for (page, span), size in sliding.items():
            groups = cdiv(size, block)
            kept += groups * (cdiv(span, page) + 1)
            in_flight += groups * cdiv(tokens, page)
            columns += groups * load.context // page  # a table spans the context, window or not
        tables = load.step_requests * columns * _VLLM_ENTRY_BYTES
        return Allocation((1 + in_flight) * block + tables, (entries + kept) * block)

    def _sglang_pools(self, layers: range, context: int, cache: Cache) -> Allocation:
        """The windows get a share of all tokens, and each request a ring for ratio 128."""
        row = self._row(cache)
        alignment = _SGLANG_FP8_ALIGNMENT if cache.format is FP8_DSV4 else 1
        windows, entries, rings = len(layers) * round_up(self.page * row, alignment), 0, 0
        for ratio, entry_bytes, state_bytes in self._pools(layers, cache):
            size = self.page // ratio * entry_bytes
            entries += round_up(size, alignment) if entry_bytes == row else size
            if ratio == INDEXED_RATIO:
                windows += pool_span(ratio) * state_bytes
            else:
                rings += (_SGLANG_REQUESTS + 3) * pool_span(ratio) * state_bytes
        page = round(entries + _SGLANG_WINDOW_SHARE * windows)
        return Allocation(rings + page, context // self.page * page)

    def _row(self, cache: Cache) -> int:
        return cache.format.row_bytes(self.config.head_dim, cache.dtype)

    def _pools(self, layers: range, cache: Cache) -> Iterator[_Pool]:
        row, key = self.config.head_dim, self.config.index_head_dim
        for ratio in filter(None, ratios(self.config)[layers.start : layers.stop]):
            yield _Pool(ratio, self._row(cache), 2 * pool_width(ratio, row) * _FLOAT32_BYTES)
            if ratio == INDEXED_RATIO:
                yield _Pool(ratio, key + SCALE_BYTES, 2 * pool_width(ratio, key) * _FLOAT32_BYTES)


def _aligned(page_bytes: int) -> int:
    return round_up(page_bytes, _VLLM_ALIGNMENT)
