"""DeepSeek V3.2 and GLM-5: vLLM's portable model, built with twinhull's indexer."""

from vllm.config import VllmConfig
from vllm.model_executor.models.deepseek_v2 import DeepseekV2ForCausalLM

from vllm_plugin.compat.sparse_mla import USE_OUR_INDEXER


class SparseMLAForCausalLM(DeepseekV2ForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with USE_OUR_INDEXER.applied():
            super().__init__(vllm_config=vllm_config, prefix=prefix)
