"""Marlin reads an e4m3 NaN as a finite number, so a checkpoint that holds one is refused."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from shared_ops.models import quantized
from shared_ops.models.families import GLM_5
from shared_ops.models.sparse.checkpoint import CheckedLoad
from shared_ops.models.sparse.tensors import checkpoint_shapes
from shared_ops.runtime.devices import Gpu
from testbed.cases.sparse_mla import CONFIGS

MATRIX = "model.layers.1.mlp.experts.3.up_proj"


@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize("suffix", ["weight", "weight_scale"])  # NVFP4's scales are e4m3
def test_a_nan_byte_stops_the_ranks_that_need_it(suffix, code, monkeypatch):
    monkeypatch.setattr(quantized, "_multiplies_e4m3", lambda: suffix == "weight_scale")
    config = AutoConfig.for_model(**CONFIGS["glm_moe_dsa"] | {"layer_types": None})
    GLM_5.settle(config)
    name, shape = f"{MATRIX}.{suffix}", checkpoint_shapes(config)[f"{MATRIX}.weight"]
    codes = torch.randint(256, shape, dtype=torch.uint8)
    codes[codes & 0x7F == 0x7F] -= 1

    def first_loaded(layers):
        load = CheckedLoad(nn.Module(), config, layers, quantized=True)
        return next(load([(name, codes.view(torch.float8_e4m3fn))]))[0]

    assert first_loaded(range(2)) == name
    codes[-1, -1] = code
    assert first_loaded(range(1)) == name
    with pytest.raises(ValueError, match=f"{name} holds NaN"):
        first_loaded(range(2))


@pytest.mark.parametrize(("arch", "is_scanned"), [(89, True), (90, False)])
def test_weights_are_scanned_only_before_hopper(arch, is_scanned, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(quantized, "gpu_of", lambda device: Gpu(arch, 108, 101_376))
    weight = torch.full((2, 2), torch.nan).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="holds NaN") if is_scanned else nullcontext():
        quantized.refuse_nan_bytes(f"{MATRIX}.weight", weight)
