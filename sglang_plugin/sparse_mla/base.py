"""What the families' attention backends share: SGLang's graph hooks, and the map of a batch."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_spec

from shared_ops.models.sparse.chunks import Chunk, long_chunks
from shared_ops.models.sparse.layer import TokenMap


class MappingBackend(AttentionBackend):
    """Maps each batch with device operators alone, so that a CUDA graph can hold the mapping."""

    def __init__(self, runner: Any, page_size: int) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.context_length = runner.model_config.context_len
        self.page_size = page_size

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_idle():
            self._map_tokens(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._map_tokens(forward_batch, self.context_length)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Nothing to allocate: the graph rebuilds the map from the runner's own buffers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _map_tokens(self, batch: Any, longest: int) -> None:
        """Sets `forward_metadata`. No request of the batch has over `longest` tokens."""
        raise NotImplementedError

    def _page_starts(self, requests: torch.Tensor, length: int) -> torch.Tensor:
        """[requests, pages]: the first slot of each page of `length` tokens."""
        return self.req_to_token_pool.req_to_token[:, : length : self.page_size][requests]


def token_requests(batch: Any) -> torch.Tensor:
    """int32 [tokens] of a decode or an extend batch, with -1 past the last request's."""
    tokens = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
    if batch.forward_mode.is_decode():
        return tokens
    ends = batch.extend_seq_lens.cumsum(0)
    requests = torch.searchsorted(ends, tokens, right=True, out_int32=True)
    return requests.masked_fill_(requests == len(ends), -1)


class TokenMapBackend(MappingBackend):
    """For the families whose every token has a row."""

    forward_metadata: TokenMap
    chunks: list[Chunk]
    plans_padded_extend_rows = True
    drafted = 0  # how many tokens of a decode step's requests lie past their `seq_lens`

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        is_prefill = forward_batch.forward_mode.is_extend_without_speculative()
        if is_prefill and (counts := forward_batch.extend_seq_lens_cpu):
            mapped = self.forward_metadata
            self.chunks = long_chunks(counts, mapped.block_table, self.page_size, mapped.max_keys)

    def _map_tokens(self, batch: Any, longest: int) -> None:
        drafted, lengths = self.drafted, batch.seq_lens
        if batch.forward_mode.is_target_verify():
            drafted = get_spec().speculative_num_draft_tokens
            tokens = torch.arange(len(lengths) * drafted, dtype=torch.int32, device=lengths.device)
            requests = tokens // drafted
            key_counts = (lengths[:, None] + tokens[:drafted] + 1).flatten()
        elif batch.forward_mode.is_decode():
            requests, key_counts = token_requests(batch), lengths + drafted if drafted else lengths
        else:
            requests, key_counts = token_requests(batch), batch.positions + 1
        max_keys = longest + drafted
        block_table = self._page_starts(batch.req_pool_indices, max_keys) // self.page_size
        self.forward_metadata = TokenMap(block_table, requests, key_counts.int(), max_keys)
        self.chunks = []
