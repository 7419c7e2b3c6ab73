"""A model that twinhull does not touch, with real weights, on the CPU platform."""

import pytest

from testbed.cases import smollm
from testbed.logprobs import assert_matches, reference_logprobs
from testbed.sglang_server import SglangServer

pytestmark = pytest.mark.slow


def test_sglang_serve_answers_within_a_laptops_memory_and_exits_cleanly():
    with SglangServer(smollm.checkpoint(), "--dtype", "float32", as_user=True) as server:
        assert smollm.EXPECTED_WORD in server.chat(smollm.QUESTION)
        answer = server.complete(smollm.chat_prompt(), prompt_logprobs=True)
        assert_matches(answer, reference_logprobs(smollm.reference_model(), answer.sequence))
        assert server.memory_bytes() < 6 << 30
        assert server.usage() == set()
        assert server.log().count("so the CPU serves") == 1
        assert server.stop()
