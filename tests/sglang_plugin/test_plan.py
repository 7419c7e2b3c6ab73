"""`twinhull plan` against what SGLang accepts and allocates."""

import json
import sys

import pytest

from testbed.server import Server
from testbed.sglang_server import SglangServer, preload_for, unused_models
from tests.sglang_plugin.measuring import FOLDER_VARIABLE
from tests.support import plans

pytestmark = pytest.mark.slow


class MeasuredServer(Server):
    SECOND_PORT_FLAGS = SglangServer.SECOND_PORT_FLAGS

    def __init__(self, arguments, folder):
        env = {
            FOLDER_VARIABLE: str(folder),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
            "SGLANG_DISABLED_MODEL_ARCHS": unused_models(),
        }
        launcher = sys.executable, "-m", "tests.sglang_plugin.measuring"
        super().__init__([*launcher, *arguments, "--sleep-on-idle"], env, preload=preload_for({}))


@pytest.mark.parametrize(
    ("family", "kv_format"),
    [
        ("glm_moe_dsa", "fp8_ds_mla"),
        pytest.param("deepseek_v4", "plain", marks=pytest.mark.exhaustive),
        pytest.param("glm5_next", "fp8_nope", marks=pytest.mark.exhaustive),
    ],
)
def test_a_printed_command_serves_with_what_was_planned(tmp_path, family, kv_format):
    """Rows, index keys and absorbed matrices are where SGLang could differ from vLLM."""
    layout = plans.tiny_layout(family, "sglang", 2, 1, kv_format)
    _, _, *arguments = plans.shell_words(*layout["commands"])
    with MeasuredServer(arguments, tmp_path) as server:
        assert len(server.complete(range(2, 60), 2).tokens) == 2
    ranks = [json.loads(file.read_text()) for file in sorted(tmp_path.iterdir())]
    plans.assert_allocated_as_planned(layout, ranks)


def test_sglang_accepts_every_command_for_the_released_models(tmp_path):
    plans.assert_engine_accepts_released_models("sglang", tmp_path)
