"""The out-of-tree platform: what vLLM asks of a device, answered for a plain CPU."""

import os
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_plugin import names

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig


class TwinhullPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    def __init__(self) -> None:
        # vLLM takes an empty list for GPUs that come later, and keeps its Triton kernels on.
        if not os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip():
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        if options := _unsupported_options(vllm_config):
            raise ValueError(f"twinhull's CPU platform does not support {', '.join(options)}")
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_plugin.cpu.worker.TwinhullWorker"
        parallel.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False
        # Without it, vLLM kills its workers the moment it is stopped, and shared memory leaks.
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "30")

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        raise ValueError(f"twinhull's CPU platform does not support {quant} quantized weights")

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from vllm.utils.import_utils import resolve_obj_by_qualname

        path = "vllm_plugin.cpu.attention.DenseBackend"
        if selected_backend is not None:
            if selected_backend.name != names.SPARSE_MLA_BACKEND:
                raise ValueError(
                    "twinhull's CPU platform does not support "
                    f"--attention-backend {selected_backend.name}"
                )
            path = selected_backend.get_path()
        refusals = resolve_obj_by_qualname(path).validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if refusals:
            raise ValueError(
                f"twinhull's CPU platform cannot serve this attention: {', '.join(refusals)}"
            )
        return path

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_plugin.cpu.communicator.GlooCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """NIXL's connector would pin the whole process to one core of each node."""
        return []

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM has seeded the CPU generator already."""

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled kernels all need a GPU."""

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """A layer may own several caches, as a sparse layer and its indexer do."""


def _unsupported_options(config: "VllmConfig") -> list[str]:
    """What vLLM's own check of its CPU model runner lets through."""
    model, lora, transfer = config.model_config, config.lora_config, config.kv_transfer_config
    requested = {
        "--enable-lora on experts (leave them out of --lora-target-modules)": (
            lora and model.is_moe and _may_adapt_experts(lora.target_modules)
        ),
        "--kv-offloading-size": config.cache_config.kv_offloading_size is not None,
        "--kv-transfer-config, except with NIXL": transfer and _needs_a_device(transfer),
        "--cpu-offload-gb": config.offload_config.uva.cpu_offload_gb > 0,
        "--enable-sleep-mode": model is not None and model.enable_sleep_mode,
    }
    return [option for option, is_requested in requested.items() if is_requested]


def _may_adapt_experts(targets: list[str] | None) -> bool:
    return targets is None or any("experts" in target.split(".") for target in targets)


def _needs_a_device(transfer: "KVTransferConfig") -> bool:
    """vLLM's own offloading tiers copy with CUDA. One from another module may not."""
    if transfer.kv_connector == "OffloadingConnector":
        return "spec_module_path" not in transfer.kv_connector_extra_config
    return not str(transfer.kv_connector).startswith("Nixl")
