"""How a checkpoint's `quantization_config` stores a matrix, and what that takes on a GPU."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from shared_ops.runtime.arithmetic import cdiv

BLOCK = 128  # the side of an fp8 matrix's blocks, and the least that a rank takes of any format
HALF_BYTES = 2
_MOST_WILDCARDS = 2000  # each is tried on every matrix

UNQUANTIZED, FLOAT32 = "unquantized", "float32"
QUANTIZED = BLOCK_FP8, NVFP4, MXFP4 = "block-fp8", "nvfp4", "mxfp4"
_FP4_GROUPS = {NVFP4: 16, MXFP4: 32}  # the values that share a scale of one byte


class WeightFormat:
    """`left_out` names the modules that stay in 16 bits, their parents, or patterns with `*`."""

    def __init__(self, name: str, left_out: Collection[str] = (), experts: str = "") -> None:
        self.name, self.experts, self._left_out = name, experts or name, frozenset(left_out)
        patterns = [fnmatch.translate(module) for module in self._left_out if "*" in module]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def __str__(self) -> str:
        return self.name if self.experts == self.name else f"{self.name} and {self.experts}"

    def storage_of(self, module: str) -> str:
        lineage = accumulate(module.split("."), "{}.{}".format)
        is_listed = not self._left_out.isdisjoint(lineage) or self._pattern.match(module)
        return UNQUANTIZED if is_listed else self.name


def stored_bytes(storage: str, shape: Sequence[int], on_marlin: bool) -> int:
    """A tensor's values and scales."""
    if storage not in QUANTIZED:
        return prod(shape) * (4 if storage == FLOAT32 else HALF_BYTES)
    rows, columns = shape
    if storage in _FP4_GROUPS:
        return rows * (columns // 2 + columns // _FP4_GROUPS[storage])
    if on_marlin:  # which repeats a block's scale for each row, in 16 bits
        return rows * (columns + HALF_BYTES * cdiv(columns, BLOCK))
    return rows * columns + 4 * cdiv(rows, BLOCK) * cdiv(columns, BLOCK)


def weight_format(section: dict[str, Any]) -> WeightFormat:
    match section:
        case {"quant_method": "fp8", "weight_block_size": [128, 128]}:
            left_out = _names(section, "modules_to_not_convert", "ignored_layers")
            return WeightFormat(BLOCK_FP8, left_out)
        case {"quant_method": "modelopt" | "modelopt_fp4", "quant_algo": "NVFP4"}:
            return WeightFormat(NVFP4, _names(section, "ignore", "exclude_modules"))
        case _ if section:
            keys = ("quant_method", "quant_algo", "weight_block_size")
            found = ", ".join(f"{key}={section[key]}" for key in keys if key in section)
            raise ValueError(
                f"quantization_config ({found or 'no quant_method'}) is not a format that plan "
                "knows: unquantised weights, fp8 in blocks of 128 × 128, and ModelOpt's NVFP4"
            )
    return WeightFormat(UNQUANTIZED)


def _names(section: dict[str, Any], *keys: str) -> list[str]:
    key = next((key for key in keys if section.get(key)), None)
    names = section[key] if key else []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"quantization_config.{key} must be a list of module names")
    if sum(name.count("*") for name in names) > _MOST_WILDCARDS:
        raise ValueError(f"quantization_config.{key} has over {_MOST_WILDCARDS:,} wildcards")
    return names
