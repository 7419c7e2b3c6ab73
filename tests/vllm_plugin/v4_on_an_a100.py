"""`python -m THIS`: loads V4's released weight formats into the layers that vLLM picks on an A100.

The GPU is only claimed: parameters stay on the CPU, and no kernel runs or repacks them.
"""

import sys
from contextlib import contextmanager
from unittest.mock import MagicMock, patch

import pytest
import torch
from safetensors.torch import load_file

from shared_ops import dequantize_weight
from testbed.cases.deepseek_v4 import CONFIG, checkpoint
from testbed.cases.deepseek_v4_weights import quantized_config, random_tensors
from testbed.cases.sparse_mla import folder_of
from testbed.vllm_engine import engine_config
from tests.support.plans import mocked_cuda


def built(config):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not distributed.model_parallel_is_initialized():
            store = f"file://{config.model_config.model}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.initialize_model_parallel(backend="gloo")
        return initialize_model(config)


def check(experts, folder):
    model = built(engine_config(folder))
    tensors = load_file(folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks layers\.0\.attn\.wq_a\.scale"):
        model.load_weights(named for named in tensors.items() if "wq_a.scale" not in named[0])
    assert model.load_weights(tensors.items()) == dict(model.named_parameters()).keys()

    plain, layer = random_tensors(CONFIG), model.layers[1]

    def expected(*names):
        return torch.cat([plain[f"layers.1.{name}.weight"] for name in names]).float()

    shared = layer.ffn.shared_experts
    for module, *names in (
        (layer.attn.fused_wqa_wkv, "attn.wq_a", "attn.wkv"),
        (layer.attn.wq_b, "attn.wq_b"),
        (layer.attn.wo_b, "attn.wo_b"),
        (layer.attn.indexer.wq_b, "attn.indexer.wq_b"),
        (shared.gate_up_proj, "ffn.shared_experts.w1", "ffn.shared_experts.w3"),
        (shared.down_proj, "ffn.shared_experts.w2"),
    ):
        assert module.quant_method.use_marlin
        found = dequantize_weight(module.weight.data, module.weight_scale_inv.data, "fp8_block")
        assert torch.equal(found, expected(*names)), names
    assert torch.equal(layer.attn.wo_a.float(), expected("attn.wo_a"))

    routed = layer.ffn.experts.routed_experts
    assert routed.quant_method.experts_cls.__name__.endswith("MarlinExperts")
    assert routed.quant_method.get_fused_moe_quant_config(routed).gemm1_clamp_limit == 1.5
    weight_format, scale = ("mxfp4", "scale") if experts == "fp4" else ("fp8_block", "scale_inv")
    for stack, matrices in (("w13", ("w1", "w3")), ("w2", ("w2",))):
        stored = getattr(routed, f"{stack}_weight"), getattr(routed, f"{stack}_weight_{scale}")
        found = dequantize_weight(*(tensor.data[5] for tensor in stored), weight_format)
        assert torch.equal(found, expected(*(f"ffn.experts.5.{name}" for name in matrices))), stack
    print(f"{experts} experts loaded")


def as_sgl_project_converts_it():
    config = quantized_config(CONFIG, "fp8") | {"model_type": "deepseek_ref"}
    del config["expert_dtype"]
    return folder_of(config, random_tensors(CONFIG, "fp8"))


@contextmanager
def claimed_a100():
    for library in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
        sys.modules[f"vllm.{library}"] = MagicMock()
    for version in (2, 3):
        sys.modules[f"vllm.vllm_flash_attn._vllm_fa{version}_C"] = MagicMock()
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda arch: False
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda arch: False
    torch.ops._C.silu_and_mul_with_clamp = None
    stock = "vllm.platforms.cuda.CudaPlatform"
    with (
        patch("vllm.platforms.resolve_current_platform_cls_qualname", lambda: stock),
        mocked_cuda("A100-80GB"),
        patch.multiple(torch.cuda, Stream=MagicMock(), Event=MagicMock()),
    ):
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack the mocks
        yield


if __name__ == "__main__":
    with claimed_a100():
        check("fp4", checkpoint("fp4"))
        check("fp8", as_sgl_project_converts_it())
