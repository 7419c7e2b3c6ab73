"""SGLang's own DeepSeek and GLM models, with checked loading."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.models.deepseek_common.utils import enable_nextn_moe_bf16_cast_to_fp8
from sglang.srt.models.deepseek_nextn import DeepseekV3ForCausalLMNextN
from sglang.srt.models.deepseek_v2 import DeepseekV2ForCausalLM
from sglang.srt.runtime_context import get_exec
from torch import nn

from sglang_plugin.compat.sparse_features import project_queries_alike
from sglang_plugin.compat.sparse_mla import extend_model
from shared_ops.models.checkpoint import Tensors
from shared_ops.models.families import DEEPSEEK_V32, GLM_5
from shared_ops.models.sparse.checkpoint import CheckedDraftLoad, CheckedLoad
from shared_ops.models.sparse.layer import set_latent_norm_eps


class CheckedLoading:
    """Comes before one of SGLang's models among a class's bases."""

    checked_load: CheckedLoad

    def begin_full_weight_load(self) -> None:
        """SGLang announces a load from disk to a model that has this method and the next."""
        self.checked_load.whole = True

    def validate_loaded_weights(self) -> None:
        """`load_weights` has done so, before anything was derived from the weights."""

    def load_weights(self, weights: Tensors) -> None:
        try:
            super().load_weights(self.checked_load(weights))  # type: ignore[misc]
        finally:
            self.checked_load.whole = False

    def post_load_weights(self, *args: Any, **kwargs: Any) -> None:
        """The loaders that never call `load_weights` end here."""
        self.checked_load.whole = False
        super().post_load_weights(*args, **kwargs)  # type: ignore[misc]


class CheckedModel(CheckedLoading, DeepseekV2ForCausalLM):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        # A tied head would be the embedding itself, which a head in the checkpoint overwrites.
        is_tied, config.tie_word_embeddings = config.tie_word_embeddings, False
        super().__init__(config, quant_config, prefix)
        config.tie_word_embeddings = is_tied
        set_latent_norm_eps(self)
        if get_exec().deterministic.enable_deterministic_inference:
            project_queries_alike(self)
        self.checked_load = CheckedLoad(
            *(self, config, range(self.start_layer, self.end_layer)),
            quantized=quant_config is not None,
            converts=_converts_as_it_loads,
        )


class CheckedDraft(CheckedLoading, DeepseekV3ForCausalLMNextN):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        set_latent_norm_eps(self)
        casts = enable_nextn_moe_bf16_cast_to_fp8(quant_config)
        self.checked_load = CheckedDraftLoad(
            *(self, config, "model.decoder"),
            quantized=quant_config is not None,
            converts=lambda name, module: casts or _converts_as_it_loads(name, module),
        )

    def supports_forward_kv_only(self, *, kv_cache_dtype: Any) -> bool:
        """That shortcut in prefill would write both caches with SGLang's own kernels."""
        return False


def _converts_as_it_loads(name: str, module: nn.Module) -> bool:
    return name.endswith("q_b_proj") and envs.SGLANG_NVFP4_CKPT_FP8_GEMM_IN_ATTN.get()


def check_the_models() -> None:
    for architecture in (
        *DEEPSEEK_V32.architectures,
        *GLM_5.architectures,
        "DeepseekV3ForCausalLM",
    ):
        extend_model(architecture, CheckedModel)
    for architecture in ("DeepseekV3ForCausalLMNextN", "GlmMoeDsaForCausalLMNextN"):
        extend_model(architecture, CheckedDraft)
