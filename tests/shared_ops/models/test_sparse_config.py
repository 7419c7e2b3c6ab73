"""The family table and the sparse models' rules, on the released configs and without an engine."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from shared_ops.models.families import DEEPSEEK_V32, GLM_5, family_of
from shared_ops.models.quantized import QuantizedCheck
from shared_ops.models.sparse.checkpoint import CheckedLoad
from shared_ops.models.sparse.config import shares_topk
from testbed.cases.sparse_mla import CONFIGS
from testbed.cases.sparse_mla_released import released_config


def config_of(fields, **changes):
    return AutoConfig.for_model(**fields | {"layer_types": None} | changes)


def test_the_table_imports_no_torch():
    code = "import sys, shared_ops.models.families; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("release", "family", "sharing"),
    [("DeepSeek-V3.2", DEEPSEEK_V32, 0), ("GLM-5.2-FP8", GLM_5, 57), ("GLM-5.2-NVFP4", GLM_5, 57)],
)
def test_a_released_config_is_served(release, family, sharing):
    config = config_of(released_config(release))
    assert family_of(config) is family
    assert family.settle(config) == []
    assert sum(shares_topk(config, n) for n in range(config.num_hidden_layers + 1)) == sharing


def test_v3_is_a_sparse_model_only_with_an_indexer():
    config = AutoConfig.for_model("deepseek_v3", architectures=["DeepseekV3ForCausalLM"])
    assert family_of(config) is None
    config.index_topk = 2048
    assert family_of(config) is DEEPSEEK_V32


def test_only_the_user_makes_v32_share_a_top_k():
    config = config_of(CONFIGS["deepseek_v32"], num_hidden_layers=4, index_topk_freq=2)
    assert DEEPSEEK_V32.settle(config, overridden={"index_topk_freq"}) == []
    assert config.index_topk_pattern == "FFSF"
    assert "index_topk_freq" in DEEPSEEK_V32.settle(config)[0]


def test_transformers_own_state_dict_loads_with_its_stacked_experts():
    config = config_of(CONFIGS["glm_moe_dsa"])
    GLM_5.settle(config)
    state = AutoModelForCausalLM.from_config(config).state_dict()
    loaded = dict(CheckedLoad(nn.Module(), config, range(4), quantized=False)(state.items()))
    stacked = state["model.layers.1.mlp.experts.gate_up_proj"]
    assert torch.equal(loaded["model.layers.1.mlp.experts.3.up_proj.weight"], stacked[3, 128:])


@pytest.mark.parametrize("missing", [None, "qweight", "qzeros", "scales"])
def test_awq_needs_its_three_tensors(missing):
    tensors = {"qweight": torch.zeros(128, 8, dtype=torch.int32), "scales": torch.ones(1, 64)}
    tensors["qzeros"] = torch.zeros(1, 8, dtype=torch.int32)
    check = QuantizedCheck({"m.weight": (64, 128)}, lambda _: False, {"quant_method": "awq"})
    list(check.each((f"m.{name}", x) for name, x in tensors.items() if name != missing))
    if missing is None:
        check.require_filled(["m.weight"], lambda _: tensors)
        return
    with pytest.raises(ValueError, match=f"lacks m.{missing.replace('qweight', 'weight')}$"):
        check.require_filled(["m.weight"], lambda _: tensors)
