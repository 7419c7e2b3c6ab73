"""Finding a config.json and reading it as people save it.

Nothing here imports torch or transformers, so that an absurd file is refused at once.
"""

import json
import re
import reprlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError
from typing_extensions import TypeAliasType

_MAX_BYTES = 10_000_000
MAX_LAYERS = 512
_MAX_ITEMS = 200_000  # a quantised checkpoint may list every expert's matrices
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# The first type that takes a value wins, which unquotes numbers and makes 64.0 a whole number.
_Value = TypeAliasType(
    "_Value",
    Annotated[
        "StrictBool | Annotated[int, Field(gt=-2**63, lt=2**63)] | float | str"
        " | Annotated[list[_Value], Field(max_length=_MAX_ITEMS)] | dict[str, _Value] | None",
        Field(union_mode="left_to_right"),
    ],
)


def _count(least: int, most: int) -> Any:
    return Field(None, ge=least, le=most, description=f"a whole number from {least} to {most:,}")


def _per_layer() -> Any:
    rule = f"one entry a layer, for at most {MAX_LAYERS:,} layers"
    return Field(None, max_length=MAX_LAYERS, description=rule)


class _Fields(BaseModel):
    """Any fields, with limits on those from which transformers builds lists."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Value]

    model_type: str | None = Field(None, description="a name")
    architectures: list[str] | None = Field(None, description="a list of names")
    quantization_config: dict[str, _Value] | None = Field(None, description="an object")
    vision_config: dict[str, _Value] | None = Field(None, description="an object")
    hidden_size: int | None = _count(8, 2**20)
    num_hidden_layers: int | None = _count(1, MAX_LAYERS)
    num_labels: int | None = _count(0, 100_000)
    index_topk_freq: int | None = _count(0, MAX_LAYERS)
    index_skip_topk_offset: int | None = _count(0, MAX_LAYERS)
    layer_types: list[str] | None = _per_layer()
    layers_block_type: list[str] | None = _per_layer()
    compress_ratios: list[int] | None = _per_layer()
    num_hash_layers: int | None = _count(0, MAX_LAYERS)
    full_attn_idxs: list[int] | None = _per_layer()
    hybrid_override_pattern: str | None = _per_layer()
    mtp_hybrid_override_pattern: str | None = _per_layer()
    index_topk_pattern: str | list[str] | None = _per_layer()


class ConfigFile(NamedTuple):
    path: Path
    source: str | None  # what a server takes for this model, which a loose file does not say
    fields: dict[str, Any]  # the language model's
    wrapper: dict[str, Any]  # those around a nested text_config, or `fields` again


def read_config(model: str) -> ConfigFile:
    """`model` is a config.json, a folder that holds one, or a hub name."""
    path = _locate(model)
    outer, source = _parse(path), _source(model, path)
    if not isinstance(inner := outer.pop("text_config", None), dict):
        fields = _validated(path, outer)
        return ConfigFile(path, source, fields, fields)
    return ConfigFile(path, source, _validated(path, inner), _validated(path, outer))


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
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors, and its HTTP client's
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(
            f"{model} is no folder here, and the hub gave no config: {cause}"
        ) from error


def _source(model: str, path: Path) -> str | None:
    if Path(model).expanduser() not in (path, path.parent):
        return model  # a hub name
    if path.name != "config.json":
        return None
    folder = str(path.parent)
    return f"./{folder}" if folder.startswith("-") else folder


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


def _validated(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    try:
        checked = _Fields.model_validate(fields)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        limited = _Fields.model_fields.get(name)
        rule = limited.description if limited else "of a size that a model could have"
        found = reprlib.repr(fields.get(name))
        raise ValueError(f"{path}: {name} must be {rule}; got {found}") from error
    return {name: value for name, value in checked if name in fields}
