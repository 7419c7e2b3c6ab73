"""Adding a vision attention backend, for which SGLang has no interface."""

import argparse
from collections.abc import Callable
from typing import Any

from sglang_plugin.compat.hooks import around
from sglang_plugin.flags import ENCODER_BACKEND


@around("server_args:ServerArgs.add_cli_args", "parser")
def accept_the_flag(add_cli_args: Callable[..., None], parser: argparse.ArgumentParser) -> None:
    """The choices of --mm-attention-backend are a literal list.

    Remove when SGLang has an adder for them, as it has for --attention-backend.
    """
    add_cli_args(parser)
    action = parser._option_string_actions["--mm-attention-backend"]
    action.choices = [*(action.choices or ()), ENCODER_BACKEND]


@around(
    "layers.attention.vision:VisionAttention._determine_attention_backend", "self", "passed_backend"
)
def serve_the_310p(determine: Callable[..., str], *args: Any) -> str:
    """SGLang's Ascend backend calls a fused operator that the 310P does not have.

    Remove when SGLang supports that chip.
    """
    from shared_ops.encoder.ascend_device import is_ascend_310p

    backend = determine(*args)
    return ENCODER_BACKEND if backend == "ascend_attn" and is_ascend_310p() else backend


def add_vision_backend(backend: type) -> None:
    """Two module-level tables choose the class, and whether it gets Q, K and V without a copy.

    Remove when SGLang has a function that registers a vision backend.
    """
    from sglang.srt.layers.attention import vision

    vision.QKV_BACKEND_IMPL[ENCODER_BACKEND] = backend
    vision.STRIDED_QKV_BACKENDS |= {ENCODER_BACKEND}


PARSER_HOOKS = (accept_the_flag,)
WORKER_HOOKS = (serve_the_310p,)
