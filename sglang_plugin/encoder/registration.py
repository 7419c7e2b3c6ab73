"""The encoder attention flag, and the 310P, which needs no flag."""

from typing import Any

from sglang_plugin import options
from sglang_plugin.compat.encoder import PARSER_HOOKS, WORKER_HOOKS, add_vision_backend
from sglang_plugin.compat.hooks import apply_hooks
from sglang_plugin.flags import ENCODER_BACKEND

_FLAG = f"--mm-attention-backend {ENCODER_BACKEND}"


def declare() -> None:
    apply_hooks(PARSER_HOOKS)


def request(server_args: Any) -> str | None:
    args = options.current(server_args)
    if args.mm_attention_backend == ENCODER_BACKEND:
        return _FLAG
    # Only a worker may ask which NPU this is.
    if args.device == "npu" and options.model_config(server_args).is_multimodal:
        return "encoder attention for the Ascend 310P"
    return None


def configure(server_args: Any) -> None:
    options.refuse_untested_devices(server_args, _FLAG)


def install() -> None:
    from sglang_plugin.encoder.attention import TwinhullVisionAttention

    apply_hooks(WORKER_HOOKS)
    add_vision_backend(TwinhullVisionAttention)
