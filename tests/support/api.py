"""What both engines' OpenAI-compatible routes must do, beside transformers.

A test file subclasses `CommonRequests` and provides `server`, serving `tiny_llama` in float32,
and `model`, which is transformers' model of it.
"""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from testbed.cases.tiny_llama import VOCAB_SIZE
from testbed.logprobs import assert_matches, reference_logprobs
from testbed.server import MODEL_NAME, completion_body

PROMPT = [71, 72, 8, 200, 8, 31]
PROMPT_TEXT = "hi"
TOLERANCE = 1e-3


def choices(server, max_tokens=8, **options):
    """Greedy unless `options` say otherwise."""
    return server.post("/v1/completions", **completion_body(PROMPT, max_tokens) | options)[
        "choices"
    ]


def tokens(server, max_tokens=8, **options):
    return choices(server, max_tokens, **options)[0]["token_ids"]


@torch.no_grad()
def greedy(model, count=8, adjust=None, prompt=PROMPT):
    """transformers' continuation. `adjust(ids, logits)` is a logits processor."""
    ids = torch.tensor([prompt])
    for _ in range(count):
        logits = model(ids).logits[:, -1]
        best = (adjust(ids, logits) if adjust else logits).argmax(-1, keepdim=True)
        ids = torch.cat([ids, best], dim=1)
    return ids[0, len(prompt) :].tolist()


def best_beams(model, width, count):
    found = model.generate(
        torch.tensor([PROMPT]),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=count,
        do_sample=False,
    )
    return found[:, len(PROMPT) :].tolist()


def assert_refused(server, model, path, body, cause):
    """A 4xx that names the cause, from a server that then still answers right."""
    response = server.request(path, {"model": MODEL_NAME} | body)
    assert 400 <= response.status_code < 500, response.text
    assert re.search(cause, response.text), response.text
    assert tokens(server, 2) == greedy(model, 2)


def streamed(server, path, body):
    with server.request(path, body | {"stream": True}, stream=True) as response:
        lines = [line.removeprefix(b"data: ") for line in response.iter_lines() if line]
    assert lines.pop() == b"[DONE]"
    return list(map(json.loads, lines))


