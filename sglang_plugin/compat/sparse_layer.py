"""Putting our glue into SGLang's MLA layer. Applied only in workers of our backend."""

from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import apply_hooks, around
from sglang_plugin.flags import SPARSE_MLA_BACKEND

_LAYER = "models.deepseek_common.attention_forward_methods.forward_mla:DeepseekMLAForwardMixin"


@around(
    f"{_LAYER}.forward_absorb_prepare",
    *("self", "positions", "hidden_states", "forward_batch", "zero_allocator"),
    *("llama_4_scaling", "prev_topk_indices"),
)
def prepare_in_one_launch(
    stock: Callable[..., tuple],
    layer: Any,
    positions: Any,
    x: Any,
    batch: Any,
    zero_allocator: Any,
    llama_4_scaling: None,
    last_selection: Any,
) -> tuple:
    """SGLang launches the norm, the product and rope apart, and leaves two more to the backend.

    Remove when a backend can take the projections' results.
    """
    from sglang_plugin.sparse_mla.layer import queries_and_selection

    return *queries_and_selection(layer, x, batch, last_selection), batch, zero_allocator


@around(
    f"{_LAYER}.forward_absorb_core",
    *("self", "q_pe", "k_pe", "q_nope_out", "k_nope", "forward_batch", "zero_allocator"),
    *("positions", "topk_indices", "llama_4_scaling", "fusion_plan", "attention_output_gate"),
)
def attend_with_whole_queries(
    stock: Callable[..., Any], layer: Any, q: Any, selection: Any, batch: Any, zero_allocator: Any
) -> Any:
    """It takes what the hook above gives, and hands the backend no parts to join or to cache.

    Remove when that hook goes.
    """
    absent = dict.fromkeys(("q_pe", "k_pe", "k_nope", "positions", "llama_4_scaling"))
    given = {"forward_batch": batch, "zero_allocator": zero_allocator, "topk_indices": selection}
    return stock(layer, q_nope_out=q, **given, **absent)


@around(
    "models.deepseek_common.deepseek_weight_loader:DeepseekV2WeightLoaderMixin.post_load_weights",
    *("self", "is_nextn", "weight_names"),
)
def absorb_in_the_models_dtype(
    derive: Callable[..., None], model: Any, *args: Any, **kwargs: Any
) -> None:
    """SGLang leaves a quantised kv_b_proj's parts in fp8 or bfloat16, whatever the queries are.

    Remove when a backend can name their dtype.
    """
    from sglang.srt.environ import envs

    from sglang_plugin.sparse_mla.layer import sparse_layers, widen_absorbed

    with envs.SGLANG_USE_DEEPGEMM_BMM.override(False):
        derive(model, *args, **kwargs)
    for layer in sparse_layers(model):
        widen_absorbed(layer)


HOOKS = (prepare_in_one_launch, attend_with_whole_queries, absorb_in_the_models_dtype)


def use_our_glue() -> None:
    """Only the backends in a list of SGLang's get their queries as given, or may return an lse.

    Remove that entry when a backend can declare it.
    """
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS

    apply_hooks(HOOKS)
    FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(SPARSE_MLA_BACKEND)
