"""What a fresh process finds: the platform, each registration, and one message when they fail."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from testbed.cases import jet_nemotron
from testbed.logprobs import assert_matches, random_prompts, reference_logprobs
from testbed.loopback import child_environment
from testbed.vllm_engine import ON_GPU, Engine, EngineError, serve
from tests.support import hosts
from vllm_plugin import discovery

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="vLLM has its own device")]

# It borrows our platform's code, so that it can serve on this host.
VENDOR_PLUGIN = {
    "vendor.py": "def platform():\n    return 'vendor_platform.VendorPlatform'\n",
    "vendor_platform.py": (
        "from vllm_plugin.cpu.platform import TwinhullPlatform\n"
        "class VendorPlatform(TwinhullPlatform): ...\n"
    ),
    "vendor-1.dist-info/METADATA": "Name: vendor\nVersion: 1\n",
    "vendor-1.dist-info/entry_points.txt": "[vllm.platform_plugins]\nvendor = vendor:platform\n",
}
NEXT_RELEASE = {"vllm-0.36.0.dist-info/METADATA": "Name: vllm\nVersion: 0.36.0\n"}


def report_with(**variables):
    command = [sys.executable, "-m", "vllm_plugin.report"]
    return json.loads(subprocess.check_output(command, env=child_environment(**variables)))


def test_the_report_with_the_plugin_imported_before_the_engine():
    report = report_with()
    assert report["supported"]
    assert report["platform"] == "TwinhullPlatform"
    assert report["registrations"] == dict.fromkeys(
        ("sparse_mla", "jet_nemotron", "encoder_attention")
    )
    assert report["problems"] == []


def test_the_report_names_each_problem_of_a_host(tmp_path):
    files = hosts.failed_driver() | hosts.broken_platform_plugin("vllm.platform_plugins")
    path = hosts.write_files(tmp_path, files)
    report = report_with(**path, CUDA_VISIBLE_DEVICES="0", TWINHULL_ENCODER_ATTENTION="1")
    setting, plugin, gpu = report["problems"]
    assert "TWINHULL_ENCODER_ATTENTION must be one of" in setting["problem"]
    assert "'npu' failed: ImportError: libhccl.so is missing" in plugin["problem"]
    assert "nvidia-smi" in gpu["next_step"]
    assert report["platform"] == "UnspecifiedPlatform"


def test_the_cpu_does_not_stand_in_for_a_gpu_whose_driver_has_failed(tmp_path):
    env = hosts.write_files(tmp_path, hosts.failed_driver()) | {"CUDA_VISIBLE_DEVICES": "0"}
    message = "(?s)has an NVIDIA GPU that vLLM cannot use.*Failed to infer device type"
    with pytest.raises(RuntimeError, match=message), serve(jet_nemotron.TINY, env=env):
        pass


def test_a_bad_setting_stops_the_engine():
    engine = Engine(jet_nemotron.TINY, env={"TWINHULL_BACKEND": "fast"})
    with pytest.raises(EngineError, match="TWINHULL_BACKEND must be one of"), engine:
        pass


def test_the_entry_points_import_nothing_heavy():
    code = "import sys, vllm_plugin.entry; print({'torch', 'vllm', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("version", "supported"),
    [("0.35.0", True), ("0.35.2rc1.dev3+cu130", True), ("0.36.0rc1", False), ("0.34.9", False)],
)
def test_supported_versions(monkeypatch, version, supported):
    monkeypatch.setattr(discovery, "vllm_version", lambda: version)
    assert discovery.vllm_is(discovery.SUPPORTED) is supported


def test_the_platform_never_displaces_cuda(monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    from vllm_plugin import entry

    assert entry.platform() is not None
    monkeypatch.setitem(
        builtin_platform_plugins, "cuda", lambda: "vllm.platforms.cuda.CudaPlatform"
    )
    assert entry.platform() is None


def prepend_to_path(folder):
    sys.path.insert(0, folder)


def remove_triton():
    sys.modules["triton"] = None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (VENDOR_PLUGIN, "another plugin's platform (VendorPlatform) is active"),
        (VENDOR_PLUGIN | NEXT_RELEASE, "it needs vLLM 0.35, and this is 0.36.0"),
        (None, "Triton is not installed"),
    ],
    ids=["another platform", "another release", "no Triton"],
)
def test_one_message_and_other_models_are_served(tmp_path, files, message):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.2, **sizes)
    model = LlamaForCausalLM(config).to(torch.float32).eval()
    model.save_pretrained(tmp_path / "model")
    hosts.write_files(tmp_path, files or {})
    setup = partial(prepend_to_path, str(tmp_path)) if files else remove_triton
    with Engine(tmp_path / "model", setup=setup, fresh=True, skip_tokenizer_init=True) as engine:
        (answer,) = engine.generate(random_prompts([20], 64))
        notices = [line for line in engine.log().splitlines() if "twinhull: " in line]
    assert len(notices) == 2, notices
    assert message in notices[0]
    assert "so the CPU serves" in notices[1]
    assert_matches(answer, reference_logprobs(model, answer.sequence))
