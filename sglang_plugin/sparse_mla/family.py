"""The `Glue` of DeepSeek V3.2 and GLM-5: the serving features that they take, and with what."""

from typing import Any

from sglang_plugin import options
from sglang_plugin.compat import lora, pages, sparse_features, sparse_layer, sparse_mla
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.flags import SPARSE_MLA_BACKEND
from sglang_plugin.platforms.registration import active_device
from sglang_plugin.sparse_mla import speculation
from sglang_plugin.sparse_mla.allowed import Allowed
from shared_ops.runtime.settings import trusts_pages

_FLAG = f"--attention-backend {SPARSE_MLA_BACKEND}"

# Each feature's field, and its values when it is off.
_OFF: Allowed = {
    "speculative_algorithm": (None,),
    "enable_hierarchical_cache": (False,),
    "disaggregation_mode": ("null",),
    "enable_deterministic_inference": (False,),
    "dcp_size": (1,),
    "enable_lora": (None, False),
    "lora_paths": (None, []),
    "attn_dp_size": (None, 1),
    "pp_size": (1,),
}
_LORA = ("enable_lora", "lora_paths")
_NOT_WITH = {
    "speculative_algorithm": ("pp_size",),
    "dcp_size": (
        *("attn_dp_size", "enable_hierarchical_cache", "disaggregation_mode"),
        *("enable_deterministic_inference", *_LORA),
    ),
    **dict.fromkeys(_LORA, ("attn_dp_size", "enable_deterministic_inference")),
}
# These call kernels or streams that only SGLang's own CUDA platform has.
NEED_STOCK_PLATFORM: tuple[str, ...] = (
    *("speculative_algorithm", "enable_hierarchical_cache", "disaggregation_mode"),
    *("enable_deterministic_inference", "dcp_size"),
)
# Only the ways that carry a page's index keys along with its rows.
_MOVING_PAGES: Allowed = {
    "hicache_storage_backend": (None, *pages.NAMED_STORES, "hf3fs"),
    "disaggregation_transfer_backend": ("mooncake", "mooncake_tcp", "nixl", "fake"),
    "disaggregation_decode_enable_offload_kvcache": (False,),
    "disaggregation_decode_host_receive_threshold": (1.0,),
    "disaggregation_decode_retraction_backup": (None, "cpu_tensor"),
    "enable_pd_role_switch": (False,),
}


def stock_needs_deep_gemm(arch: int) -> bool:
    from sglang.srt.environ import envs

    return not envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get()


def configure(server_args: Any) -> Allowed:
    args = options.current(server_args)
    if active_device():
        _refuse(server_args, "on the twinhull platform", NEED_STOCK_PLATFORM)
    for field, others in _NOT_WITH.items():
        if getattr(args, field) not in _OFF[field]:
            _refuse(server_args, f"with --{field.replace('_', '-')}", others)
    if args.lora_target_modules:
        from sglang_plugin.sparse_mla.adapters import check_targets

        check_targets(args.lora_target_modules, args.device)
    if args.hicache_storage_backend == "hf3fs" and not trusts_pages():
        raise ValueError(
            f"twinhull: {_FLAG} does not support --hicache-storage-backend hf3fs (its keys do not "
            "name a page's format: set TWINHULL_TRUST_PAGES=on if the store holds no other)"
        )
    if args.dcp_size > 1:
        apply_hooks(sparse_features.CONTEXT_PARALLEL_HOOKS)
    if args.enable_deterministic_inference:
        _declare_deterministic()
    as_given: Allowed = {field: (getattr(args, field),) for field in _OFF}
    return as_given | _MOVING_PAGES | speculation.configure(server_args)


def _refuse(server_args: Any, where: str, fields: tuple[str, ...]) -> None:
    options.refuse_options(server_args, f"{_FLAG} {where}", {name: _OFF[name] for name in fields})


def _declare_deterministic() -> None:
    from sglang.srt.arg_groups import choices

    choices.add_deterministic_attention_backend_choices([SPARSE_MLA_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([SPARSE_MLA_BACKEND])


def install() -> None:
    from sglang_plugin.sparse_mla.model import check_the_models

    apply_hooks(sparse_mla.WORKER_HOOKS)
    sparse_layer.use_our_glue()
    check_the_models()
    if options.may_be_on("speculative_algorithm"):
        apply_hooks(sparse_features.SPECULATION_HOOKS)
    if options.may_be_on(*_LORA):
        apply_hooks(lora.SPARSE_HOOKS)
    if options.may_be_on("enable_hierarchical_cache") and not trusts_pages():
        apply_hooks(pages.STORE_HOOKS)
    if options.may_be_on("disaggregation_mode") and not trusts_pages():
        apply_hooks(pages.PEER_HOOKS)


def create_backend(runner: Any) -> Any:
    if runner.token_to_kv_pool.rows_are_dcp_collapsed:  # never the MTP layer's
        from sglang_plugin.sparse_mla.context_parallel import ContextParallelBackend

        return ContextParallelBackend(runner)
    from sglang_plugin.sparse_mla.backend import SparseMlaBackend

    return SparseMlaBackend(runner)
