"""What real vLLM makes of changed configs and broken checkpoints, on the CPU."""

from unittest.mock import MagicMock, patch

import pytest
import torch

from testbed.cases.sparse_mla import checkpoint, folder_of
from testbed.cases.sparse_mla_weights import random_tensors
from testbed.vllm_engine import ON_GPU, Engine, EngineError, engine_config
from tests.support import sparse_mla_faults as faults
from tests.support import sparse_mla_fields as fields
from tests.vllm_plugin.test_sparse_mla import BACKEND, RAN_ON_REFERENCE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="needs no GPU")]

OPTIONS = {"attention_backend": BACKEND, "max_num_batched_tokens": 64, "skip_tokenizer_init": True}
GLM = "glm_moe_dsa"


def score(engine, prompt):
    (answer,) = engine.generate([list(prompt)], 1)
    assert engine.usage() >= RAN_ON_REFERENCE
    return answer.prompt_logprobs[-fields.SCORED :]


def start_and_score(folder, prompt):
    with Engine(folder, **OPTIONS) as engine:
        return score(engine, prompt)


def settled_config(folder):
    return engine_config(folder, dtype="float32", **OPTIONS).model_config.hf_config


@pytest.mark.parametrize("case", fields.CASES, ids=str)
def test_a_field_is_honoured_or_refused_by_name(case):
    fields.check(case, settled_config, start_and_score)


@pytest.mark.parametrize("fault", faults.BROKEN)
def test_a_broken_checkpoint_stops_the_load(fault):
    tensors, error = faults.broken_checkpoints()[fault]
    with pytest.raises(EngineError, match=error):
        start_and_score(folder_of(faults.CONFIG, tensors), ())


def test_a_tied_head_may_be_left_out_even_on_another_stage():
    folder = faults.tied_folder()
    with Engine(folder, pipeline_parallel_size=2, **OPTIONS) as engine:
        fields.assert_served_as_transformers(folder, lambda prompt: score(engine, prompt))


def test_a_rank_needs_only_its_own_experts():
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with Engine(checkpoint(GLM), enable_ep_weight_filter=True, **OPTIONS | options) as engine:
        fields.assert_served_as_transformers(checkpoint(GLM), lambda prompt: score(engine, prompt))


def update(llm, names):
    tensors = random_tensors(faults.CONFIG)
    llm.apply_model(lambda model: model.load_weights((name, tensors[name]) for name in names))


def reload(llm, folder):
    llm.llm_engine.vllm_config.load_config.load_format = "auto"
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def test_dummy_weights_take_a_partial_update_and_only_a_whole_reload():
    tensors, error = faults.broken_checkpoints()["no-expert"]
    with Engine(checkpoint(GLM), load_format="dummy", **OPTIONS) as engine:
        engine.call(update, [f"{faults.O_PROJ}.weight"])
        engine.call(reload, checkpoint(GLM))
        fields.assert_served_as_transformers(checkpoint(GLM), lambda prompt: score(engine, prompt))
        with pytest.raises(EngineError, match=error):
            engine.call(reload, folder_of(faults.CONFIG, tensors))


def load_quantized(llm, method):
    """vLLM's real layers and loaders. Only the choice of their GPU kernels is skipped."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.quantization import fp8, modelopt

    from vllm_plugin.sparse_mla.model import SparseMLADraft, SparseMLAForCausalLM

    quantization, tensors, broken = faults.quantized_loads(method)
    config = llm.llm_engine.vllm_config
    config.model_config.hf_config.quantization_config = quantization
    kind = fp8.Fp8Config if "fp8" in method else modelopt.ModelOptNvFp4Config
    config.quant_config = kind.from_config(quantization)
    config.compilation_config.static_forward_context.clear()
    if "mtp" in method:
        config.model_config.hf_config.num_nextn_predict_layers = 1
        config.speculative_config = MagicMock(
            draft_model_config=config.model_config, enable_adaptive_verification=False
        )
    no_kernel = MagicMock(return_value=(MagicMock(), MagicMock()))
    torch.set_default_dtype(torch.bfloat16)
    with (
        patch.multiple(fp8, init_fp8_linear_kernel=MagicMock(), select_fp8_moe_backend=no_kernel),
        patch.object(modelopt, "select_nvfp4_moe_backend", no_kernel),
        set_current_vllm_config(config),
    ):
        model = (SparseMLADraft if "mtp" in method else SparseMLAForCausalLM)(vllm_config=config)
    faults.assert_loads_only_if_whole(model, tensors, broken)


@pytest.mark.parametrize("method", ["fp8", "fp8-mtp", "nvfp4"])
def test_a_quantized_matrix_needs_every_tensor(method):
    with Engine(checkpoint(GLM), **OPTIONS) as engine:
        engine.call(load_quantized, method)
