"""Replacing an in-tree model, for which SGLang has only a variable that belongs to the user."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig

from sglang_plugin.compat.hooks import around


def replace_config(config_class: type) -> None:
    """SGLang parses a config with AutoConfig, then again with the class in its own table.

    Remove when SGLang has a function that replaces a config class.
    """
    from sglang.srt.hf_transformers.common import _CONFIG_REGISTRY

    model_type = config_class.model_type  # type: ignore[attr-defined]
    AutoConfig.register(model_type, config_class, exist_ok=True)
    _CONFIG_REGISTRY[model_type] = config_class


def replace_model(model_class: type) -> None:
    """The registry takes only whole packages, through SGLANG_EXTERNAL_MODEL_PACKAGE.

    Remove when it takes a single class.
    """
    from sglang.srt.models.registry import ModelRegistry

    ModelRegistry.models[model_class.__name__] = model_class


def external_package_has(architecture: str) -> bool:
    from sglang.srt.environ import envs

    if not (package := envs.SGLANG_EXTERNAL_MODEL_PACKAGE.get()):
        return False
    from sglang.srt.models.registry import import_model_classes

    return architecture in import_model_classes(package)


def served_dtype(config: Any) -> torch.dtype:
    """A config sizes the state pool without being told the model's dtype.

    Remove when the convolution state follows that dtype by itself.
    """
    from sglang.srt.configs.model_config import _get_and_verify_dtype
    from sglang.srt.runtime_context import get_model

    return _get_and_verify_dtype(config, get_model().dtype)


@around(
    "configs.update_config:adjust_config_with_unaligned_cpu_tp",
    *("model_config", "load_config", "tp_size"),
)
def keep_the_configs_sizes(pad: Callable[..., Any], model_config: Any, *args: Any) -> Any:
    """On a CPU, SGLang rounds heads and MLP widths up in the config, away from the checkpoint's.

    Ours are known to divide among the ranks. Remove when a model can decline the padding.
    """
    return model_config


HOOKS = (keep_the_configs_sizes,)
