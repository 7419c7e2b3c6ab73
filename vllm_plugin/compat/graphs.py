"""What our layers ask of vLLM's CUDA graphs."""

from typing import TYPE_CHECKING

from shared_ops.runtime.log import warn_once
from shared_ops.runtime.settings import read_setting
from vllm_plugin.compat.patch import Patch

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def split_graphs_at(op: str) -> None:
    """For an op that reads the batch's metadata.

    vLLM's list of such ops has no public way in: setting `splitting_ops` replaces its own entries.
    """
    from vllm.config import CompilationConfig

    if op not in CompilationConfig._attention_ops:
        CompilationConfig._attention_ops.append(op)


def run_the_reference_eagerly(
    config: "VllmConfig", feature: str, reason: str | None = None
) -> None:
    """The reference operators read tensors on the host, which no CUDA graph can hold.

    `reason` says why this model gets them even on a GPU that runs our kernels.
    """
    import torch
    from vllm.platforms import current_platform

    from shared_ops.runtime.dispatch import kernel_refusal

    if not current_platform.is_cuda() or config.model_config.enforce_eager:
        return
    # Asking torch about the GPU starts CUDA here, and vLLM can then no longer fork its workers.
    is_old = not current_platform.has_device_capability(80)
    if not reason and (is_old or read_setting("TWINHULL_BACKEND") == "reference"):
        reason = kernel_refusal(torch.device("cuda"))
    if reason:
        warn_once(f"{feature} runs on the reference operators, without CUDA graphs: {reason}")
        config.model_config.enforce_eager = True


PATCHES: list[Patch] = []
