"""A config file as transformers would load it. No code of the model's is ever run."""

import dataclasses
import os
import reprlib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, ValidationError, create_model
from transformers import CONFIG_MAPPING, logging

from shared_ops import JetNemotronConfig
from shared_ops.hybrid import HYBRID_FAMILIES
from shared_ops.models.families import FAMILIES, Family, family_of
from shared_ops.runtime.checks import check_choice
from twinhull.config_file import MAX_LAYERS, ConfigFile

# Read by no sizing, and able to make transformers look for other packages or files.
_IGNORED = ("auto_map", "transformers_version", "torch_dtype")
_MOST_SUSPECTS = 128
_MODEL_TYPES = tuple(dict.fromkeys([*(family.model_type for family in FAMILIES), *HYBRID_FAMILIES]))
_PAST_THE_LIMIT = {
    "vllm": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "sglang": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
}


def build_config(file: ConfigFile) -> SimpleNamespace:
    """The language model's config as `text_config`, beside what its wrapper says of dtypes.

    `family` is its entry in twinhull's table, or None for a model that only the engines serve.
    """
    logging.set_verbosity_error()  # its advice on a config is for the model's authors
    family = _served_family(file)
    parts = (file.fields, file.wrapper)
    stated = (part.get(name) for part in parts for name in ("dtype", "torch_dtype"))
    dtype = next((name for name in stated if name), None)
    fields = file.fields | {
        "model_type": family.model_type if family else _model_type(file),
        "dtype": dtype if dtype in ("bfloat16", "float16") else None,
    }
    try:
        config = _build(fields)
        vision = _build_tower(file, fields["model_type"])
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{fault['loc'][0]}: {fault['msg']}; got {fault['input']!r:.80}"
        raise ValueError(f"{file.path}: {cause}") from error
    except Exception as error:  # config classes raise all kinds, their own included
        raise ValueError(f"{file.path}: {_blame(fields)}{error}") from error
    return SimpleNamespace(
        text_config=config,
        vision_config=vision,
        family=family,
        dtype=None,
        mamba_ssm_dtype=file.wrapper.get("mamba_ssm_dtype"),
        quantization_config=file.wrapper.get("quantization_config"),
    )


def settle(model: SimpleNamespace, path: Path) -> None:
    """Completes the config of a served family as the plugins do, and refuses what they would."""
    try:
        faults = model.family.settle(model.text_config)
    except (AttributeError, KeyError, TypeError) as error:  # a field that no config class checks
        raise ValueError(f"{path} has a field of the wrong type: {error}") from error
    if faults:
        raise ValueError(f"{path}: twinhull does not serve {'; '.join(faults)}")


def context_limit(config: Any) -> int:
    """The most tokens that the engines accept in a request."""
    field = "model_max_length"  # which Kimi-Linear states, and the engines prefer
    if getattr(config, field, None) is None:
        field = "max_position_embeddings"
    limit, rope = getattr(config, field, None), getattr(config, "rope_parameters", None) or {}
    if type(limit) is not int or not 0 < limit < 2**31:
        raise ValueError(f"{field} must be a whole number from 1 to {2**31 - 1:,}; got {limit!r}")
    # With YaRN and the other kinds of scaling, the field already holds the stretched length.
    factor = rope.get("factor", 1) if rope.get("rope_type") in ("linear", "dynamic") else 1
    if not isinstance(factor, int | float) or not 1 <= factor < 2**20:
        raise ValueError(f"the rope's factor must be a number from 1; got {factor!r}")
    return int(limit * factor)


def check_context(config: Any, context: int, engine: str) -> None:
    """Refuses a context that the engine would, given the same environment."""
    limit, variable = context_limit(config), _PAST_THE_LIMIT[engine]
    if context > limit and os.environ.get(variable, "").strip().lower() not in ("1", "true"):
        raise ValueError(
            f"--context {context} is past the model's limit of {limit:,} tokens, "
            f"which {engine} keeps to unless {variable}=1 is set"
        )


def _served_family(file: ConfigFile) -> Family | None:
    fields = file.wrapper | file.fields
    name = str(_model_type(file)).removesuffix("_text")
    by_type = (family for family in FAMILIES if family.model_type == name)
    return family_of(SimpleNamespace(**fields)) or next(by_type, None)


def _model_type(file: ConfigFile) -> Any:
    family = file.fields.get("model_type") or file.wrapper.get("model_type")
    return f"{family}_text" if f"{family}_text" in HYBRID_FAMILIES else family


def _build(fields: dict[str, Any]) -> Any:
    family = fields["model_type"]
    check_choice("model_type", family, _MODEL_TYPES)
    if family == JetNemotronConfig.model_type:
        config_class = JetNemotronConfig
    elif family in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[family]
        config_class = config_class.sub_configs.get("text_config", config_class)
    else:
        raise ValueError(f"model_type {family} needs a newer transformers")
    if fields.get("per_layer_config"):
        raise ValueError(
            "per_layer_config gives layers their own sizes, which twinhull cannot size"
        )
    return _instance(config_class, fields)


def _blame(fields: dict[str, Any]) -> str:
    """Names a field without which the config would build: a bare KeyError, say, does not."""
    small = {name: value for name, value in fields.items() if name != "quantization_config"}
    for name in (None, *islice(small, _MOST_SUSPECTS)):
        with suppress(Exception):
            _build({other: value for other, value in small.items() if other != name})
            return f"cannot use {name}={reprlib.repr(small[name])}: " if name else ""
    return ""


def _build_tower(file: ConfigFile, family: Any) -> Any:
    parts = CONFIG_MAPPING[family].sub_configs if family in CONFIG_MAPPING else {}
    if "vision_config" not in parts:
        return None
    tower = _instance(parts["vision_config"], file.wrapper.get("vision_config") or {})
    if not 0 < tower.depth <= MAX_LAYERS:
        raise ValueError(f"vision_config.depth must be from 1 to {MAX_LAYERS}")
    return tower


def _instance(config_class: Any, fields: dict[str, Any]) -> Any:
    # Config classes are strict: 1 is no float to them, and "true" no boolean.
    types: dict[str, Any] = {
        field.name: (field.type, None)
        for field in dataclasses.fields(config_class)
        if "float" in str(field.type) or "bool" in str(field.type)
    }
    schema = create_model(config_class.__name__, __config__=ConfigDict(extra="allow"), **types)
    return config_class(
        **{
            name: value
            for name, value in schema.model_validate(fields)
            if name in fields and name not in _IGNORED and not name.startswith("_")
        }
    )
