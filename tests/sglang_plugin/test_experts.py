"""Quantised and clamped experts in SGLang's real model runner, on the CPU."""

import pytest
import torch
import torch.nn.functional as F

from testbed.cases.sparse_mla import BLOCK_FP8_CONFIG, CONFIGS, FAMILIES, checkpoint, folder_of
from testbed.sglang_runner import with_runner
from tests.sglang_plugin.test_sparse_mla_checkpoints import FLAGS, GLM, score
from tests.support import sparse_mla_fields as fields

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
]

LIMIT = 0.5


def score_with_fp8_experts(runner, prompt):
    experts = runner.model.model.layers[1].mlp.experts
    assert type(experts.quant_method).__name__ == "WeightOnlyExperts"
    assert experts.w13_weight.dtype == torch.float8_e4m3fn
    return score(runner, prompt)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_fp8_checkpoint_matches_transformers(family):
    quantized = checkpoint(family, block_fp8=True)
    fields.assert_served_as_transformers(
        checkpoint(family), lambda p: with_runner(quantized, score_with_fp8_experts, p, flags=FLAGS)
    )


def clamp_errors(runner):
    """The layer's distance from the formula, with the clamp and without it."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    experts = runner.model.model.layers[1].mlp.experts
    experts.moe_runner_config.swiglu_limit = LIMIT
    x, weights = torch.randn(3, experts.hidden_size), torch.rand(3, 2)
    ids = torch.tensor([[0, 5], [7, 2], [2, 0]])
    out = experts(x, StandardTopKOutput(weights, ids, None))
    gate, up = torch.einsum("th,tkih->tki", x, experts.w13_weight[ids]).chunk(2, -1)
    inners = F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT), F.silu(gate) * up
    sums = (torch.einsum("tki,tkhi,tk->th", y, experts.w2_weight[ids], weights) for y in inners)
    return [float((out - expected).abs().max()) for expected in sums]


def test_the_platforms_experts_are_clamped():
    clamped, unclamped = with_runner(checkpoint(GLM), clamp_errors, flags=FLAGS)
    assert clamped < 1e-5
    assert unclamped > 0.05


@pytest.mark.parametrize(
    ("quantization", "flags", "error"),
    [
        ({"weight_block_size": None}, (), "quantised in blocks"),
        ({}, ("--moe-runner-backend", "deep_gemm"), "not support --moe-runner-backend deep_gemm"),
        ({}, ("--moe-a2a-backend", "deepep"), "not support --moe-a2a-backend deepep"),
    ],
)
def test_what_the_operator_lacks_is_refused_before_loading(resolve, quantization, flags, error):
    config = CONFIGS[GLM] | {"quantization_config": BLOCK_FP8_CONFIG | quantization}
    with pytest.raises(ValueError, match=error):
        resolve(folder_of(config, {}), *FLAGS, *flags)
