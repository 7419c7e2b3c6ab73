"""What stands between a DeepSeek V4 checkpoint and either engine's parameters."""

from collections.abc import Iterator
from typing import Any

import torch

from shared_ops import dequantize_weight
from shared_ops.models.checkpoint import Shapes, TensorCheck, Tensors
from shared_ops.models.quantized import refuse_nan_bytes
from shared_ops.models.v4.config import FP8_BLOCK
from shared_ops.models.v4.tensors import BLOCK_FP8, EMBEDDING, ROUTED_EXPERT, checkpoint_shapes
from shared_ops.runtime.arithmetic import cdiv

_MXFP4_GROUP = 32
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int64, torch.int32)
_E4M3 = (torch.float8_e4m3fn,)
_PACKED = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_BLOCK_SCALES = (torch.float8_e8m0fnu, torch.float32)
_GROUP_SCALES = (torch.float8_e8m0fnu, torch.uint8)
_WO_A = ".wo_a."


class CheckedLoad:
    """Checks each load of one rank's model, and hands its tensors on under the released names.

    Block scales arrive as float32, MXFP4 values and scales as uint8, and `wo_a` dequantised.

    Args:
        config: a settled config.
        layers: the pipeline stage's. Tensors that other stages hold are checked and dropped.
        expert_dtype: "fp4" or "fp8" for a quantised checkpoint, or None.
    """

    def __init__(self, config: Any, layers: range, expert_dtype: str | None) -> None:
        self.whole = True  # whether the next load must fill the model, or only updates it
        self._config, self._layers, self._expert_dtype = config, layers, expert_dtype

    def __call__(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the tensors to load. Raises at a wrong one, and at the end for missing ones."""
        whole, check = self.whole, _StoredCheck(self._config, self._expert_dtype)
        own = (named for named in check.each(tensors) if self._is_on_stage(named[0]))
        yield from _with_plain_wo_a((name, self._as_loaded(name, x)) for name, x in own)
        if whole:
            check.require(filter(self._is_needed, check.shapes))

    def _as_loaded(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        refuse_nan_bytes(name, tensor)
        if self._expert_dtype == "fp4" and ROUTED_EXPERT.fullmatch(name):
            return tensor.view(torch.uint8)
        return tensor.float() if name.endswith(".scale") else tensor

    def _is_on_stage(self, name: str) -> bool:
        if name.startswith("layers."):
            return int(name.split(".")[1]) in self._layers
        if name == EMBEDDING:
            return self._layers.start == 0
        return self._layers.stop == self._config.num_hidden_layers

    def _is_needed(self, name: str) -> bool:
        """A `wo_a` in 16 bits has no scale."""
        return self._is_on_stage(name) and not name.endswith(f"{_WO_A}scale")


class _StoredCheck(TensorCheck):
    """Knows each tensor's dtype too, since a copy into a parameter would convert it silently."""

    def __init__(self, config: Any, expert_dtype: str | None) -> None:
        self._config, self._expert_dtype = config, expert_dtype
        self._dtypes: dict[str, tuple[torch.dtype, ...]] = {}
        shapes: Shapes = {}
        for name, shape in checkpoint_shapes(config).items():
            for stored, stored_shape, dtypes in self._stored_as(name, shape):
                shapes[stored], self._dtypes[stored] = stored_shape, dtypes
        super().__init__(shapes, self._is_unused)

    def _stored_as(
        self, name: str, shape: tuple[int, ...]
    ) -> Iterator[tuple[str, tuple[int, ...], tuple[torch.dtype, ...]]]:
        scale, is_expert = name.removesuffix("weight") + "scale", ROUTED_EXPERT.fullmatch(name)
        if is_expert and self._expert_dtype == "fp4":
            yield name, (shape[0], shape[1] // 2), _PACKED
            yield scale, (shape[0], shape[1] // _MXFP4_GROUP), _GROUP_SCALES
        elif self._expert_dtype and (is_expert or BLOCK_FP8.fullmatch(name)):
            yield name, shape, _E4M3 + _FLOATS if _WO_A in name else _E4M3
            yield scale, tuple(cdiv(size, FP8_BLOCK) for size in shape), _BLOCK_SCALES
        else:
            yield name, shape, _INTEGERS if name.endswith("tid2eid") else _FLOATS

    def _is_unused(self, name: str) -> bool:
        """The MTP layer, and the layers that an override of their number cuts off."""
        module, _, rest = name.partition(".")
        layer = rest.partition(".")[0]
        is_layer = module == "layers" and layer.isdigit()
        return module == "mtp" or (is_layer and int(layer) >= self._config.num_hidden_layers)

    def check(self, name: str, tensor: torch.Tensor) -> None:
        if name in self._dtypes and tensor.dtype not in self._dtypes[name]:
            is_expert = self._expert_dtype and ROUTED_EXPERT.fullmatch(name)
            source = f"expert_dtype={self._expert_dtype!r}" if is_expert else "the config"
            raise ValueError(
                f"checkpoint tensor {name} is {tensor.dtype}, "
                f"but {source} needs {self._dtypes[name][0]}"
            )
        super().check(name, tensor)
        experts = self._config.n_routed_experts
        if name.endswith("tid2eid") and not 0 <= tensor.min() <= tensor.max() < experts:
            raise ValueError(f"checkpoint tensor {name} names experts outside 0 to {experts - 1}")


def _with_plain_wo_a(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """`wo_a` is one product for each group of heads, which no fp8 kernel below sm90 takes."""
    waiting: dict[str, torch.Tensor] = {}
    for name, tensor in tensors:
        matrix, _, part = name.rpartition(".")
        if _WO_A not in name or (part == "weight" and tensor.dtype in _FLOATS):
            yield name, tensor
            continue
        waiting[name] = tensor.clone()  # a streaming loader reuses its buffer
        if f"{matrix}.weight" in waiting and f"{matrix}.scale" in waiting:
            values, scales = waiting.pop(f"{matrix}.weight"), waiting.pop(f"{matrix}.scale")
            yield f"{matrix}.weight", dequantize_weight(values, scales, "fp8_block")
    if waiting:
        raise ValueError(
            f"the checkpoint has {', '.join(waiting)}, but wo_a needs e4m3 values and their "
            "scale together"
        )
