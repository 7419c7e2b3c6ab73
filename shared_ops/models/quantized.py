"""Checking a checkpoint whose matrices may be quantised, in a format that we need not know.

A quantised matrix `M.weight` arrives as several tensors `M.*`. Which of them it needs is read from
the parameters that the engine built for it, and from what the other matrices bring.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import torch

from shared_ops.models.checkpoint import Shapes, TensorCheck, check_shape
from shared_ops.runtime.arithmetic import cdiv
from shared_ops.runtime.devices import gpu_of

_VALUES, _SCALES = "weight", "weight_scale"
# An engine may load one spelling into a parameter that has another.
_ROLES = {
    "qweight": _VALUES,
    "weight_packed": _VALUES,
    "scales": _SCALES,
    "weight_scale_inv": _SCALES,
}
# Besides values and scales, packed values mean nothing without these, where the format has them.
_FOR_PACKED = {"weight_scale_2", "weight_global_scale", "qzeros"}
_CACHE_OR_INPUT_SCALE = re.compile(r"[._](q|k|v|kv|prob|input)_(scale|zero_point)$")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def role_of(suffix: str) -> str:
    return _ROLES.get(suffix, suffix)


def _multiplies_e4m3() -> bool:
    """Whether the engines give fp8 weights to the tensor cores as they are, where NaN shows."""
    return torch.cuda.is_available() and gpu_of(torch.device("cuda")).arch >= 90


def refuse_nan_bytes(name: str, tensor: torch.Tensor) -> None:
    """The engines' Marlin kernels would read an e4m3 NaN as a finite number."""
    if tensor.dtype != torch.float8_e4m3fn or not tensor.numel():
        return
    if name.endswith(".weight") and _multiplies_e4m3():  # V3.2's would take a rank over a minute
        return
    # The two NaNs are the largest signed byte and the largest unsigned: 60 times `isnan`'s speed.
    if tensor.view(torch.int8).amax() == 0x7F or tensor.view(torch.uint8).amax() == 0xFF:
        raise ValueError(f"checkpoint tensor {name} holds NaN")


class QuantizedCheck(TensorCheck):
    """`quantization` is the config's `quantization_config`, or empty.

    `is_needed` picks the matrices whose values are read. Another rank's may stay on the disk.
    """

    def __init__(
        self,
        shapes: Shapes,
        unused: Callable[[str], bool],
        quantization: dict,
        is_needed: Callable[[str], bool] = lambda name: True,
    ) -> None:
        super().__init__(shapes, unused)
        self._quantization, self._is_needed = quantization, is_needed
        self._suffixes: dict[str, dict[str, str]] = defaultdict(dict)  # by matrix, then by role
        self._dtypes: dict[str, torch.dtype] = {}  # of each matrix's values
        self._expert_shapes: dict[str, tuple[str, torch.Size]] = {}

    def check(self, name: str, tensor: torch.Tensor) -> None:
        matrix, _, suffix = name.rpartition(".")
        shape = self.shapes.get(f"{matrix}.weight", ())
        if len(shape) != 2 or suffix == "e_score_correction_bias":
            if not _CACHE_OR_INPUT_SCALE.search(name):
                super().check(name, tensor)
            return
        self._suffixes[matrix][role_of(suffix)] = suffix
        if role_of(suffix) == _VALUES:
            self._dtypes[matrix] = tensor.dtype
        block = self._quantization.get("weight_block_size")
        if suffix == "weight" and _holds_one_value_each(tensor.dtype):
            check_shape(name, tensor, shape)
        elif suffix == "weight_scale_inv" and block:
            check_shape(name, tensor, tuple(map(cdiv, shape, block)))
        else:
            self._check_against_other_experts(name, tensor)
        if self._is_needed(f"{matrix}.weight"):
            refuse_nan_bytes(name, tensor)

    def _check_against_other_experts(self, name: str, tensor: torch.Tensor) -> None:
        first, shape = self._expert_shapes.setdefault(_EXPERT.sub("", name), (name, tensor.shape))
        if tensor.shape != shape and max(tensor.numel(), shape.numel()) > 1:
            raise ValueError(
                f"checkpoint tensor {name} has shape {list(tensor.shape)}, "
                f"but {first} has {list(shape)}"
            )

    def require_filled(
        self, names: Iterable[str], parameters: Callable[[str], Collection[str] | None]
    ) -> None:
        """`require`, for any format.

        `parameters` takes a matrix's module and gives the last names of the engine's parameters for
        it, or None where the engine converts whatever arrives.
        """
        spellings = {role: s for roles in self._suffixes.values() for role, s in roles.items()}
        essential = {_VALUES, _SCALES, *spellings}
        if self._quantization.get("activation_scheme") == "static":
            essential.add("input_scale")
        # Otherwise any scale among the parameters is one that the engine computes as it loads.
        is_quantized = bool(self._quantization) or _SCALES in spellings
        needed = []
        for name in names:
            matrix = name.removesuffix(".weight")
            if matrix not in self._dtypes or not is_quantized:
                needed.append(name)
                continue
            dtype, arrived = self._dtypes[matrix], self._suffixes[matrix]
            is_packed, wanted = not _holds_one_value_each(dtype), {}
            if is_packed or dtype.itemsize == 1:
                wanted[_SCALES] = spellings.get(_SCALES, _SCALES)
            if (suffixes := parameters(matrix)) is not None:
                built = {role_of(suffix): suffix for suffix in suffixes}
                self._refuse_dropped_scales(matrix, built)
                roles = essential | _FOR_PACKED if is_packed else essential
                wanted |= {role: built[role] for role in sorted(built.keys() & roles)}
            needed += [
                f"{matrix}.{suffix}" for role, suffix in wanted.items() if role not in arrived
            ]
        self.require(needed)

    def _refuse_dropped_scales(self, matrix: str, built: Collection[str]) -> None:
        if (scales := self._suffixes[matrix].get(_SCALES)) and _SCALES not in built:
            raise ValueError(
                f"the checkpoint has {matrix}.{scales}, but its quantization_config leaves that "
                "module unquantised"
            )


def _holds_one_value_each(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and not str(dtype).endswith("_x2")
