"""twinhull's state sizes against what vLLM's own model classes ask for."""

from math import prod
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig
from vllm import ModelRegistry
from vllm.config import CacheConfig
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.models.config import MODELS_CONFIG_MAP

from shared_ops.hybrid import pipeline_stages, request_memory
from testbed.cases.hybrid import FAMILIES, STATE_SETTINGS, released_fields

ARCHITECTURES = {
    "nemotron_h": "NemotronHForCausalLM",
    "falcon_h1": "FalconH1ForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "kimi_linear": "KimiLinearForCausalLM",
}


def vllms_layer_state(family, config, dtype, ranks):
    """The shape and dtype of each tensor of one layer's state."""
    settings = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=config, hf_text_config=config, dtype=dtype),
        cache_config=CacheConfig(),
        parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
        speculative_config=None,
        num_speculative_tokens=0,
    )
    if defaults := MODELS_CONFIG_MAP.get(ARCHITECTURES[family]):
        defaults.verify_and_update_config(settings)
    model = ModelRegistry.models[ARCHITECTURES[family]].load_model_cls()
    shapes = model.get_mamba_state_shape_from_config(settings)
    return list(zip(shapes, model.get_mamba_state_dtype_from_config(settings), strict=True))


@pytest.mark.parametrize(("changes", "variables"), STATE_SETTINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_state(family, changes, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = AutoConfig.for_model(family, **released_fields(family) | changes)
    for ranks, dtype in ((1, torch.bfloat16), (2, torch.float16), (2, torch.float32)):
        memory = request_memory(config, 1, tp_size=ranks, dtype=dtype)
        state = vllms_layer_state(family, config, dtype, ranks)
        layer_bytes = sum(prod(shape) * kind.itemsize for shape, kind in state)
        assert memory.state_bytes == memory.state_layers * layer_bytes
        assert list(vars(memory.state_dtype).values())[: len(state)] == [kind for _, kind in state]


@pytest.mark.parametrize("layers", [28, 61, 78])
def test_pipeline_stages(layers):
    for stages in range(1, 17):
        expected = [range(*get_pp_indices(layers, rank, stages)) for rank in range(stages)]
        assert pipeline_stages(layers, stages, "vllm") == expected
