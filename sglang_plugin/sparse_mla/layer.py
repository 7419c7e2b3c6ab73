"""From the projections of SGLang's MLA layer to its attention: one launch of glue for each cache.

Each `layer` is a `DeepseekV2AttentionMLA`, which GLM-5 and GLM-5.3-Flash are built from too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.layer_boundary import get_attn_tp_context
from sglang.srt.lora.utils import kv_b_lora_correction
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner import get_is_capture_mode
from sglang.srt.runtime_context import get_parallel, process_model_config


def queries_and_selection(
    layer: Any, x: torch.Tensor, batch: Any, last_selection: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Also caches the batch's rows and index keys."""
    latents = get_attn_tp_context().fetch_qkv_latent()
    q_latent = layer.q_a_layernorm(latents[:, : layer.q_lora_rank])
    # With --dcp-replicate-q-proj, a rank projects the heads of all that share the rows.
    is_replicated = layer.is_dcp_q_replicate_phase(batch) and layer.w_kc_qrep is not None
    rows = latents[:, layer.q_lora_rank :]
    queries = partial(_queries, layer, q_latent, rows, batch, is_replicated)
    if layer.should_run_indexer(last_selection):
        select = partial(layer.run_mla_indexer, x, q_latent, batch.positions, batch)
        is_forked = get_is_capture_mode() and batch.forward_mode.is_decode()
        selection, (projected, q) = _side_by_side(
            select, queries, layer.alt_stream if is_forked else None
        )
    else:
        selection, (projected, q) = last_selection, queries()
    _add_adapters(layer, projected, q)
    if layer.is_dcp_mla_decode_phase(batch) and not is_replicated:
        q = get_parallel().dcp_group.all_gather(q, dim=1)
    return q, selection


def _queries(
    layer: Any, q_latent: torch.Tensor, rows: torch.Tensor, batch: Any, is_replicated: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """As projected, and as attention takes them."""
    if is_replicated:
        q, key_weights = layer.q_b_proj_replicated_forward(q_latent), layer.w_kc_qrep
    else:
        q, key_weights = layer.q_b_proj_forward(q_latent), layer.w_kc
    if batch.forward_mode.is_idle():  # another rank's padding, which attends to nothing
        return q, q.new_empty((*q.shape[:2], rows.shape[1]))
    backend = get_attn_backend()
    backend = getattr(backend, "full_attn_backend", backend)  # of a hybrid model
    cache, slots = backend.latent_cache(layer.layer_id), backend.own_slots(batch)
    return q, backend.attention.prepare(layer, q, key_weights, rows, batch.positions, cache, slots)


def _side_by_side(
    first: Callable[[], Any], second: Callable[[], Any], stream: torch.cuda.Stream | None
) -> tuple[Any, Any]:
    """A decode step's kernels leave most of the GPU idle, and a fork is free in a graph."""
    if stream is None:
        return first(), second()
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    one = first()  # a replay goes on in the stream of the branch that was captured first
    with torch.cuda.stream(stream):
        other = second()
    current.wait_stream(stream)
    return one, other


def _add_adapters(layer: Any, projected: torch.Tensor, q: torch.Tensor) -> None:
    """Those on `kv_b_proj`, in SGLang's kernels."""
    if not (kind := kv_b_lora_correction(layer)):
        return
    before, after = projected[..., : layer.qk_nope_head_dim], q[..., : layer.kv_lora_rank]
    if kind == "v2":
        from sglang.srt.lora.dense.mla_correction import apply_correction, prepare_q_correction

        apply_correction(prepare_q_correction(layer, before), after)
    else:
        from sglang.srt.lora.deepseek_mla_correction import apply_q_correction

        apply_q_correction(layer, before, after)


def sparse_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if getattr(module, "w_kc", None) is not None]


def widen_absorbed(layer: Any) -> None:
    """Leaves both parts of `kv_b_proj` in the model's dtype, with no scale.

    A later load copies into the same tensors, and sets `w_scale` again if the values need one.
    """
    dtype, scale = process_model_config().dtype, layer.w_scale
    layer.w_kc, layer.w_vc = layer.w_kc.to(dtype).contiguous(), layer.w_vc.to(dtype)
    if isinstance(scale, torch.Tensor):
        layer.w_kc.mul_(scale)
        layer.w_vc.mul_(scale)
    layer.w_scale = 1.0
