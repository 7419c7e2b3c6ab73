"""DeepSeek V4's attention: one softmax over a sink, a window of rows, and compressed entries."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from shared_ops import (
    apply_rope,
    gated_pool,
    quantize_index_queries,
    sparse_mla_attention,
    write_index_cache,
    write_mla_cache,
)
from shared_ops.models.sparse.chunks import repays_decoding
from shared_ops.models.sparse.layer import TokenMap, select_keys
from shared_ops.models.v4.caches import Caches, Pooled, Reach
from shared_ops.models.v4.chunks import Seen, attend_to_both
from shared_ops.models.v4.config import INDEXED_RATIO, pool_width
from shared_ops.models.v4.parameters import Linears, norm, parameter, split_over_ranks, stacked
from shared_ops.runtime.arithmetic import round_up

_COLUMNS_GRANULE = 64  # so that one decode step replays the call of the step before

Rope = tuple[torch.Tensor, ...]  # the cosines and the sines


class Projections(NamedTuple):
    """What `attend` needs of the tokens. It reads no cache, so any graph can hold it."""

    q: torch.Tensor  # [tokens, heads, 512]
    rows: torch.Tensor  # [tokens, 512]
    to_pool: torch.Tensor | None = None
    index_q: torch.Tensor | None = None
    index_weights: torch.Tensor | None = None
    index_to_pool: torch.Tensor | None = None


class Compressor(nn.Module):
    """Pools each group of `ratio` tokens into one entry of `width` values."""

    def __init__(self, config: Any, ratio: int, width: int) -> None:
        super().__init__()
        self.ratio = ratio
        self.wkv_wgate = stacked(parameter(2 * pool_width(ratio, width), config.hidden_size))
        self.ape = parameter(ratio, pool_width(ratio, width), dtype=torch.float32)
        self.norm = norm(width, config.rms_norm_eps)

    def project(self, x: torch.Tensor) -> torch.Tensor:
        """float32 [tokens, values and then scores], as the engines keep them."""
        if x.is_cuda and x.dtype != torch.float32:
            return torch.mm(x, self.wkv_wgate.T, out_dtype=torch.float32)
        return F.linear(x.float(), self.wkv_wgate.float())

    def pool(
        self,
        projected: torch.Tensor,
        pooled: Pooled,
        reach: Reach,
        request_ids: torch.Tensor,
        rope: Rope,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The entry that each token closes, and its slot, which is -1 if it closes none."""
        values, scores = projected.chunk(2, -1)
        entries = gated_pool(
            *(values, scores, self.ape, pooled.state, reach.positions, request_ids),
            overlap=self.ratio == INDEXED_RATIO,
            norm_weight=self.norm.weight,
            norm_eps=self.norm.eps,
            rope=rope,
            out_dtype=self.wkv_wgate.dtype,
        )
        return entries, pooled.pages.slots(reach.closed_entries[self.ratio], request_ids)[:, 0]


