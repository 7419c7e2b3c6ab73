"""A worker around vLLM's own Triton-free CPU model runner."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # first: it stubs the streams that the rest import

# isort: split
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from shared_ops.runtime.log import warn_once
from vllm_plugin.compat import cpu_moe, cpu_runner
from vllm_plugin.cpu.moe import ReferenceMoEMethod

DEFAULT_CACHE_BYTES = 2 * 2**30

CustomOp.register_oot(ReferenceMoEMethod, name="UnquantizedFusedMoEMethod")


class TwinhullWorker(Worker):
    def init_device(self) -> None:
        if self.rank == 0:
            warn_once("vLLM has no device here, so the CPU serves, slowly")
        for patch in (*cpu_runner.PATCHES, *cpu_moe.PATCHES):
            patch.apply()
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        # Some of vLLM's helpers call torch.compile whatever the configuration says.
        torch.compiler.set_stance("force_eager")
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        """Host memory is shared with other programs, so take a modest part unless told more."""
        share = psutil.virtual_memory().available // self.parallel_config.local_world_size
        requested = self.cache_config.kv_cache_memory_bytes
        if requested is None:
            return min(DEFAULT_CACHE_BYTES, share // 2)
        if requested > share:
            raise ValueError(
                f"--kv-cache-memory-bytes is {requested}, but only {share} bytes are free "
                "for each worker"
            )
        return requested

    def compile_or_warm_up_model(self) -> CompilationTimes:
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
