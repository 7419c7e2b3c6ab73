"""DeepSeek V4's `Glue` for the sparse MLA flag: what it accepts, and what it puts in place."""

import json
from typing import Any

from sglang.srt.arg_groups.model_overrides.deepseek_v4 import (
    DSV4_DEFAULT_SWA_FULL_TOKENS_RATIO,
    DSV4_PAGE_SIZE,
)
from sglang.srt.environ import envs

from sglang_plugin import options
from sglang_plugin.compat import jet
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.v4 import FRONTEND_HOOKS, LAUNCHER_HOOKS, WORKER_HOOKS
from sglang_plugin.experts import registration as experts
from sglang_plugin.sparse_mla.allowed import Allowed
from shared_ops.models.families import DEEPSEEK_V4

_NAME = DEEPSEEK_V4.name

_ALLOWED_OPTIONS: Allowed = {
    **experts.ALLOWED_OPTIONS,
    # SGLang's own kernels, and other forms of its pool.
    "page_size": (DSV4_PAGE_SIZE,),
    "dsv4_attn_backend": ("auto",),
    "dsv4_prefill_backend": ("auto",),
    "enable_deepseek_v4_fp4_indexer": (False,),
    "enable_decoder_swa_bounded_replay": (None, False),
    "enable_page_major_kv_layout": (False,),
    "disable_hybrid_swa_memory": (False,),
    "prefill_only_disable_kv_cache": (False,),
    # SGLang's own model brings these.
    "attn_dp_size": (None, 1),
    "attn_cp_size": (1,),
    "moe_dp_size": (1,),
    "dwdp_size": (1,),
    "enable_eplb": (False,),
    "ep_num_redundant_experts": (0,),
    "init_expert_location": ("trivial",),
    "expert_distribution_recorder_mode": (None,),
    "enable_return_routed_experts": (False,),
    "enable_return_aux_hidden_states": (False,),
    "enable_single_batch_overlap": (False,),
    "enable_layernorm_sp": (False,),
    "enable_attn_tp_input_scattered": (False,),
    "enable_torch_compile": (False,),
    "enable_mis": (False,),
    "enable_mixed_chunk": (False,),
    "training_free_loop": (None,),
    "cpu_offload_gb": (0,),
    "offload_group_size": (-1, 0),
}
# Each changes the pool's layout from what the backend reads.
_POOL_VARIABLES = {
    "SGLANG_DSV4_KV_LAYOUT": "v4",
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE": "float32",
    "SGLANG_OPT_USE_ONLINE_COMPRESS": False,
    "SGLANG_OPT_SM120_DIRECT_SWA_KV": False,
}
# SGLang reads the config with V3's class, which has other defaults and moves `rope_theta`.
_V4_DEFAULTS = {"routed_scaling_factor": 1.5, "num_experts_per_tok": 6, "rope_theta": 10000}


def stock_needs_deep_gemm(arch: int) -> bool:
    return arch < 120  # from there on it is in TileLang


def configure(server_args: Any) -> Allowed:
    args, model = options.current(server_args), options.model_config(server_args)
    _restore_fields(server_args, model.hf_config)
    faults = [name for name, value in _POOL_VARIABLES.items() if getattr(envs, name).get() != value]
    if model.quantization != model.hf_quant_config.get("quant_method"):
        faults.append(f"--quantization {model.quantization}")
    if (groups := model.hf_config.o_groups) % args.tp_size:
        faults.append(f"--tp-size {args.tp_size} (it must divide o_groups, which is {groups})")
    if faults:
        raise ValueError(f"twinhull: {_NAME} does not support {', '.join(faults)}")
    _size_the_pool(server_args)
    apply_hooks(LAUNCHER_HOOKS)
    return _ALLOWED_OPTIONS


def _size_the_pool(server_args: Any) -> None:
    """SGLang gives the windows a tenth of the tokens, which in a small pool holds no prefill."""
    args = options.current(server_args)
    options.decide(server_args, page_size=args.page_size or DSV4_PAGE_SIZE)
    if args.swa_full_tokens_ratio is not None:
        return
    share = DSV4_DEFAULT_SWA_FULL_TOKENS_RATIO
    if tokens := args.max_total_tokens:
        chunk = args.chunked_prefill_size if (args.chunked_prefill_size or 0) > 0 else tokens
        needed = 2 * chunk + 4 * DSV4_PAGE_SIZE  # two chunks in flight, and the pages around them
        share = max(share, min(needed / tokens, 1.0))
    options.decide(server_args, swa_full_tokens_ratio=share)


def _restore_fields(server_args: Any, config: Any) -> None:
    args = options.current(server_args)
    stored, _ = config.get_config_dict(args.model_path, revision=args.revision)
    overrides = json.loads(args.json_model_override_args)
    asked = json.loads(server_args.json_model_override_args)  # as the user passed them
    for field, value in _V4_DEFAULTS.items():
        overrides[field] = (stored | asked).get(field, value)
        setattr(config, field, overrides[field])
    options.decide(server_args, json_model_override_args=json.dumps(overrides))


def install_frontend() -> None:
    apply_hooks(FRONTEND_HOOKS)


def install() -> None:
    from sglang_plugin.v4.model import DeepseekV4ForCausalLM

    apply_hooks(LAUNCHER_HOOKS + WORKER_HOOKS + jet.HOOKS)
    jet.replace_model(DeepseekV4ForCausalLM)


def create_backend(runner: Any) -> Any:
    from sglang_plugin.v4.backend import V4Backend

    return V4Backend(runner)