class Indexer(nn.Module):
    """Picks each token's entries by scoring narrower ones of its own. Every rank has all of it."""

    def __init__(self, config: Any, linears: Linears) -> None:
        super().__init__()
        self.heads, self.topk = config.index_n_heads, config.index_topk
        width = config.index_head_dim
        self.wq_b = linears.replicated("indexer.wq_b", config.q_lora_rank, [self.heads * width])
        self.weights_proj = parameter(self.heads, config.hidden_size)
        self.compressor = Compressor(config, INDEXED_RATIO, width)

    def project(
        self, x: torch.Tensor, q_latent: torch.Tensor, positions: torch.Tensor, rope: Rope
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The model also scales the weights by positive constants, which changes no selection."""
        q = self.wq_b(q_latent)[0].unflatten(-1, (self.heads, -1))
        q = apply_rope(q, positions, rope, out=q)
        q, weights = quantize_index_queries(q, F.linear(x, self.weights_proj))
        return q, weights, self.compressor.project(x)

    def select(self, given: Projections, reach: Reach, caches: Caches, rope: Rope) -> torch.Tensor:
        """Caches the keys that the batch closes, then gives the numbers of each token's entries."""
        pooled, request_ids = caches.index_keys, caches.request_ids
        assert pooled
        assert given.index_to_pool is not None
        assert given.index_q is not None
        assert given.index_weights is not None
        keys, slots = self.compressor.pool(given.index_to_pool, pooled, reach, request_ids, rope)
        counts, most = reach.entry_counts[INDEXED_RATIO], caches.max_length // INDEXED_RATIO
        tokens = TokenMap(pooled.pages.table, request_ids, counts, max(most, 1))
        write_index_cache(keys, cache := pooled.pages.cache, slots)
        return select_keys(given.index_q, given.index_weights, cache, tokens, self.topk)


class Attention(nn.Module):
    """An engine's `forward` is `project`, then `attend` on its caches, then `project_output`.

    Args:
        config: a settled config.
        ratio: the layer's tokens to an entry, or 0.
        linears: the engine's linear layers. Their ranks must divide `o_groups`.
        rope: the layer's `rope_table`, which layers share.
        kv_format: of the window and the entries: "plain" or "fp8_dsv4".
    """

    rope: torch.Tensor

    def __init__(
        self, config: Any, ratio: int, linears: Linears, rope: torch.Tensor, kv_format: str
    ) -> None:
        super().__init__()
        self.ratio, self.kv_format, self.window = ratio, kv_format, config.sliding_window
        self.hidden, self.row, self.eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.heads = config.num_attention_heads // linears.ranks
        self.groups = config.o_groups // linears.ranks
        self.register_buffer("rope", rope, persistent=False)

        q_rank, o_rank = config.q_lora_rank, config.o_lora_rank
        all_heads = config.num_attention_heads * self.row
        self.fused_wqa_wkv = linears.replicated("fused_wqa_wkv", self.hidden, [q_rank, self.row])
        self.q_norm, self.kv_norm = norm(q_rank, self.eps), norm(self.row, self.eps)
        self.wq_b = linears.split_by_output("wq_b", q_rank, all_heads)
        self.attn_sink = split_over_ranks(parameter(self.heads, dtype=torch.float32), linears.rank)
        wo_a = parameter(self.groups * o_rank, all_heads // config.o_groups)
        self.wo_a = split_over_ranks(wo_a, linears.rank)
        self.wo_b = linears.split_by_input("wo_b", config.o_groups * o_rank, self.hidden)
        self.compressor = Compressor(config, ratio, self.row) if ratio else None
        self.indexer = Indexer(config, linears) if ratio == INDEXED_RATIO else None

    def project(self, x: torch.Tensor, positions: torch.Tensor) -> Projections:
        rope, fused = self.rope.chunk(2, -1), self.fused_wqa_wkv(x)[0]
        q_latent, rows = self.q_norm(fused[:, : -self.row]), fused[:, None, -self.row :]
        q = self.wq_b(q_latent)[0].unflatten(-1, (self.heads, self.row))
        q = apply_rope(q, positions, rope, norm_eps=self.eps, out=q)
        rows = apply_rope(rows, positions, rope, norm_eps=self.eps, norm_weight=self.kv_norm.weight)
        to_pool = self.compressor.project(x) if self.compressor else None
        index = self.indexer.project(x, q_latent, positions, rope) if self.indexer else ()
        return Projections(q, rows[:, 0], to_pool, *index)

    def attend(
        self, given: Projections, reach: Reach, caches: Caches, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Writes every cache, and gives [tokens, heads, 512]. Padding writes nothing."""
        window = Seen(caches.window, reach.window, reach.window_counts)
        cache, slots = window.pages.cache, window.pages.slots(window.rows, caches.request_ids)
        write_mla_cache(given.rows, None, cache, slots[:, 0], kv_format=self.kv_format)
        options: dict[str, Any] = {"kv_format": self.kv_format, "attn_sink": self.attn_sink}
        if self.compressor is None:
            alone = given.q, cache, slots, self.row**-0.5, self.row
            return sparse_mla_attention(*alone, topk_length=window.counts, out=out, **options)[0]
        entries = self._entries(given, reach, caches)
        most, topk = max(caches.max_length // self.ratio, 1), entries.rows.shape[1]
        chunks = caches.long_chunks if self._decodes_chunks else ()
        chunks = [tokens for tokens in chunks if repays_decoding(tokens, most, given.q, topk)]
        operands = given.q, window, slots, entries, caches.request_ids
        return attend_to_both(*operands, chunks, most, out=out, **options)

    @property
    def _decodes_chunks(self) -> bool:
        """The few layers with a window alone are not worth another kernel's compilation."""
        return self.kv_format != "plain" and self.compressor is not None

    def _entries(self, given: Projections, reach: Reach, caches: Caches) -> Seen:
        """Caches the entries that the batch closes, and gives those that each token sees."""
        assert self.compressor
        assert caches.entries
        assert given.to_pool is not None
        rope, request_ids, pages = self.rope.chunk(2, -1), caches.request_ids, caches.entries.pages
        closed, slots = self.compressor.pool(
            given.to_pool, caches.entries, reach, request_ids, rope
        )
        write_mla_cache(closed, None, pages.cache, slots, kv_format=self.kv_format)
        if self.indexer:
            seen = self.indexer.select(given, reach, caches, rope)
        else:
            columns = round_up(max(caches.max_length // self.ratio, 1), _COLUMNS_GRANULE)
            seen = torch.arange(columns, dtype=torch.int32, device=slots.device)
            seen = seen.expand(len(slots), columns)
        # The counts hide the later entries. A token with fewer than top-k has them all in front.
        return Seen(pages, seen, reach.entry_counts[self.ratio])

    def project_output(self, attended: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Overwrites `attended`."""
        return self.wo_b(self._project_groups(attended, positions))[0]

    def _project_groups(self, attended: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        # A row is its own value, so the output has been turned too.
        apply_rope(attended, positions, self.rope.chunk(2, -1), inverse=True, out=attended)
        groups = attended.flatten(1).unflatten(1, (self.groups, -1)).transpose(0, 1)
        projected = torch.bmm(groups, self.wo_a.unflatten(0, (self.groups, -1)).mT)
        return projected.transpose(0, 1).flatten(1)

    def warm_up(self, caches: Caches) -> None:
        """Compiles the layer's kernels, without the other ranks. Every token must be padding."""
        positions = torch.zeros_like(caches.request_ids, dtype=torch.int64)
        given = self.project(self.wo_a.new_zeros((len(positions), self.hidden)), positions)
        reach = Reach.of(positions, self.window, [self.ratio])
        self._project_groups(self.attend(given, reach, caches), positions)
        if self._decodes_chunks:
            assert caches.entries
            window = Seen(caches.window, reach.window, reach.window_counts)
            entries = window._replace(pages=caches.entries.pages)
            attend_to_both(
                *(given.q, window, window.rows, entries, caches.request_ids),
                chunks=[slice(0, len(positions))],
                most_entries=1,
                kv_format=self.kv_format,
                attn_sink=self.attn_sink,
            )
