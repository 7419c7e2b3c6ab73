"""When our Jet-Nemotron replaces SGLang's, and which options it takes."""

from functools import cache
from typing import Any

from sglang_plugin import options
from sglang_plugin.compat import jet as compat
from sglang_plugin.compat import jet_lora, window_pool
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.flags import JET_VARIABLE
from shared_ops.models.families import JET_NEMOTRON
from shared_ops.runtime.log import warn_once
from shared_ops.runtime.settings import read_setting

[ARCHITECTURE] = JET_NEMOTRON.architectures
_NAME = JET_NEMOTRON.name
_WAY_OUT = (
    f"{JET_VARIABLE}=off serves SGLang's own model instead, which is slower, attends one key too "
    "far in its window layers, and runs neither in float32 nor on several ranks"
)

# Backends count a window's keys differently; on these two ours is checked to be exact.
_EXACT_BACKENDS = ("triton", "torch_native")

# SGLang's default of 0.8 would save almost nothing. In a pool that fills a GPU, a tenth still holds
# more windows than there are recurrent states.
_WINDOW_POOL_RATIO = 0.1

_ALLOWED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(options.ATTENTION_FIELDS, (None, *_EXACT_BACKENDS)),
    "speculative_algorithm": (None,),
    "quantization": (None, "fp8"),
    "pp_size": (1,),
    "attn_dp_size": (1,),
    "dcp_size": (1,),
    "disaggregation_mode": ("null",),
    "enable_hierarchical_cache": (False,),
    "enable_lmcache": (False,),
    "enable_prefill_cp": (False,),
    "enable_two_batch_overlap": (False,),
    "enable_unified_memory": (False,),
    "enable_linear_replayssm": (False,),
    "enable_deterministic_inference": (False,),
    "rl_on_policy_target": (None,),
    "cpu_offload_gb": (0,),
    "offload_group_size": (-1, 0),
    "mamba_radix_cache_strategy": ("auto", "no_buffer"),
}
_ALLOWED_WITH_LORA: dict[str, tuple[Any, ...]] = {
    "quantization": (None,),
    "lora_backend": ("csgmv", "torch_native"),
}


@cache
def reason_to_keep_sglangs() -> str | None:
    if read_setting(JET_VARIABLE) == "off":
        return f"{JET_VARIABLE} is off"
    if compat.external_package_has(ARCHITECTURE):
        return f"SGLANG_EXTERNAL_MODEL_PACKAGE has its own {ARCHITECTURE}"
    return None


def declare() -> None:
    if reason_to_keep_sglangs():
        return
    from sglang.srt.configs.linear_attn_model_registry import (
        LinearAttnModelSpec,
        register_linear_attn_model,
    )

    from sglang_plugin.jet.config import JetNemotronConfig

    compat.replace_config(JetNemotronConfig)
    register_linear_attn_model(
        LinearAttnModelSpec(
            config_class=JetNemotronConfig,
            backend_class_name="sglang_plugin.jet.backend.JetStateBackend",
            arch_names=[ARCHITECTURE],
        )
    )


def request(server_args: Any) -> str | None:
    architectures = options.architectures(server_args)
    if architectures[:1] != [ARCHITECTURE] or reason_to_keep_sglangs():
        return None
    return f"{_NAME} ({_WAY_OUT})"


def configure(server_args: Any) -> None:
    _choose_attention(server_args)
    try:
        options.refuse_options(server_args, _NAME, _ALLOWED_OPTIONS)
        if server_args.enable_lora or server_args.lora_paths:
            options.refuse_options(server_args, f"{_NAME} with LoRA", _ALLOWED_WITH_LORA)
        _check_config(server_args)
        options.keep_only_decode_graphs(server_args, _NAME)
    except ValueError as refusal:
        raise ValueError(f"{refusal}. {_WAY_OUT}") from None
    args = options.current(server_args)
    if args.swa_full_tokens_ratio is None and args.max_total_tokens is None:
        options.decide(server_args, swa_full_tokens_ratio=_WINDOW_POOL_RATIO)


def _choose_attention(server_args: Any) -> None:
    """Some platforms have filled in a backend of their own, even over the user's."""
    args = options.current(server_args)
    exact = "triton" if args.device == "cuda" else "torch_native"
    for field in options.ATTENTION_FIELDS:
        # `server_args` itself keeps what the user passed.
        asked, filled_in = getattr(server_args, field), getattr(args, field)
        if filled_in not in (None, asked, *_EXACT_BACKENDS):
            chosen = asked or server_args.attention_backend or exact
            warn_once(f"{_NAME} attends with {chosen}: its window is untested on {filled_in}")
            options.decide(server_args, **{field: chosen})
    if args.attention_backend is None:
        options.decide(server_args, attention_backend=exact)


def _check_config(server_args: Any) -> None:
    args, config = options.current(server_args), options.model_config(server_args).hf_config
    faults = JET_NEMOTRON.settle(config)
    if config.sliding_window_size == 1:  # SGLang reads "no earlier keys" as "no window"
        faults.append("window_size=1 (SGLang needs a window_size of at least 2)")
    if faults:
        raise ValueError(f"twinhull: {_NAME} does not support {', '.join(faults)}")
    config.check_tensor_parallel(args.tp_size)


def install() -> str | None:
    if reason := reason_to_keep_sglangs():
        return reason
    from sglang_plugin.jet.model import JetNemotronForCausalLM

    apply_hooks(window_pool.HOOKS + compat.HOOKS)
    if options.may_be_on("enable_lora", "lora_paths"):
        apply_hooks(jet_lora.HOOKS)
    compat.replace_model(JetNemotronForCausalLM)
    return None
