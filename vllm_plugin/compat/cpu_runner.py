"""The C++ helpers of vLLM's CPU model runner. Applied by the CPU platform's worker only."""

import inspect
from collections.abc import Callable
from typing import Any

from vllm_plugin.compat.patch import Patch
from vllm_plugin.cpu import bookkeeping

_HELPERS = (
    bookkeeping.apply_logit_bias_cpu,
    bookkeeping.combine_sampled_and_draft_tokens_cpu,
    bookkeeping.compute_slot_mapping_cpu,
    bookkeeping.gather_block_table_cpu,
    bookkeeping.get_prompt_logprobs_token_ids_cpu,
    bookkeeping.gumbel_sample_cpu,
    bookkeeping.post_update_cpu,
    bookkeeping.prepare_mrope_positions_cpu,
    bookkeeping.prepare_pos_seq_lens_cpu,
    bookkeeping.prepare_prefill_inputs_cpu,
)


def _stand_in(helper: Callable[..., Any]) -> Patch:
    return Patch(
        target=f"vllm._cpu_ops:{helper.__name__}",
        parameters=tuple(inspect.signature(helper).parameters),
        replace=lambda _: helper,
        reason="It calls a C++ operator that only vLLM's CPU build contains.",
        removable_when="vLLM's CPU model runner falls back to PyTorch by itself.",
    )


PATCHES = [_stand_in(helper) for helper in _HELPERS]
