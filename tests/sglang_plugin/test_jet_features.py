"""Jet-Nemotron in SGLang with LoRA adapters."""

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.cases.jet_adapters import write_adapters
from testbed.sglang_server import SglangServer

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

LOG_EVERY_STEP = ("--decode-log-interval", 1)


def test_two_adapters_and_the_base_model_in_one_batch(tmp_path):
    merged = write_adapters(tmp_path)
    every, some, refused = (tmp_path / name for name in ("every", "some", "refused"))
    flags = ("--lora-paths", f"every={every}", f"some={some}", "--admin-api-key", "test")
    with SglangServer(jet.TINY, *flags, *LOG_EVERY_STEP, gpu=True, stock=True) as server:
        reply = server.request("/load_lora_adapter", {"lora_name": "no", "lora_path": str(refused)})
        assert (reply.status_code, "w2" in reply.text) == (400, True)
        prompts, adapters = [jet.PROMPTS[-1]] * 3, ["every", "some", None]
        answers = server.generate(prompts, jet.NEW_TOKENS, True, lora_path=adapters)
        assert server.usage() == {("jet_core", "triton")}
        assert server.replayed_graphs()
    jet.assert_each_follows_its_own(answers, merged)
