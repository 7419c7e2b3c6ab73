"""Reading a hybrid model's config.json as people save it. No code of the model's is ever run."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import CONFIG_MAPPING

from shared_ops.hybrid import HYBRID_FAMILIES, JetNemotronConfig

_MAX_BYTES = 10_000_000
_MAX_LAYERS = 10_000  # config classes build a list of them
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_WORDS = {"true": True, "false": False}
# Read by no sizing, and able to make transformers look for other packages or files.
_IGNORED = ("auto_map", "quantization_config", "transformers_version")


def load_config(model: str) -> SimpleNamespace:
    """The language model's config as `text_config`, beside its wrapper's `mamba_ssm_dtype`."""
    path = _locate(model)
    outer = _parse(path)
    inner = outer.get("text_config")
    fields = {"model_type": outer.get("model_type")} | inner if isinstance(inner, dict) else outer
    stated = (part.get(name) for part in (fields, outer) for name in ("dtype", "torch_dtype"))
    fields = {name: value for name, value in fields.items() if name != "torch_dtype"}
    fields["dtype"] = "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"
    try:
        config = _build(fields)
    except Exception as error:  # config classes raise all kinds, their own included
        raise ValueError(f"{path}: {error}") from error
    return SimpleNamespace(text_config=config, mamba_ssm_dtype=outer.get("mamba_ssm_dtype"))


def _locate(model: str) -> Path:
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            return path / "config.json"
        if path.exists():
            return path
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot read {model}: {error}") from error
    if not _HUB_NAME.fullmatch(model) or path.suffix == ".json":
        raise ValueError(f"{model} is not a file, a folder or a hub name such as owner/model")
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors, and its HTTP client's
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"{model} is no folder here, and the hub gave no config: {cause}"
        ) from error


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is over 10 MB, too large for a config.json")
    try:
        parsed = json.loads(data, object_hook=_special_float)  # given bytes, it reads any BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return parsed


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if set(fields) == {"__float__"} else fields


def _build(fields: dict[str, Any]) -> Any:
    family = fields.get("model_type")
    if family not in HYBRID_FAMILIES:
        raise ValueError(f"model_type must be one of {', '.join(HYBRID_FAMILIES)}; got {family!r}")
    if family == JetNemotronConfig.model_type:
        config_class = JetNemotronConfig
    elif family in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[family]
    else:
        raise ValueError(f"model_type {family} needs a newer transformers")
    types = {field.name: str(field.type) for field in dataclasses.fields(config_class)}
    typed = {
        name: _retyped(value, as_float="float" in types.get(name, ""))
        for name, value in fields.items()
        if name not in _IGNORED and not name.startswith("_")
    }
    layers = typed.get("num_hidden_layers")
    if isinstance(layers, int) and layers > _MAX_LAYERS:
        raise ValueError(f"num_hidden_layers must be at most {_MAX_LAYERS}; got {layers}")
    return config_class(**typed)


def _retyped(value: Any, as_float: bool) -> Any:
    """Quoted numbers and booleans unquoted, and whole numbers in the type that the field takes."""
    if isinstance(value, dict):
        return {name: _retyped(item, as_float=False) for name, item in value.items()}
    if isinstance(value, list):
        return [_retyped(item, as_float) for item in value]
    if isinstance(value, str):
        text = value.strip().lower()
        value = float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text, value)
    if type(value) is int and as_float:
        return float(value)
    return int(value) if type(value) is float and not as_float and value.is_integer() else value