class CommonRequests:
    PENALISES_THE_PROMPT = True  # whether repetition_penalty counts the prompt's tokens

    def test_log_probabilities_of_the_prompt_and_the_answer(self, server, model):
        answer = server.complete(PROMPT, prompt_logprobs=True)
        assert_matches(answer, reference_logprobs(model, answer.sequence), TOLERANCE)

    def test_top_log_probabilities(self, server, model):
        body = {"messages": [{"role": "user", "content": PROMPT_TEXT}], "temperature": 0}
        reply = server.post(
            "/v1/chat/completions", **body, max_tokens=1, logprobs=True, top_logprobs=5
        )
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        expected = reference_logprobs(model, PROMPT[:2])[-1].topk(5).values.tolist()
        assert [entry["logprob"] for entry in top] == pytest.approx(expected, abs=TOLERANCE)

    @pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9, "min_p": 0.01}], ids=str)
    def test_a_seed_fixes_the_sample_whatever_runs_beside_it(self, server, options):
        def sample(seed):
            return tokens(server, temperature=1, seed=seed, **options)

        seeds = [1, 2, -2, 2**63 - 1, 1 + 2**32]
        alone = list(map(sample, seeds))
        with ThreadPoolExecutor(len(seeds)) as clients:
            assert list(clients.map(sample, seeds)) == alone
        assert len(set(map(tuple, alone))) == len(seeds)

    @pytest.mark.parametrize(
        ("options", "warper"),
        [
            ({"top_k": 3}, transformers.TopKLogitsWarper(3)),
            ({"top_p": 0.3}, transformers.TopPLogitsWarper(0.3)),
            ({"min_p": 0.4}, transformers.MinPLogitsWarper(0.4)),
        ],
        ids=["top_k", "top_p", "min_p"],
    )
    def test_samples_follow_the_truncated_distribution(self, server, model, options, warper):
        draws, temperature = 128, 0.7
        logits = reference_logprobs(model, PROMPT)[-1:] / temperature
        expected = warper(None, logits)[0].softmax(-1)
        found = choices(server, 1, n=draws, seed=0, temperature=temperature, **options)
        counts = Counter(choice["token_ids"][0] for choice in found)
        assert len(found) == draws
        assert len(counts) > 1
        assert set(counts) == set(expected.nonzero().flatten().tolist())
        for token, count in counts.items():
            mean = draws * expected[token]
            assert abs(count - mean) <= 4 * mean.sqrt()

    def test_repetition_penalty(self, server, model):
        skipped = None if self.PENALISES_THE_PROMPT else len(PROMPT)
        expected = greedy(model, adjust=transformers.RepetitionPenaltyLogitsProcessor(0.2, skipped))
        assert expected != greedy(model)
        assert tokens(server, repetition_penalty=0.2) == expected

    @pytest.mark.parametrize(("frequency", "presence"), [(-2, 0), (0, -2)])
    def test_frequency_and_presence_penalties(self, server, model, frequency, presence):
        def penalise(ids, logits):
            counts = ids[0, len(PROMPT) :].bincount(minlength=VOCAB_SIZE)
            return logits - frequency * counts - presence * (counts > 0)

        expected = greedy(model, 16, penalise)
        assert expected != greedy(model, 16)
        found = tokens(server, 16, frequency_penalty=frequency, presence_penalty=presence)
        assert found == expected

    def test_logit_bias(self, server, model):
        bias = {greedy(model, 1)[0]: -100.0, 9: 2.5}
        adjust = transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in bias.items()})
        assert tokens(server, logit_bias=bias) == greedy(model, adjust=adjust)

    def test_stop_tokens_and_min_tokens(self, server, model):
        plain = greedy(model)
        stopping = {"stop_token_ids": [plain[2]], "ignore_eos": False}
        assert tokens(server, **stopping) == plain[:3]
        adjust = transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 8, plain[2])
        assert tokens(server, min_tokens=8, **stopping) == greedy(model, adjust=adjust)

    def test_a_stop_string(self, server):
        (choice,) = choices(server, logit_bias={64: 100}, stop=["aaa"])
        assert (choice["token_ids"], choice["text"]) == ([64] * 3, "")

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_a_json_schema(self, server, temperature):
        schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
        response_format = {"type": "json_schema", "json_schema": schema}
        text = server.chat(PROMPT_TEXT, response_format=response_format, temperature=temperature)
        assert json.loads(text) in ("yes", "no")

    def test_a_stream_adds_up_to_the_whole_answer(self, server):
        events = streamed(server, "/v1/completions", completion_body(PROMPT, 8))
        text = "".join(event["choices"][0]["text"] for event in events)
        assert text == choices(server)[0]["text"]

    def test_the_responses_and_messages_routes_agree_with_chat(self, server):
        expected = server.chat(PROMPT_TEXT, 8)
        assert expected.strip()
        reply = server.post("/v1/responses", input=PROMPT_TEXT, max_output_tokens=8, temperature=0)
        assert reply["output"][0]["content"][0]["text"] == expected
        messages = [{"role": "user", "content": PROMPT_TEXT}]
        reply = server.post("/v1/messages", messages=messages, max_tokens=8, temperature=0)
        assert reply["content"][0]["text"] == expected

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({"prompt": [-1]}, "-1|greater than or equal to 0"),
            ({"prompt": [5, VOCAB_SIZE]}, f"{VOCAB_SIZE}.* vocabulary"),
            ({"prompt": ""}, "empty"),
            ({"prompt": [5] * 2000}, "length"),
            ({"stop_token_ids": [-1], "min_tokens": 1}, "stop_token_ids"),
            ({"stop_token_ids": [VOCAB_SIZE], "min_tokens": 1}, "stop_token_ids"),
            ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
            ({"logit_bias": {-1: 1}}, "logit_bias"),
            ({"logprobs": VOCAB_SIZE + 1}, "logprobs"),
            ({"seed": 2**64}, "seed"),
            ({"n": 0}, r"\bn\b"),
            ({"top_p": 0}, "top_p"),
            ({"temperature": 1, "repetition_penalty": 1e-300}, "repetition_penalty|penalties"),
        ],
        ids=lambda value: str(value)[:40],
    )
    def test_a_bad_completion_is_refused(self, server, model, options, cause):
        body = completion_body(PROMPT, 4) | options
        assert_refused(server, model, "/v1/completions", body, cause)
