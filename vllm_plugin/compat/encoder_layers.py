"""Building our encoder attention where a model asks for vLLM's. Also on 0.23 to 0.26."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm_plugin.compat.patch import Patch
from vllm_plugin.encoder.choice import choose_override

# By name, as in vLLM's registry: importing Whisper's would load its model in every process.
_STOCK_LAYERS = ("MMEncoderAttention", "WhisperEncoderAttention")


@cache
def _subclass_of_both(override: type, stock: type) -> type:
    """Python runs `__init__` only on an instance of the class that was called."""
    if issubclass(override, stock):
        return override
    return type(f"Twinhull{stock.__name__}", (override, stock), {"__module__": __name__})


def _substitute_layers(new: Callable[..., Any]) -> Callable[..., Any]:
    def substitute(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__ in _STOCK_LAYERS and (override := choose_override()):
            cls = _subclass_of_both(override, cls)
        return new(cls, *args, **kwargs)

    return substitute


SUBSTITUTE_LAYERS = Patch(
    target="vllm.model_executor.custom_op:CustomOp.__new__",
    parameters=("cls", "args", "kwargs"),
    replace=_substitute_layers,
    reason=(
        "`register_oot` takes one class for a name and asserts at a second. vllm-ascend registers "
        "its own after general plugins load, and only a worker may ask which chip it has."
    ),
    removable_when="A general plugin can outrank a platform's layer, lazily.",
)
PATCHES = [SUBSTITUTE_LAYERS]
