"""Runs in a child process, on whichever vLLM comes first on its path, beside `vendor`.

It imports vLLM once, and forks for each scenario that it reads from its standard input.
"""

import json
import multiprocessing
import os
import sys
import traceback
from types import SimpleNamespace

import torch
import vllm
from vllm.config import CompilationConfig, MultiModalConfig
from vllm.model_executor import custom_op
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.models import vision
from vllm.model_executor.models.whisper import WhisperEncoderAttention
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from tests.shared_ops.encoder.problems import assert_attends, random_qkv
from tests.support.attention import offsets
from tests.support.npu_stand_in import StandIn
from tests.vllm_plugin.encoder import vendor
from vllm_plugin import discovery, entry


def check_layer(layer, computed_in):
    """Every rank that models pass, with a scale of its own and fewer KV heads."""
    qkv = random_qkv(10, 4, 32, dtype=torch.float32, kv_heads=2)
    calls = [((2, 5, -1), None), ((2, 5, -1, 32), None), ((1, 10, -1, 32), [3, 7, 0])]
    if isinstance(layer, WhisperEncoderAttention):
        calls = [((10, -1), None), ((2, 5, -1), None)]
    for shape, lengths in calls:
        inputs = [x.view(shape) for x in qkv]
        out = layer(*inputs, *([offsets(lengths), torch.tensor(0)] if lengths else []))
        assert out.shape == inputs[0].shape
        lengths = lengths or ([10] if len(shape) == 2 else [5, 5])
        assert_attends(out.view(10, 4, 32), *qkv, lengths, scale=0.3, computed_in=computed_in)


def play(
    mode="auto", vendor_first=False, soc_version=202, device_type="npu", d=32, version=None, **flags
):
    if version:
        discovery.vllm_version = lambda: version
    os.environ["TWINHULL_ENCODER_ATTENTION"] = mode
    type(current_platform).device_type = device_type
    npu = sys.modules["torch_npu"] = StandIn(soc_version=soc_version)
    chip, npu.npu = npu.npu, SimpleNamespace()  # asking the chip before a worker runs fails
    steps = [load_general_plugins, vendor.register_layers]
    for step in reversed(steps) if vendor_first else steps:
        step()
    npu.npu = chip

    compilation = CompilationConfig(custom_ops=["all"])
    custom_op.get_cached_compilation_config = lambda: compilation
    model = SimpleNamespace(multimodal_config=MultiModalConfig(**flags))
    vision.get_current_vllm_config_or_none = lambda: SimpleNamespace(model_config=model)
    layers = [x(4, d, 0.3, 2) for x in (MMEncoderAttention, WhisperEncoderAttention)]
    for layer in layers:
        if type(layer).__module__.startswith("vllm_plugin"):
            check_layer(layer, torch.float16 if layer.backend else None)
    return {
        "version": vllm.__version__,
        "platform": current_platform.device_name,
        "layers": [type(layer).__name__ for layer in layers],
        "chip_calls": len(npu.calls),
        "registrations": entry.registrations,
    }


def _play_and_print(scenario):
    try:
        result = play(**scenario)
    except Exception:
        result = {"error": traceback.format_exc()}
    print("RESULT", json.dumps(result), flush=True)


if __name__ == "__main__":
    for line in iter(sys.stdin.readline, ""):
        child = multiprocessing.get_context("fork").Process(
            target=_play_and_print, args=(json.loads(line),)
        )
        child.start()
        child.join()
        print("END", flush=True)
