"""How a checkpoint's `quantization_config` stores a matrix, and what that takes on a GPU."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from shared_ops.runtime.arithmetic import cdiv

BLOCK = 128  # the side of an fp8 matrix's blocks, and the least that a rank takes of any format
_NVFP4_GROUP = 16
_FIRST_FP8_ARCH = 89
_MOST_WILDCARDS = 2000  # each is tried on every matrix

UNQUANTIZED, BLOCK_FP8, NVFP4 = "unquantized", "block-fp8", "nvfp4"


class WeightFormat:
    """`left_out` names the modules that stay in 16 bits, their parents, or patterns with `*`."""

    def __init__(self, name: str, left_out: Collection[str] = ()) -> None:
        self.name, self._left_out = name, frozenset(left_out)
        patterns = [fnmatch.translate(module) for module in self._left_out if "*" in module]
        self._pattern = re.compile("|".join(patterns) or "(?!)")

    def covers(self, module: str) -> bool:
        lineage = accumulate(module.split("."), "{}.{}".format)
        is_listed = not self._left_out.isdisjoint(lineage) or self._pattern.match(module)
        return self.name != UNQUANTIZED and not is_listed

    def matrix_bytes(self, shape: Sequence[int], arch: int) -> int:
        """The values and scales of a matrix that the format covers."""
        rows, columns = shape
        if self.name == NVFP4:
            return rows * (columns // 2 + columns // _NVFP4_GROUP)
        if arch < _FIRST_FP8_ARCH:  # Marlin repeats a block's scale for each row, in 16 bits
            return rows * (columns + 2 * cdiv(columns, BLOCK))
        return rows * columns + 4 * cdiv(rows, BLOCK) * cdiv(columns, BLOCK)

    def refusal(self, engine: str, arch: int) -> str | None:
        if self.name == BLOCK_FP8 and engine == "sglang" and arch < _FIRST_FP8_ARCH:
            return f"SGLang cannot run block-fp8 experts below sm{_FIRST_FP8_ARCH}"
        return None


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
