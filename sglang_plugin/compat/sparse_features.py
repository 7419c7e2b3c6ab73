"""Serving features that SGLang ties to its own sparse backend. Each is applied only when in use."""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around
from sglang_plugin.flags import SPARSE_MLA_BACKEND


@around(
    "speculative.draft_utils:DraftBackendFactory._create_backend",
    *("self", "backend_name", "backend_map", "error_template", "stamps_children"),
)
def draft_with_our_backend(
    create: Callable[..., Any],
    self: Any,
    backend_name: str,
    backend_map: dict,
    error_template: str,
    stamps_children: bool = False,
) -> Any:
    """SGLang takes a draft's backends from a fixed list. Only that of its steps has children.

    Remove when a backend can register its draft's.
    """
    from sglang_plugin.sparse_mla.backend import DraftStepsBackend, SparseMlaBackend

    def ours() -> tuple[str, Any]:
        runner, steps = self.draft_model_runner, self.speculative_num_steps
        backend = DraftStepsBackend(runner, steps) if stamps_children else SparseMlaBackend(runner)
        return SPARSE_MLA_BACKEND, backend

    backend_map = backend_map | {SPARSE_MLA_BACKEND: ours}
    return create(self, backend_name, backend_map, error_template, stamps_children)


@around(
    "speculative.eagle_worker_v2:_select_spec_graph_runner_cls",
    *("builtin_runner_cls", "oot_runner_cls"),
)
def capture_the_drafts_extension(
    select: Callable[..., type | None], builtin_runner_cls: Callable[[], Any], oot_runner_cls: Any
) -> type | None:
    """SGLang has no runner only for this phase, and only if the backend is not in a fixed list.

    Remove when a backend can declare that it replays there.
    """
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEDraftExtendCudaGraphRunner

    return select(
        builtin_runner_cls=lambda: builtin_runner_cls() or EAGLEDraftExtendCudaGraphRunner,
        oot_runner_cls=oot_runner_cls,
    )


@around(
    "speculative.cpp_ngram.ngram_corpus:NgramCorpus.batch_get",
    *("self", "req_ids", "batch_tokens", "total_lens"),
)
def draft_one_chain(get: Callable[..., Any], corpus: Any, *args: Any) -> tuple[Any, Any]:
    """Even at a breadth of 1, each matching suffix adds a branch, and so does each padding token.

    Remove when SGLang can draft a chain of n-grams.
    """
    from sglang_plugin.sparse_mla.speculation import longest_chains

    (tokens, masks), drafts = get(corpus, *args), corpus.draft_token_num
    tokens, masks = longest_chains(tokens.reshape(-1, drafts), masks.reshape(-1, drafts, drafts))
    return tokens.ravel(), masks.ravel()


@around("layers.attention.dsa.utils:should_remap_pd_dsa_seed_to_local_slots")
def take_the_seed_as_slots(stock_rule: Callable[[], bool]) -> bool:
    """A prefill server sends a draft's first selection as positions, and we attend to slots.

    Remove when SGLang asks the backend which it takes.
    """
    from sglang.srt.runtime_context import get_disagg

    return bool(get_disagg().disaggregation_mode == "decode")


@around("arg_groups.model_overrides.deepseek_v2:_dsa_dcp_overrides", "cfg")
def keep_our_row_layout(resolve: Callable[[Any], dict], cfg: Any) -> dict:
    """Under context parallelism SGLang picks TensorRT-LLM's kernels, which change the fp8 rows.

    Remove when it does so only for its `dsa` backend.
    """
    overrides = resolve(cfg)
    if cfg.attention_backend != SPARSE_MLA_BACKEND:
        return overrides
    return {field: value for field, value in overrides.items() if not field.startswith("dsa_")}


def project_queries_alike(model: Any) -> None:
    """Even in deterministic mode, a batch of up to 16 tokens takes another q_b_proj kernel.

    Remove when that choice asks for the mode, as the one for q_a_proj does.
    """
    for module in model.modules():
        if hasattr(module, "_use_min_latency_q_b_gemm"):
            module._use_min_latency_q_b_gemm = False


def refuse_weight_updates(model: Any) -> None:
    """SGLang gathers the other ranks' query weights once, and an update leaves those copies stale.

    Remove when it gathers them again, or refuses by itself.
    """
    model._derived_weight_cache_error = (
        "twinhull: an update would not reach each rank's copy of the others' query weights; "
        "start with --no-dcp-replicate-q-proj"
    )


SPECULATION_HOOKS = (
    draft_with_our_backend,
    capture_the_drafts_extension,
    draft_one_chain,
    take_the_seed_as_slots,
)
CONTEXT_PARALLEL_HOOKS = (keep_our_row_layout,)
