"""Tables and switches that Jet-Nemotron needs, for which vLLM has no public way in."""

from collections.abc import Callable
from typing import Any

from vllm_plugin.compat.patch import Patch


def register_config(config_class: Any) -> None:
    """vLLM's own table wins over the checkpoint's remote code, even with --trust-remote-code."""
    from transformers import AutoConfig
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[config_class.model_type] = config_class


def register_config_check(architecture: str, check: Callable[[Any], None]) -> None:
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    class Check(VerifyAndUpdateConfig):
        verify_and_update_config = staticmethod(check)

    MODELS_CONFIG_MAP[architecture] = Check


def update_in_place(model: Any) -> None:
    """vLLM reloads a layer into zeroed memory, which wipes whatever an update leaves out of it.

    Unquantized layers need no such staging. Remove when a layerwise reload keeps the old values.
    """
    for module in model.modules():
        module._skip_layerwise_reload = True


PATCHES: list[Patch] = []
