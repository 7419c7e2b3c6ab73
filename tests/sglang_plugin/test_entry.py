"""The entry points and the report, each in a fresh process."""

import json
import subprocess
import sys

import pytest
import torch

from testbed.cases.sparse_mla import checkpoint
from testbed.loopback import child_environment
from testbed.sglang_server import SglangServer, unused_models
from tests.sglang_plugin import neighbours
from tests.support import hosts

LOAD = "from sglang_plugin import entry; print(entry.platform()); entry.register()"
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="its driver works")


def python(*arguments, **variables):
    defaults = {"CUDA_VISIBLE_DEVICES": "", "SGLANG_DISABLED_MODEL_ARCHS": unused_models()}
    environment = child_environment(**defaults | variables)
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )


@pytest.fixture
def old_sglang(tmp_path):
    neighbours.write_distribution(tmp_path, "sglang", "0.5.9")
    return neighbours.on_path(tmp_path)


def test_an_unsupported_version_gets_one_message_and_no_engine_import(old_sglang):
    run = python("-c", f"{LOAD}; import sys; assert 'sglang' not in sys.modules", **old_sglang)
    assert (run.returncode, run.stdout) == (0, "None\n")
    assert run.stderr == (
        "twinhull: inactive, because it needs SGLang >=1.0.1,<1.1, and 0.5.9 is installed. "
        "Every model runs on SGLang's own code\n"
    )


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        (["--attention-backend", "twinhull_sparse_mla"], {}, "--attention-backend twinhull_"),
        (["--mm-attention-backend=twinhull"], {}, "--mm-attention-backend twinhull"),
        ([], {"SGLANG_PLATFORM": "twinhull"}, "SGLANG_PLATFORM=twinhull"),
    ],
)
def test_an_unsupported_version_stops_a_server_that_asks_for_us(
    old_sglang, flags, variables, named
):
    run = python("-c", LOAD, *flags, **old_sglang, **variables)
    assert run.returncode == 1
    assert run.stderr.startswith(f"twinhull: cannot honour {named}")
    assert run.stderr.endswith("and 0.5.9 is installed\n")


@pytest.mark.slow
def test_every_feature_installs_on_the_stock_cuda_platform():
    run = python("-m", "tests.sglang_plugin.stock_cuda")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["supported"]
    assert report["platform"] == "CudaSRTPlatform"
    assert report["platform_reason"] == "SGLang has its own CUDA platform here"
    assert report["registrations"] == dict.fromkeys(
        ["sparse_mla", "encoder_attention", "jet_nemotron", "experts"]
    )
    assert report["packages"] == ["sglang_plugin"] * 4
    # The attention backend, then the prefill and decode graphs.
    assert report["jet"] == ["triton", "disabled", "full"]
    assert report["glm"] == ["twinhull_sparse_mla", "disabled", "full"]
    ours = "twinhull_sparse_mla"
    assert report["glm_without_the_flag"] == {"80": ours, "89": ours, "90": "dsa"}
    assert report["v32_without_the_flag"] == {"80": ours, "90": "dsa", "100": "dsa"}
    stock = {"glm": "dsa", "v4": "dsv4"}
    assert report["sm120"] == stock | dict.fromkeys(("v32", "glm_in_bf16", "glm53"), ours)
    assert (report["v32_without_deep_gemm"], report["v32_with_stock_kernels"]) == (ours, "dsa")
    # The attention backend, the experts' runner, and whether ours take the place of that.
    older, newer = ([ours, "auto", is_older] for is_older in (True, False))
    assert report["fp8"] == {"80": older, "86": older, "89": newer}
    assert report["v4"] == {"80": older, "89": older, "90": ["dsv4", "flashinfer_mxfp4", False]}
    assert report["v4_with_the_flag"] == report["v4_without_deep_gemm"] == newer


@pytest.mark.slow
def test_the_report_says_why_sglangs_own_jet_nemotron_stays():
    run = python("-m", "sglang_plugin.report", TWINHULL_JET_NEMOTRON="off")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["platform"] == "TwinhullCpuPlatform"
    assert report["registrations"] == {
        "platform": None,
        "sparse_mla": None,
        "encoder_attention": None,
        "jet_nemotron": "TWINHULL_JET_NEMOTRON is off",
        "experts": None,
    }
    assert report["problems"] == []


@pytest.mark.slow
@without_a_gpu
def test_the_report_names_each_problem_of_a_host(tmp_path):
    files = hosts.failed_driver() | hosts.broken_platform_plugin("sglang.srt.platforms")
    variables = {"CUDA_VISIBLE_DEVICES": "0", "TWINHULL_ENCODER_ATTENTION": "1"}
    run = python("-m", "sglang_plugin.report", **hosts.write_files(tmp_path, files), **variables)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    setting, plugin, gpu = report["problems"]
    assert "TWINHULL_ENCODER_ATTENTION must be one of" in setting["problem"]
    assert "'npu' failed: ImportError: libhccl.so is missing" in plugin["problem"]
    assert "nvidia-smi" in gpu["next_step"]
    assert report["platform"] == "SRTPlatform"


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize("platform", ["", "twinhull"])
def test_the_cpu_does_not_stand_in_for_a_gpu_whose_driver_has_failed(tmp_path, platform):
    env = hosts.write_files(tmp_path, hosts.failed_driver())
    env |= {"CUDA_VISIBLE_DEVICES": "0", "SGLANG_PLATFORM": platform}
    server = SglangServer(checkpoint("deepseek_v32"), env=env)
    with pytest.raises(RuntimeError, match="has an NVIDIA GPU that SGLang cannot use"), server:
        pass


@pytest.mark.slow
def test_a_bad_setting_stops_the_server():
    server = SglangServer(checkpoint("deepseek_v32"), env={"TWINHULL_BACKEND": "fast"})
    with pytest.raises(RuntimeError, match="twinhull: TWINHULL_BACKEND must be one of"), server:
        pass


@pytest.mark.slow
def test_a_hook_that_does_not_apply_in_the_worker_stops_the_server(tmp_path):
    neighbours.write_plugin_that_moves_the_indexer(tmp_path)
    flags = ("--attention-backend", "twinhull_sparse_mla")
    server = SglangServer(checkpoint("deepseek_v32"), *flags, env=neighbours.on_path(tmp_path))
    reason = r"cannot honour --attention-backend twinhull_sparse_mla: .*dsa_indexer_cls takes \(new"
    with pytest.raises(RuntimeError, match=reason), server:
        pass
