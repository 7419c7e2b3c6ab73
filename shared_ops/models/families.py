"""The model families that twinhull serves. Importing this imports no torch or transformers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal

from shared_ops.models.fields import fixed


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    feature: Literal["sparse_mla", "jet_nemotron"]  # the part of each plugin that serves it
    model_type: str
    architectures: tuple[str, ...]
    rules: str  # where its sequence of `fields.Rule` is, as "module:name"
    widths: Mapping[str, int] = field(default_factory=dict)  # the sizes that the kernels take

    def settle(self, config: Any, overridden: Collection[str] = ()) -> list[str]:
        """Completes a transformers config in place. Returns the fields that cannot be honoured.

        `overridden` names the fields that the user set on the command line.
        """
        faults = list(fixed(**self.widths)(text_config(config), overridden))
        for rule in resolve_name(self.rules):
            faults += rule(config, overridden)
        return faults


def text_config(config: Any) -> Any:
    """The language model's part of a transformers config: all of it, unless it has a tower."""
    return getattr(config, "text_config", None) or config


_MLA_WIDTHS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}

DEEPSEEK_V32 = Family(
    name="DeepSeek V3.2",
    feature="sparse_mla",
    model_type="deepseek_v32",
    architectures=("DeepseekV32ForCausalLM",),
    rules="shared_ops.models.sparse.config:DEEPSEEK_V32_RULES",
    widths=_MLA_WIDTHS,
)
GLM_5 = Family(
    name="GLM-5",
    feature="sparse_mla",
    model_type="glm_moe_dsa",
    architectures=("GlmMoeDsaForCausalLM",),
    rules="shared_ops.models.sparse.config:GLM_5_RULES",
    widths=_MLA_WIDTHS,
)
DEEPSEEK_V4 = Family(
    name="DeepSeek V4",
    feature="sparse_mla",
    model_type="deepseek_v4",
    architectures=("DeepseekV4ForCausalLM",),
    rules="shared_ops.models.v4.config:RULES",
    widths={
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "sliding_window": 128,
        "hc_mult": 4,
    },
)
GLM_53_FLASH = Family(
    name="GLM-5.3-Flash",
    feature="sparse_mla",
    model_type="glm5_next",
    architectures=("Glm5NextForConditionalGeneration",),
    rules="shared_ops.models.glm53.config:RULES",
    widths=_MLA_WIDTHS
    | {"qk_rope_head_dim": 0, "index_kpool": 4, "hc_mult": 4}
    | {"linear_head_dim": 128, "linear_conv_kernel_dim": 4},
)
JET_NEMOTRON = Family(
    name="Jet-Nemotron",
    feature="jet_nemotron",
    model_type="jet_nemotron",
    architectures=("JetNemotronForCausalLM",),
    rules="shared_ops.models.jet.fields:RULES",
)
FAMILIES = (DEEPSEEK_V32, DEEPSEEK_V4, GLM_5, GLM_53_FLASH, JET_NEMOTRON)


def family_of(config: Any, feature: str | None = None) -> Family | None:
    """The family of a transformers config, among those of `feature` if that is given."""
    architecture = next(iter(getattr(config, "architectures", None) or ()), None)
    # Early conversions of V3.2 kept V3's name, and differ from V3 by their indexer.
    if architecture == "DeepseekV3ForCausalLM" and getattr(config, "index_topk", None):
        architecture = DEEPSEEK_V32.architectures[0]
    found = (family for family in families(feature) if architecture in family.architectures)
    return next(found, None)


def families(feature: str | None = None) -> list[Family]:
    return [family for family in FAMILIES if feature in (None, family.feature)]
