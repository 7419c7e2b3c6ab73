"""When our Jet-Nemotron replaces SGLang's, and which options it takes."""

from functools import cache
from typing import Any

from sglang_plugin import options
from sglang_plugin.compat import window_pool
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.compat.jet import external_package_has, replace_config, replace_model
from sglang_plugin.flags import JET_VARIABLE
from shared_ops.runtime.settings import read_choice

ARCHITECTURE = "JetNemotronForCausalLM"
_NAME = "Jet-Nemotron"

# Backends count a window's keys differently; on these two ours is checked to be exact.
_EXACT_BACKENDS = ("triton", "torch_native")

# SGLang's default of 0.8 would save almost nothing. In a pool that fills a GPU, a tenth still holds
# more windows than there are recurrent states.
_WINDOW_POOL_RATIO = 0.1

_ALLOWED_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(options.ATTENTION_FIELDS, (None, *_EXACT_BACKENDS)),
    "speculative_algorithm": (None,),
    "quantization": (None,),
    "pp_size": (1,),
    "attn_dp_size": (1,),
    "dcp_size": (1,),
    "enable_prefill_cp": (False,),
    "enable_two_batch_overlap": (False,),
    "enable_unified_memory": (False,),
    "enable_linear_replayssm": (False,),
    "enable_deterministic_inference": (False,),
    "enable_lora": (None, False),
    "mamba_radix_cache_strategy": ("auto", "no_buffer"),
}


@cache
def reason_to_keep_sglangs() -> str | None:
    if read_choice(JET_VARIABLE, ("on", "off"), "on") == "off":
        return f"{JET_VARIABLE} is off"
    if external_package_has(ARCHITECTURE):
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

    replace_config(JetNemotronConfig)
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
    return f"{_NAME} ({JET_VARIABLE}=off restores SGLang's own)"


def configure(server_args: Any) -> None:
    options.refuse_options(server_args, _NAME, _ALLOWED_OPTIONS)
    args = options.current(server_args)
    config = options.model_config(server_args).hf_config
    config.check_tensor_parallel(args.tp_size)
    if config.sliding_window_size == 1:  # SGLang reads "no earlier keys" as "no window"
        raise ValueError(f"twinhull: {_NAME} on SGLang needs a window_size of at least 2")
    if args.swa_full_tokens_ratio is None and args.max_total_tokens is None:
        options.decide(server_args, swa_full_tokens_ratio=_WINDOW_POOL_RATIO)
    if args.attention_backend is None:
        has_triton = args.device in ("cuda", "xpu")
        options.decide(server_args, attention_backend="triton" if has_triton else "torch_native")
    options.keep_only_decode_graphs(server_args, _NAME)


def install() -> str | None:
    if reason := reason_to_keep_sglangs():
        return reason
    from sglang_plugin.jet.model import JetNemotronForCausalLM

    apply_hooks(window_pool.HOOKS)
    replace_model(JetNemotronForCausalLM)
    return None
