import pytest
import torch
from safetensors.torch import load_file

from shared_ops import JetNemotronConfig
from shared_ops.models.jet.adapters import stack_factors
from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_adapters import EVERY_TARGET, SOME_TARGETS, random_factors, write_adapter
from tests.shared_ops.models.jet_stand_ins import load_mixer, mixer_of

CONFIG, RANK = JetNemotronConfig(**jet.config_dict()), 4
LAYER = "model.layers.0.self_attn"


@pytest.mark.parametrize("targets", [EVERY_TARGET, SOME_TARGETS])
@pytest.mark.parametrize(("tp_size", "tp_rank"), [(1, 0), (2, 1)])
def test_stacked_factors_give_a_ranks_merged_weight(tmp_path, targets, tp_size, tp_rank):
    merged = load_file(write_adapter(tmp_path / "lora", targets, RANK) / "model.safetensors")
    before, after = (mixer_of(CONFIG, tp_size, tp_rank) for _ in range(2))
    load_mixer(before, jet.tiny_tensors(), LAYER)
    load_mixer(after, merged, LAYER)
    stacked = stack_factors(CONFIG, random_factors(targets, RANK), RANK, tp_size)
    a, b = (stacked[f"{LAYER}.in_proj.lora_{side}.weight"].float() for side in "AB")
    parts = zip(a.split(RANK), b.split(before.in_sizes[: len(a) // RANK]), strict=True)
    change = torch.cat([2 * b.chunk(tp_size)[tp_rank] @ a for a, b in parts])
    expected = (after.in_proj.weight - before.in_proj.weight)[: -before.padding]
    assert expected.any()
    torch.testing.assert_close(change, expected)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"{LAYER}.dynamic_conv1d.kernel_generator.w2", (RANK, 32), r"cannot apply .*\.w2\.lora_A"),
        ("model.layers.1.self_attn.g_proj", (RANK, 128), r"cannot apply .*1\.self_attn\.g_proj"),
        ("model.layers.9.mlp.up_proj", (RANK, 128), r"cannot apply .*layers\.9"),
        ("lm_head", (RANK, 128), "cannot apply .*lm_head"),
        (f"{LAYER}.q_proj", (RANK, 64), r"q_proj\.lora_A\.weight has shape \[4, 64\]"),
        (f"{LAYER}.q_proj", (RANK, 128), "only one of lora_A and lora_B"),
    ],
)
def test_a_factor_that_cannot_be_applied_is_named(name, shape, message):
    with pytest.raises(ValueError, match=message):
        stack_factors(CONFIG, {f"base_model.model.{name}.lora_A.weight": torch.ones(shape)}, RANK)
