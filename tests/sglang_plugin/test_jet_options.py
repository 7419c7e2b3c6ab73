"""What the launcher decides and refuses for Jet-Nemotron, before any worker starts."""

import pytest
import torch

from sglang_plugin import options
from sglang_plugin.jet import registration
from testbed.cases import jet_nemotron as jet

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="resolves on the CPU platform"),
]

WAY_OUT = "TWINHULL_JET_NEMOTRON=off serves SGLang's own model instead, which is slower"


@pytest.mark.parametrize(
    "flags",
    [
        ("--attention-backend", "fa3"),
        ("--decode-attention-backend", "fa3"),
        ("--speculative-algorithm", "NGRAM"),
        ("--pp-size", 2),
        ("--disaggregation-mode", "decode"),
        ("--enable-hierarchical-cache",),
        ("--enable-lmcache",),
        ("--mamba-radix-cache-strategy", "extra_buffer"),
        ("--enable-deterministic-inference",),
        ("--rl-on-policy-target", "fsdp"),
        ("--cpu-offload-gb", 1),
        ("--offload-group-size", 2),
    ],
    ids=lambda flags: flags[0],
)
def test_a_refusal_names_the_option_and_the_way_out(resolve, monkeypatch, flags):
    monkeypatch.setattr("sglang_plugin.platforms.registration.ALLOWED_ON_A_CPU", {})
    with pytest.raises(ValueError, match=f"Jet-Nemotron does not support.* {flags[0]}.*{WAY_OUT}"):
        resolve(jet.TINY, *flags)


@pytest.mark.parametrize(
    ("changes", "flags", "named"),
    [
        ({}, ("--tp", 3), r"jet\.num_heads"),
        ({}, ("--json-model-override-args", '{"is_causal": false}'), "is_causal"),
        ({"partial_rotary_factor": 0.5}, (), "partial_rotary_factor=0.5"),
        ({"efficient_attention_config": {"jet": {}, "swa": {"window_size": 1}}}, (), "size=1"),
    ],
)
def test_a_refusal_names_the_field(resolve, tmp_path, changes, flags, named):
    with pytest.raises(ValueError, match=named):
        resolve(jet.write_variant(tmp_path, {}, **changes), *flags)


@pytest.mark.parametrize(
    ("filled_in", "flags"),
    [
        ({"attention_backend": "intel_amx"}, ()),
        (dict.fromkeys(options.ATTENTION_FIELDS, "ascend"), ()),
        (
            dict.fromkeys(options.ATTENTION_FIELDS, "ascend"),
            ("--attention-backend", "torch_native"),
        ),
    ],
)
def test_a_platforms_own_backend_is_replaced(resolve, monkeypatch, filled_in, flags):
    def configure_after_the_platform(server_args, configure=registration.configure):
        options.decide(server_args, **filled_in)  # as SGLang's CPU and NPU steps do
        configure(server_args)

    monkeypatch.setattr(registration, "configure", configure_after_the_platform)
    args = resolve(jet.TINY, *flags)
    assert {getattr(args, field) for field in filled_in} == {"torch_native"}


@pytest.mark.parametrize(
    "flags",
    [
        ("--quantization", "awq"),
        ("--quantization", "fp8", "--enable-lora"),
        ("--lora-backend", "triton", "--enable-lora"),
    ],
    ids=" ".join,
)
def test_other_weights_and_adapter_kernels_are_refused_on_any_platform(resolve, monkeypatch, flags):
    # The CPU platform would refuse them first.
    monkeypatch.setattr("sglang_plugin.platforms.registration.configure", lambda args: None)
    with pytest.raises(ValueError, match=f"Jet-Nemotron .* {flags[0]} {flags[1]}.*{WAY_OUT}"):
        resolve(jet.TINY, *flags)
