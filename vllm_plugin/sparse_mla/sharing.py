"""How the ranks of one engine share the indexer's work."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed import get_dcp_group, get_tp_group

from shared_ops.models.sparse.ranks import Ranks


@dataclass(frozen=True)
class Sharing:
    keys: Ranks | None  # decode context parallelism: each of these caches a share of the keys
    tokens: Ranks | None  # otherwise the tensor ranks share the tokens of a long batch
    min_tokens: int
    parallel: ParallelConfig

    @classmethod
    def of(cls, config: VllmConfig) -> "Sharing":
        parallel, attention = config.parallel_config, config.attention_config
        keys = tokens = None
        if parallel.decode_context_parallel_size > 1:
            keys = _ranks(get_dcp_group())
        elif parallel.tensor_parallel_size > 1 and attention.sparse_mla_shard_q:
            tokens = _ranks(get_tp_group())
        return cls(keys, tokens, attention.sparse_mla_shard_q_min_tokens, parallel)

    def count_own_keys(self, key_counts: torch.Tensor) -> None:
        """In place: how many of a request's first keys this rank holds. They are dealt in runs."""
        if self.keys is None:
            return
        run = self.parallel.cp_kv_cache_interleave_size
        turn = run * self.keys.size
        last_run = (key_counts % turn - self.keys.rank * run).clamp_(0, run)
        torch.add(last_run, key_counts // turn, alpha=run, out=key_counts)

    def most_own_keys(self, keys: int) -> int:
        if self.keys is None:
            return keys
        return keys // self.keys.size + self.parallel.cp_kv_cache_interleave_size


def _ranks(group: Any) -> Ranks:
    return Ranks(group.rank_in_group, group.world_size, partial(group.all_gather, dim=0))
