"""Sparing vLLM's scheduler the cache bookkeeping of decode steps in which nothing can change."""

from collections.abc import Callable
from typing import Any

from shared_ops.models.families import JET_NEMOTRON, family_of
from shared_ops.runtime.log import warn_once
from vllm_plugin.compat.patch import Patch

# Steps on both sides of a block boundary, and after the prompt, that are left to vLLM. That is
# where it allocates, caches and frees, some of it only once the steps in flight have finished.
_MARGIN = 8
# A window also leaves its blocks mid-block, so every so often a step is vLLM's all the same.
_PERIOD = 64


def _skip_quiet_steps(manager: Any) -> None:
    from vllm.v1.request import RequestStatus

    allocate_slots, cache_blocks = manager.allocate_slots, manager.cache_blocks
    no_blocks = manager.empty_kv_cache_blocks
    block_sizes = {group.block_size for group in manager.kv_cache_config.kv_cache_groups}
    block_sizes.add(manager.block_pool.hash_block_size)

    def is_quiet(request: Any, position: int) -> bool:
        return (
            position >= request.num_prompt_tokens + _MARGIN
            and position % _PERIOD != 0
            and request.status == RequestStatus.RUNNING
            and all(_MARGIN <= position % size < size - _MARGIN for size in block_sizes)
        )

    def allocate_unless_quiet(request: Any, num_new_tokens: int, *args: Any, **kwargs: Any) -> Any:
        if num_new_tokens == 1 and is_quiet(request, request.num_computed_tokens):
            return no_blocks
        return allocate_slots(request, num_new_tokens, *args, **kwargs)

    def cache_unless_quiet(request: Any, num_computed_tokens: int) -> None:
        if not is_quiet(request, num_computed_tokens):
            cache_blocks(request, num_computed_tokens)

    manager.allocate_slots, manager.cache_blocks = allocate_unless_quiet, cache_unless_quiet


def warn_of_slow_scheduling(cause: str) -> None:
    warn_once(f"Jet-Nemotron decodes large batches more slowly on this vLLM's scheduler: {cause}")


def _for_jet_nemotron(initialize: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if family_of(self.vllm_config.model_config.hf_config) is JET_NEMOTRON:
            try:
                _skip_quiet_steps(self.kv_cache_manager)
            except (AttributeError, ImportError) as error:
                warn_of_slow_scheduling(str(error))

    return __init__


SKIP_QUIET_STEPS = Patch(
    target="vllm.v1.core.sched.scheduler:Scheduler.__init__",
    parameters=(
        "self",
        "vllm_config",
        "kv_cache_config",
        "structured_output_manager",
        "block_size",
        "hash_block_size",
        "mm_registry",
        "include_finished_set",
        "collect_stats",
    ),
    replace=_for_jet_nemotron,
    reason=(
        "The 2B's layers fall in 14 cache groups, and the scheduler visits each five times for "
        "every token. At batch 128 that takes longer than the GPU's step."
    ),
    removable_when="vLLM's cache manager returns early from a decode step inside a block.",
)
PATCHES = [SKIP_QUIET_STEPS]
