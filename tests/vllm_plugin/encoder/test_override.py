"""The override on the real layers of vLLM 0.23 and 0.35, beside a vendor's plugin."""

import json
import os
import subprocess
import sys

import pytest

from testbed.loopback import child_environment
from tests.support.wheels import unpacked_wheel
from tests.vllm_plugin.encoder import vendor

pytestmark = pytest.mark.slow

OURS_ON_A_310P = ["AscendMMEncoderAttention310", "TwinhullWhisperEncoderAttention"]
OURS_ELSEWHERE = ["TwinhullMMEncoderAttention", "TwinhullWhisperEncoderAttention"]
UNTOUCHED = ["VendorAttention", "WhisperEncoderAttention"]
ASCEND_910B = 220


def install_vendor(site):
    metadata = site / "vendor-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1\n")
    entry_points = f"[vllm.platform_plugins]\nvendor = {vendor.__name__}:platform\n"
    (metadata / "entry_points.txt").write_text(entry_points)
    return site


@pytest.fixture(scope="module", params=["0.23", "0.35"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def play(release, tmp_path_factory):
    path = [install_vendor(tmp_path_factory.mktemp("site")), os.environ.get("PYTHONPATH", "")]
    if release == "0.23":
        path.insert(0, unpacked_wheel("vllm-0.23.0"))
    with subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.scenarios"],
        env=child_environment(PYTHONPATH=os.pathsep.join(map(str, path)), OMP_NUM_THREADS="1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:

        def play(**scenario):
            print(json.dumps(scenario), file=child.stdin, flush=True)
            log = ""
            while (line := child.stdout.readline()) not in ("END\n", ""):
                log += line
            assert "RESULT" in log, log
            return json.loads(log.partition("RESULT")[2].splitlines()[0]) | {"log": log}

        yield play


@pytest.mark.parametrize("vendor_first", [False, True])
def test_ours_serves_a_310p_in_either_order(play, release, vendor_first):
    result = play(vendor_first=vendor_first)
    assert result.get("layers") == OURS_ON_A_310P, result.get("error")
    assert result["version"].startswith(release)
    assert result["platform"] == "npu"  # our CPU platform stayed off
    assert result["chip_calls"] == 5  # one for each call of a layer


@pytest.mark.parametrize(
    ("scenario", "layers"),
    [
        ({"mode": "off"}, UNTOUCHED),
        ({"soc_version": ASCEND_910B}, UNTOUCHED),
        ({"device_type": "other"}, UNTOUCHED),
        ({"soc_version": ASCEND_910B, "mode": "on"}, OURS_ELSEWHERE),
        ({"device_type": "other", "mode": "ON"}, OURS_ELSEWHERE),
    ],
)
def test_the_setting_and_the_device_decide(play, scenario, layers):
    result = play(**scenario)
    assert result.get("layers") == layers, result.get("error")
    assert result["chip_calls"] == 0


@pytest.mark.parametrize(
    ("version", "layers"),
    [("0.24.0", OURS_ON_A_310P), ("0.26.1", OURS_ON_A_310P), ("0.27.0", UNTOUCHED)],
)
def test_the_releases_that_vllm_ascend_follows_get_the_override(play, version, layers):
    """The layer of 0.24 to 0.26 is 0.23's, so that one plays their part."""
    result = play(version=version)
    assert result.get("layers") == layers, result.get("error")


def test_a_mistyped_setting_stops_vllm(play):
    assert "TWINHULL_ENCODER_ATTENTION must be one of auto, on, off" in play(mode="yes")["error"]


@pytest.mark.parametrize(
    ("scenario", "named"),
    [
        ({"d": 272}, "a head size of 272"),
        ({"mm_encoder_attn_dtype": "fp8"}, "--mm-encoder-attn-dtype fp8"),
        ({"mm_encoder_attn_backend": "FLASHINFER"}, "--mm-encoder-attn-backend FLASHINFER"),
    ],
)
def test_what_it_cannot_do_is_refused_as_the_model_is_built(play, scenario, named):
    assert f"does not support {named}" in play(**scenario)["error"]


def test_an_old_release_says_once_what_it_left_out(play, release):
    result = play()
    left_out = {feature for feature, reason in result["registrations"].items() if reason}
    assert "encoder_attention" not in left_out
    assert result["log"].count("left out sparse_mla, jet_nemotron") == (release == "0.23")
