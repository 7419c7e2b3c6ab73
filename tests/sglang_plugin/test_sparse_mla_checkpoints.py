"""What SGLang's real model runner makes of changed configs and broken checkpoints, on the CPU."""

from unittest.mock import patch

import pytest
import torch

from sglang_plugin.options import model_config
from testbed.cases.sparse_mla import checkpoint, folder_of
from testbed.cases.sparse_mla_weights import random_tensors
from testbed.sglang_runner import next_logprobs, with_runner
from tests.sglang_plugin.test_sparse_mla import BACKEND, FLOAT32
from tests.support import sparse_mla_faults as faults
from tests.support import sparse_mla_fields as fields

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
]

FLAGS = (*BACKEND, *FLOAT32)
GLM = "glm_moe_dsa"


def score(runner, prompt):
    assert type(runner.attn_backend).__module__ == "sglang_plugin.sparse_mla.backend"
    ends = range(len(prompt) - fields.SCORED, len(prompt))
    rows = next_logprobs(runner, [prompt[:end] for end in ends])
    return [row[prompt[end]] for row, end in zip(rows, ends, strict=True)]


def start_and_score(folder, prompt):
    return with_runner(folder, score, prompt, flags=FLAGS)


@pytest.mark.parametrize("case", fields.CASES, ids=str)
def test_a_field_is_honoured_or_refused_by_name(resolve, case):
    fields.check(case, lambda f: model_config(resolve(f, *FLAGS)).hf_config, start_and_score)


@pytest.mark.parametrize("fault", faults.BROKEN)
def test_a_broken_checkpoint_stops_the_load(fault):
    tensors, error = faults.broken_checkpoints()[fault]
    with pytest.raises(RuntimeError, match=error):
        start_and_score(folder_of(faults.CONFIG, tensors), ())


def test_a_tied_head_may_be_left_out():
    folder = faults.tied_folder()
    fields.assert_served_as_transformers(folder, lambda prompt: start_and_score(folder, prompt))


def save_state(runner, folder, tables):
    from sglang.srt.model_loader.loader import ShardedStateLoader

    if tables == 1:  # as SGLang's own model has it
        runner.model.lm_head = runner.model.model.embed_tokens
    ShardedStateLoader.save_model(runner.model, str(folder))


@pytest.mark.parametrize("tables", [1, 2])
def test_a_tied_models_sharded_state_loads(tables):
    folder, flags = faults.tied_folder(), (*FLAGS, "--load-format", "sharded_state")
    saved = folder_of(faults.CONFIG | {"tie_word_embeddings": True}, {})
    with_runner(folder, save_state, saved, tables, flags=FLAGS)
    fields.assert_served_as_transformers(
        folder, lambda p: with_runner(saved, score, p, flags=flags)
    )


def update_and_score(runner, prompt, broken):
    tensors = list(random_tensors(faults.CONFIG).items())
    for start in range(0, len(tensors), 7):  # which parts some of the fused matrices
        runner.model.load_weights(tensors[start : start + 7])
    scores = score(runner, prompt)
    return scores, runner.weight_updater.update_weights_from_disk(str(broken), "auto")


def test_dummy_weights_take_partial_updates_and_only_a_whole_reload():
    tensors, _ = faults.broken_checkpoints()["no-expert"]
    broken, flags = folder_of(faults.CONFIG, tensors), (*FLAGS, "--load-format", "dummy")

    def updated(prompt):
        outcome = with_runner(checkpoint(GLM), update_and_score, prompt, broken, flags=flags)
        scores, (is_reloaded, message) = outcome
        assert not is_reloaded
        assert f"lacks {faults.EXPERT}.weight" in message
        return scores

    fields.assert_served_as_transformers(checkpoint(GLM), updated)


def load_quantized(runner, method):
    """SGLang's real layers and loaders. Only its check for a GPU that runs NVFP4 is skipped."""
    from sglang.srt.layers.quantization import fp8, modelopt_quant
    from sglang.srt.models.registry import ModelRegistry

    quantization, tensors, broken = faults.quantized_loads(method)
    config = runner.model_config.hf_config
    config.quantization_config, config.num_nextn_predict_layers = quantization, 1
    architecture = "GlmMoeDsaForCausalLM" + "NextN" * ("mtp" in method)
    kind = fp8.Fp8Config if "fp8" in method else modelopt_quant.ModelOptFp4Config
    torch.set_default_dtype(torch.bfloat16)
    with patch.object(modelopt_quant, "get_platform"):
        model = ModelRegistry.models[architecture](config, kind.from_config(quantization))
    faults.assert_loads_only_if_whole(model, tensors, broken)


@pytest.mark.parametrize("method", ["fp8", "fp8-mtp", "nvfp4"])
def test_a_quantized_matrix_needs_every_tensor(method):
    with_runner(checkpoint(GLM), load_quantized, method, flags=BACKEND)


def test_rocm_is_refused(resolve, monkeypatch):
    resolve(checkpoint(GLM), *BACKEND)  # so that SGLang has imported what it needs
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(ValueError, match="twinhull_sparse_mla does not support ROCm"):
        resolve(checkpoint(GLM), *BACKEND)
