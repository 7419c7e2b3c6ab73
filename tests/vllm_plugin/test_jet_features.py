"""Jet-Nemotron in vLLM with LoRA adapters, an offloaded cache, and weights quantized at load."""

import re
from collections import defaultdict

import pytest
import torch

from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_adapters import write_adapters
from testbed.vllm_engine import ON_GPU, Engine, EngineError
from testbed.vllm_offloading import TRANSFER_CONFIG
from tests.vllm_plugin.test_jet import ATTENTION, poison_states

pytestmark = pytest.mark.slow

OPTIONS = {"max_num_seqs": 8, **ATTENTION}


@pytest.mark.any_device
def test_two_adapters_and_the_base_model_in_one_batch(tmp_path):
    """On two ranks where they cost nothing: each keeps the generator's `w1` whole."""
    merged = write_adapters(tmp_path)
    every, some, refused = (tmp_path / name for name in ("every", "some", "refused"))
    options = {"enable_lora": True, "max_loras": 2, "tensor_parallel_size": 1 if ON_GPU else 2}
    with Engine(jet.TINY, **OPTIONS, **options) as engine:
        answers = engine.generate_with([every, some, None], [jet.PROMPTS[-1]] * 3, jet.NEW_TOKENS)
        assert "jet_core" in dict(engine.usage())
        with pytest.raises(EngineError, match=r"but received .*kernel_generator\.w2"):
            engine.add_adapter(refused)
    jet.assert_each_follows_its_own(answers, merged)
    if not ON_GPU:
        for answer, folder in zip(answers, merged, strict=True):
            jet.assert_follows_the_formulas([answer], folder)


@pytest.mark.skipif(ON_GPU, reason="it needs float32")
def test_a_prefix_comes_back_from_the_host_with_its_states():
    with Engine(jet.TINY, kv_transfer_config=TRANSFER_CONFIG) as engine:
        for prompt in (jet.PROMPTS[-1], jet.PROMPTS[0]):  # a step stores those of the step before
            engine.generate([prompt], prompt_logprobs=False)
        engine.reset_prefix_cache()
        engine.call(poison_states)
        jet.assert_reproduces(engine.generate(jet.PROMPTS[-1:], jet.NEW_TOKENS, False))
        assert engine.counter("vllm:external_prefix_cache_hits") == 256


def _to_fp8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _multiply_fp8_on_the_cpu():
    """Stand-ins for vLLM's compiled rounding and product. As on an A100, inputs stay unrounded."""
    from vllm import _custom_ops
    from vllm.model_executor.kernels.linear import register_linear_kernel
    from vllm.model_executor.kernels.linear.scaled_mm import pytorch
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
    from vllm.platforms import current_platform

    class WeightsOnly(pytorch.PerTensorTorchFP8ScaledMMLinearKernel):
        def apply_weights(self, layer, x, bias=None):
            return torch.nn.functional.linear(x, layer.weight.T.float() * layer.weight_scale, bias)

    OnlineQuantizationConfig.get_supported_act_dtypes = lambda self: [torch.float32]
    _custom_ops.scaled_fp8_quant = _to_fp8
    pytorch._supports_torch_fp8_scaled_mm = lambda: True
    register_linear_kernel(WeightsOnly, current_platform._enum, "fp8")
    type(current_platform).verify_quantization = lambda *args: None


def _projection_bytes(llm):
    def sizes(model):
        weights = [getattr(module, "weight", None) for module in model.model.layers.modules()]
        return {w.element_size() for w in weights if w is not None and w.dim() == 2}

    return llm.apply_model(sizes)[0]


def _reload(llm):
    llm.collective_rpc("reload_weights")


def _write_rounded(folder):
    """The tiny checkpoint with its projections in fp8, under one scale for each stack of them."""
    tensors, stacks = jet.tiny_tensors(), defaultdict(list)
    for name in tensors:
        if match := re.fullmatch(r"(model\.layers\.\d+\.\w+)\.(.*_proj|.*w1)\.weight", name):
            stacks[match[1], match[2] in ("o_proj", "down_proj")].append(name)
    for names in stacks.values():
        scale = max(tensors[name].float().abs().max() for name in names) / 448
        tensors |= {name: _to_fp8(tensors[name], scale)[0].float() * scale for name in names}
    return jet.write_variant(folder, tensors)


@pytest.mark.skipif(ON_GPU, reason="it needs float32")
def test_fp8_weights(tmp_path):
    with Engine(jet.TINY, setup=_multiply_fp8_on_the_cpu, quantization="fp8_per_tensor") as engine:
        assert engine.call(_projection_bytes) == {1}
        with pytest.raises(EngineError, match="cannot be updated once quantized"):
            engine.call(_reload)
        answers = engine.generate(jet.PROMPTS[3:5], jet.NEW_TOKENS)
        assert ("jet_core", "reference") in engine.usage()
    jet.assert_follows_the_formulas(answers, _write_rounded(tmp_path))


@pytest.mark.gpu
def test_fp8_weights_at_the_2bs_widths(tmp_path):
    folder = jet.write_2b_widths(tmp_path)
    with Engine(folder, quantization="fp8_per_tensor", max_model_len=2048, **OPTIONS) as engine:
        assert engine.call(_projection_bytes) == {1}
        answers = engine.generate(jet.WIDE_PROMPTS, jet.NEW_TOKENS)
        assert "jet_core" in dict(engine.usage())
    print("error:", jet.assert_reproduces_in_fp8(answers, folder, "cuda"))
