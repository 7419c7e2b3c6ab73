"""SGLang's own GLM-5.3-Flash, with checked loading."""

from typing import Any

from sglang.srt.environ import envs
from sglang.srt.models.glm5_next import Glm5NextForConditionalGeneration

from sglang_plugin.sparse_mla.model import CheckedLoading
from shared_ops.models.glm53.checkpoint import CheckedGlm53Load


class CheckedGlm53(CheckedLoading, Glm5NextForConditionalGeneration):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        quantizes_on_load = bool(envs.SGLANG_OPT_GLM53_KDA_PTPC_MODULES.get())
        self.checked_load = CheckedGlm53Load(
            *(self, config, range(self.start_layer, self.end_layer)),
            has_tower=self.visual is not None,
            quantized=quant_config is not None,
            converts=lambda name, module: quantizes_on_load and ".self_attn." in name,
        )
