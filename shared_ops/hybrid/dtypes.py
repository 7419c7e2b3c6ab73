"""Which dtypes a recurrent state is kept in."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from shared_ops.runtime.log import warn_once

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Mamba2StateDType:
    """The dtypes of the convolution's window, `conv`, and of the recurrent state, `temporal`."""

    conv: torch.dtype
    temporal: torch.dtype


def mamba2_state_dtype(
    config: Any = None, *, model_dtype: torch.dtype = torch.bfloat16
) -> Mamba2StateDType:
    """The dtypes that the environment or the config asks for.

    Args:
        config: a config, whose `mamba_ssm_dtype` replaces the temporal state's float32.
        model_dtype: the convolution's dtype, unless `SGLANG_MAMBA_CONV_DTYPE` is set.
    """
    text_config = getattr(config, "text_config", None)
    temporal = _first_valid(
        _variable("SGLANG_MAMBA_SSM_DTYPE"),
        ("text_config.mamba_ssm_dtype", _configured(text_config)),
        ("mamba_ssm_dtype", _configured(config)),
    )
    conv = _first_valid(_variable("SGLANG_MAMBA_CONV_DTYPE"))
    return Mamba2StateDType(conv=conv or model_dtype, temporal=temporal or torch.float32)


def _variable(name: str) -> tuple[str, str | None]:
    return name, os.environ.get(name) or None


def _configured(config: Any) -> Any:
    # A config class that expects no text_config keeps it as a plain dict.
    if isinstance(config, dict):
        return config.get("mamba_ssm_dtype")
    return getattr(config, "mamba_ssm_dtype", None)


def _first_valid(*sources: tuple[str, Any]) -> torch.dtype | None:
    for source, value in sources:
        if isinstance(value, str) and value in _DTYPES:
            return _DTYPES[value]
        if value is not None:
            warn_once(f"ignoring {source}={value!r}: it must be one of {', '.join(_DTYPES)}")
    return None
