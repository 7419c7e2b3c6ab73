"""`vllm serve` on the CPU platform: two ranks and a clean exit, and hard use."""

import re
import time

import pytest

from testbed.cases import jet_nemotron
from testbed.cases import sparse_mla_reference as reference
from testbed.cases.sparse_mla import checkpoint
from testbed.vllm_engine import FORKED_SERVER, ON_GPU, serve
from tests.support.load import CLIENTS, crowd_until_preempted, mixed_jobs, run_load
from tests.vllm_plugin.test_sparse_mla import BACKEND, RAN_ON_REFERENCE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="it needs float32")]

FAMILY = "glm_moe_dsa"


def metric(server, name, engine=r"\d+"):
    """Summed over the server's data-parallel engines, unless one is named."""
    pattern = rf'^vllm:{name}{{.*engine="{engine}".*}} (\S+)$'
    values = re.findall(pattern, server.request("/metrics").text, re.M)
    assert values, f"the server has no vllm:{name}"
    return sum(map(float, values))


def assert_survives_preemption(server, job, clients=CLIENTS):
    crowd_until_preempted(server, job, lambda: metric(server, "num_preemptions_total"), clients)


def assert_holds_no_cache(server):
    deadline = time.monotonic() + 60
    while metric(server, "kv_cache_usage_perc") or metric(server, "num_requests_running"):
        assert time.monotonic() < deadline, "an abandoned request still holds its cache"
        time.sleep(0.2)


@pytest.mark.exhaustive
def test_sparse_mla_on_two_ranks_exits_cleanly():
    """Its processes are spawned, as by default, so each must find the backend's name by itself."""
    flags = ["--attention-backend", BACKEND, "--tensor-parallel-size", 2]
    with serve(checkpoint(FAMILY), *flags, "--max-num-batched-tokens", 48) as server:
        for prompt in reference.prompts(FAMILY):
            answer = server.complete(prompt, reference.NEW_TOKENS, prompt_logprobs=True)
            reference.assert_matches(FAMILY, answer)
        hit = server.complete(reference.prompts(FAMILY)[0], reference.NEW_TOKENS)
        reference.assert_matches(FAMILY, hit)
        assert hit.cached_tokens == 128
        assert server.usage() >= RAN_ON_REFERENCE
        assert server.stop()
        assert server.process.returncode == 0
        assert "all workers exited gracefully" in server.log()
        assert not re.findall(".*(?:Traceback|force kill|leaked).*", server.log())


def test_sparse_mla_under_load():
    flags = ["--block-size", 16, "--num-gpu-blocks-override", 20, "--max-model-len", 256]
    with serve(
        checkpoint(FAMILY), *flags, "--max-num-batched-tokens", 64, **FORKED_SERVER
    ) as server:
        run_load(server, reference.jobs(FAMILY))
        assert_survives_preemption(server, (reference.prompts(FAMILY)[-1], reference.NEW_TOKENS))
        assert_holds_no_cache(server)
        assert server.usage() >= RAN_ON_REFERENCE


def test_jet_nemotron_under_load():
    flags = ["--num-gpu-blocks-override", 64, "--max-model-len", 256]
    with serve(jet_nemotron.TINY, *flags, **FORKED_SERVER) as server:
        jobs = mixed_jobs(jet_nemotron.config_dict()["vocab_size"])
        run_load(server, jobs)
        assert_survives_preemption(server, (jobs[0][0][:56], 16))
        assert_holds_no_cache(server)
        assert ("jet_core", "reference") in server.usage()
