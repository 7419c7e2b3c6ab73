"""`twinhull plan` against what vLLM accepts and allocates."""

import pytest
from vllm import EngineArgs

from testbed.server import Server, vllm_command
from testbed.vllm_engine import ENVIRONMENT, FORK, ON_GPU, Engine
from tests.support import plans
from tests.vllm_plugin.planned_on_cuda import parse

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="its ranks are CPU processes")]

SMALL_CACHE = {"kv_cache_memory_bytes": 2**26}
MEASURING = "tests.vllm_plugin.measuring.Measuring"


def allocated(llm):
    return llm.collective_rpc("allocated")


@pytest.mark.parametrize(
    ("family", "tp", "pp", "kv_format"),
    [
        pytest.param("deepseek_v32", 1, 1, "plain", marks=pytest.mark.exhaustive),
        ("deepseek_v32", 2, 1, "fp8_ds_mla"),
        ("glm_moe_dsa", 1, 1, "fp8_ds_mla"),
        pytest.param("deepseek_v4", 1, 1, "plain", marks=pytest.mark.exhaustive),
        ("deepseek_v4", 2, 1, "fp8_dsv4"),
        pytest.param("glm5_next", 1, 1, "fp8_nope", marks=pytest.mark.exhaustive),
        ("glm5_next", 2, 1, "plain"),
        pytest.param("jet_nemotron", 1, 1, "plain", marks=pytest.mark.exhaustive),
        ("jet_nemotron", 2, 1, "plain"),
    ],
)
def test_the_engine_allocates_what_was_planned(family, tp, pp, kv_format):
    layout = plans.tiny_layout(family, "vllm", tp, pp, kv_format)
    args, defaults = parse(plans.shell_words(*layout["commands"])), parse(["vllm", "serve", "-"])
    options = {
        k: v for k, v in vars(args).items() if hasattr(EngineArgs, k) and v != vars(defaults)[k]
    }
    with Engine(worker_extension_cls=MEASURING, defaults=SMALL_CACHE, **options) as engine:
        plans.assert_allocated_as_planned(layout, engine.call(allocated))
        [answer] = engine.generate([[5, 6, 7]], max_tokens=2)
        assert len(answer.tokens) == 2


@pytest.mark.exhaustive
def test_a_printed_command_starts_its_server():
    layout = plans.tiny_layout("glm_moe_dsa", "vllm", 1, 2, "plain")
    _, _, *arguments = plans.shell_words(*layout["commands"])
    command = vllm_command(*arguments, "--worker-extension-cls", MEASURING)
    with Server(command, ENVIRONMENT | FORK | {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        ranks = server.request("/collective_rpc", {"method": "allocated"}).json()["results"]
        plans.assert_allocated_as_planned(layout, ranks)
        assert len(server.complete(range(2, 60), 2).tokens) == 2
        assert "sparse_mla_attention" in dict(server.usage())


def test_vllm_accepts_every_command_for_the_released_models(tmp_path):
    plans.assert_engine_accepts_released_models("vllm", tmp_path)
