"""Letting SGLang's own torch operators, its collectives among them, take our platform's tensors."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_plugin.compat.hooks import around

_THEIR_KEY = "PrivateUse1"
_library = torch.library.Library("sglang", "FRAGMENT")  # registrations last as long as it does


@around(
    "utils.custom_op:direct_register_custom_op",
    *("op_name", "op_func", "mutates_args", "fake_impl", "target_lib"),
)
def register_for_our_device(register: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It takes every out-of-tree platform for a PrivateUse1 device, and registers for that alone.

    Remove when it asks the platform for its dispatch key.
    """
    register(*args, **kwargs)
    extend_registered_operators()


def extend_registered_operators() -> None:
    """Also mends the operators that were registered before the hook."""
    from sglang.srt.platforms import current_platform

    key = current_platform.device_type.upper()
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(registered(_THEIR_KEY)) - set(registered(key)):
        if name.startswith("sglang::"):
            kernel = torch.library.get_kernel(name, _THEIR_KEY)
            _library.impl(name, kernel.call_boxed, key, with_keyset=True)


HOOKS = (register_for_our_device,)
