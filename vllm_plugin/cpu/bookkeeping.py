"""PyTorch versions of the C++ helpers that vLLM's CPU model runner fills its batch with.

`idx_mapping[r]` is the row of batch request `r` in the runner's per-request state. The
parameters are vLLM's. Those for speculative decoding go unused: the runner refuses it.
"""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor, arange, int64, zeros

from shared_ops.dense.sampling import sample_tokens


def _requests(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor
) -> Iterator[tuple[int, slice, slice]]:
    """Each request's state row, its tokens in the batch, and their positions in the request."""
    computed = num_computed_tokens.tolist()
    bounds = pairwise(query_start_loc.tolist())
    for row, (start, stop) in zip(idx_mapping.tolist(), bounds, strict=False):
        yield row, slice(start, stop), slice(computed[row], computed[row] + stop - start)


def gather_block_table_cpu(
    block_table: Tensor,
    output: Tensor,
    idx_mapping: Tensor,
    num_blocks: Tensor,
    num_reqs_padded: int,
) -> None:
    in_use = arange(block_table.shape[1]) < num_blocks[idx_mapping, None]
    output[: len(idx_mapping)] = block_table[idx_mapping] * in_use
    output[len(idx_mapping) : num_reqs_padded] = 0


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if not mapping_enabled:
        return
    rows = idx_mapping.repeat_interleave(query_start_loc[: len(idx_mapping) + 1].diff())
    positions = positions[: len(rows)]
    # A recurrent layer's table is shorter than its sequence, and its slots are never read.
    columns = (positions // block_size).clamp(max=block_table.shape[1] - 1)
    blocks = block_table[rows, columns].long()
    slot_mapping[: len(rows)] = blocks * block_size + positions % block_size


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    for row, tokens, positions in _requests(idx_mapping, query_start_loc, num_computed_tokens):
        if positions.start < prefill_len[row]:
            input_ids[tokens] = all_token_ids[row, positions]
            has_more = positions.stop < prefill_len[row]
            next_prefill_tokens[:, row] = all_token_ids[row, positions.stop] if has_more else 0


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    targets = zeros(num_tokens, dtype=int64)
    for row, tokens, positions in _requests(idx_mapping, query_start_loc, num_computed_tokens):
        following = all_token_ids[row, 1:][positions]  # one short at the model's last position
        targets[tokens][: len(following)] = following
    return targets


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    seq_lens.zero_()
    requests = _requests(idx_mapping, query_start_loc, num_computed_tokens)
    for request, (_, tokens, positions) in enumerate(requests):
        pos[tokens] = arange(positions.start, positions.stop)
        seq_lens[request] = positions.stop


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    by_request = prefill_positions.unflatten(0, (-1, len(positions)))
    for row, tokens, span in _requests(idx_mapping, query_start_loc, num_computed_tokens):
        if span.start < prefill_lens[row]:
            positions[:, tokens] = by_request[row, :, span]
        else:
            positions[:, tokens] = arange(span.start, span.stop) + prefill_delta[row]


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    last_tokens = query_start_loc[1 : len(idx_mapping) + 1].long() - 1
    decoding = seq_lens[: len(idx_mapping)] > prefill_len[idx_mapping]
    sampled = last_sampled_tokens[idx_mapping[decoding], 0]
    input_ids[last_tokens[decoding]] = sampled.to(input_ids.dtype)
    return last_tokens


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    for request, row in enumerate(idx_mapping.tolist()):
        if row < 0:  # finished while its token was on the way from the last pipeline stage
            continue
        for token in sampled_tokens[request, : num_sampled[request]].tolist():
            last_sampled_tokens[row] = token
            if total_len[row] < all_token_ids.shape[1]:
                all_token_ids[row, total_len[row]] = token
            total_len[row] += 1
            if output_bin_counts is not None:
                output_bin_counts[row, token] += 1
        if query_start_loc is not None:
            num_computed_tokens[row] += query_start_loc[request + 1] - query_start_loc[request]
        num_computed_tokens[row] -= num_rejected[request]


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    temperatures = temperature[expanded_idx_mapping]
    if not apply_temperature:  # the logits are scaled already; 0 still means greedy
        temperatures = temperatures.sign()
    return sample_tokens(
        logits, temperatures.tolist(), seeds[expanded_idx_mapping].tolist(), positions.tolist()
    )


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    forbidden = float("-inf")
    for scores, row, position in zip(logits, expanded_idx_mapping, positions, strict=True):
        if len(allowed := allowed_token_ids[row, : num_allowed_token_ids[row]]):
            kept = scores[allowed]
            scores.fill_(forbidden)[allowed] = kept
        biased = slice(num_logit_bias[row])
        scores[logit_bias_token_ids[row, biased]] += logit_bias[row, biased]
        if position + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            kept, scores[stops] = scores[stops], forbidden
            # A grammar that allows nothing but stopping outranks min_tokens.
            if restore_when_all_masked[row] and scores.max() == forbidden:
                scores[stops] = kept
