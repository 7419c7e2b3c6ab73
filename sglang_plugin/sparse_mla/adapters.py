"""Which LoRA adapters DeepSeek V3.2 and GLM-5 take: those on their attention and indexers."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from shared_ops.models.checkpoint import check_shape
from shared_ops.models.sparse.tensors import checkpoint_shapes

_STACKED = ("q_a_proj", "kv_a_proj_with_mqa")  # one layer in SGLang
_MODULES = (*_STACKED, "q_b_proj", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(model\.layers\.\d+\..+)\.lora_([AB])\.weight")


def check_targets(targets: Collection[str], device: str) -> None:
    """The `target_modules` of an adapter, or of the server."""
    # SGLang corrects the absorbed kv_b_proj in Triton kernels, whichever its LoRA backend.
    modules = [name for name in _MODULES if name != "kv_b_proj" or has_triton(device)]
    names = [targets] if isinstance(targets, str) else sorted(targets)
    if refused := [name for name in names if name.rpartition(".")[2] not in modules]:
        raise ValueError(
            f"twinhull: LoRA cannot target {', '.join(refused)} here (use {', '.join(modules)})"
        )


def has_triton(device: str) -> bool:
    from triton import knobs

    return device != "cpu" or knobs.runtime.interpret


def checked_factors(
    config: Any, factors: Mapping[str, torch.Tensor], rank: int, targets: Collection[str]
) -> dict[str, torch.Tensor]:
    """Raises at a factor that SGLang would skip or fail on, and adds zeros for a stack's gap.

    Args:
        config: the model's, settled.
        factors: the adapter's tensors, as PEFT names them.
        rank, targets: the adapter's `r` and `target_modules`, which `check_targets` has passed.
    """
    shapes, leaves = checkpoint_shapes(config), {name.rpartition(".")[2] for name in targets}
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for name, factor in factors.items():
        module, side = match.groups() if (match := _FACTOR.fullmatch(name)) else ("", "")
        if module.rpartition(".")[2] not in leaves or f"{module}.weight" not in shapes:
            raise ValueError(
                f"twinhull: cannot apply the adapter's {name}: it belongs to no module that the "
                "model has and that target_modules names"
            )
        outputs, inputs = shapes[f"{module}.weight"]
        check_shape(name, factor, (rank, inputs) if side == "A" else (outputs, rank))
        pairs.setdefault(module, {})[side] = factor
    for module, pair in list(pairs.items()):
        if len(pair) < 2:
            raise ValueError(
                f"twinhull: the adapter has only one of lora_A and lora_B for {module}"
            )
        attention, _, leaf = module.rpartition(".")
        for part in (f"{attention}.{part}" for part in _STACKED if leaf in _STACKED):
            b = pair["B"].new_zeros(shapes[f"{part}.weight"][0], rank)
            pairs.setdefault(part, {"A": torch.zeros_like(pair["A"]), "B": b})
    return {
        f"{module}.lora_{side}.weight": factor
        for module, pair in pairs.items()
        for side, factor in pair.items()
    }
