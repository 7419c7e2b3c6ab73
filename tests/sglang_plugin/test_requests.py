"""No request ends a server on the twinhull platform: it gets the right answer, or a 4xx."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sglang_plugin.compat.requests import mask_dense_rows
from testbed.cases import sparse_mla, tiny_llama
from testbed.cases.tiny_llama import HIDDEN_SIZE, VOCAB_SIZE
from testbed.logprobs import reference_logprobs
from testbed.sglang_server import SglangServer
from tests.support.api import (
    PROMPT,
    TOLERANCE,
    CommonRequests,
    assert_refused,
    best_beams,
    greedy,
    streamed,
)

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def model(folder):
    return tiny_llama.write_checkpoint(folder)


@pytest.fixture(scope="module")
def server(folder, model):
    flags = ("--dtype", "float32", "--disable-radix-cache", "--enable-return-hidden-states")
    flags += ("--admin-api-key", "test")
    with SglangServer(folder, *flags, gpu=torch.cuda.is_available()) as server:
        yield server


def generate(server, sampling=GREEDY, **request):
    return server.post("/generate", sampling_params=sampling, **{"input_ids": PROMPT} | request)


def sampling(**options):
    return {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4} | options}


@pytest.mark.any_device
class TestRequests(CommonRequests):
    PENALISES_THE_PROMPT = False

    def test_beam_search(self, server, model):
        reply = generate(server, {"beam_width": 3, "n": 3, "max_new_tokens": 4})
        beams = reply["meta_info"]["beam_results"]
        assert [beam["output_ids"] for beam in beams] == best_beams(model, 3, 4)

    def test_log_probabilities_of_chosen_tokens(self, server, model):
        chosen, expected = [0, VOCAB_SIZE - 1], reference_logprobs(model, PROMPT)[-1]
        info = generate(server, return_logprob=True, token_ids_logprob=chosen)["meta_info"]
        found = [entry[0] for entry in info["output_token_ids_logprobs"][0]]
        assert found == pytest.approx(expected[chosen].tolist(), abs=TOLERANCE)
        reply = server.post(
            "/v1/score", query=PROMPT[:2], items=[PROMPT[2:]], label_token_ids=chosen
        )
        assert reply["scores"][0] == pytest.approx(expected[chosen].exp().tolist(), rel=TOLERANCE)

    def test_the_sampling_mask(self, server, model):
        reply = generate(server, {"top_k": 3, "max_new_tokens": 1}, return_sampling_mask=True)
        expected = reference_logprobs(model, PROMPT)[-1].topk(3).indices.tolist()
        assert reply["meta_info"]["output_token_sampling_mask"] == [expected]

    def test_hidden_states(self, server, model):
        found = generate(server, return_hidden_states=True)["meta_info"]["hidden_states"][0]
        expected = model.model(torch.tensor([PROMPT])).last_hidden_state[0]
        torch.testing.assert_close(torch.tensor(found), expected, atol=TOLERANCE, rtol=0)

    def test_embeddings_in_place_of_tokens_share_a_batch_with_tokens(self, server, model):
        rows = model.get_input_embeddings().weight[PROMPT].tolist()
        # A slow neighbour holds the scheduler, so that the next requests are prefilled together.
        requests = [{"input_ids": [[5] * 1000] * 8}]
        requests += [{"input_ids": None, "input_embeds": rows}, {}] * 4
        with ThreadPoolExecutor(len(requests)) as clients:
            _, *replies = clients.map(lambda request: generate(server, **request), requests)
        assert [reply["output_ids"] for reply in replies] == [greedy(model, 4)] * 8

    @pytest.mark.parametrize("grammar", [{"regex": "(yes|no)"}, {"ebnf": 'root ::= "yes" | "no"'}])
    def test_a_grammar(self, server, grammar):
        assert generate(server, grammar | {"max_new_tokens": 8})["text"] in ("yes", "no")

    def test_a_request_without_a_token_leaves_its_neighbour_alone(self, server, model):
        impossible = {"regex": "a", "min_new_tokens": 4, "max_new_tokens": 4}
        body = {"input_ids": [PROMPT] * 2, "sampling_params": [impossible, GREEDY]}
        events = streamed(server, "/generate", body)
        failed, neighbour = ({e["index"]: e for e in events}[index] for index in range(2))
        assert "no token can be sampled" in failed["meta_info"]["finish_reason"]["message"]
        assert neighbour["output_ids"] == greedy(model, 4)

    @pytest.mark.parametrize(
        ("path", "body", "cause"),
        [
            ("/generate", {"input_ids": [[5], [VOCAB_SIZE]]}, "vocabulary"),
            ("/generate", {"text": ""}, "empty"),
            ("/generate", {"input_embeds": [[0.1] * 3]}, f"{HIDDEN_SIZE} values"),
            ("/generate", {"input_embeds": [[1e300] * HIDDEN_SIZE]}, "not finite"),
            ("/generate", {"input_embeds": []}, "IndexError"),
            (
                "/generate",
                {"input_embeds": [[0.1] * HIDDEN_SIZE], "session_params": {"id": "a"}},
                "session",
            ),
            ("/generate", {"text": "a", "session_params": {"id": [1]}}, "id has a bad value"),
            ("/generate", sampling() | {"token_ids_logprob": [-1]}, "token_ids_logprob"),
            ("/generate", sampling(max_new_tokens=0) | {"return_sampling_mask": True}, "at least"),
            ("/generate", sampling(regex="("), "regex"),
            ("/generate", sampling(stop_regex="("), "unterminated"),
            ("/generate", sampling(regex="a", min_new_tokens=4, temperature=0), "no token"),
            ("/generate", sampling(temperature=1e300, min_new_tokens=1), "no token"),
            (
                "/generate",
                sampling(stop_token_ids=list(range(VOCAB_SIZE)), min_new_tokens=1, temperature=0),
                "no token",
            ),
            ("/v1/score", {"query": [], "items": [[]], "label_token_ids": [1]}, "empty"),
            ("/v1/score", {"query": [-1], "items": [[5]], "label_token_ids": [1]}, "vocabulary"),
            ("/start_expert_distribution_record", {}, "--expert-distribution-recorder-mode"),
            ("/release_memory_occupation", {}, "--enable-memory-saver"),
            ("/v1/embeddings", {"input": "a"}, "embedding model"),
            (
                "/api/generate",
                {"prompt": "a", "stream": False, "options": {"num_predict": 2.5}},
                "max_new_tokens",
            ),
        ],
        ids=lambda value: str(value)[-40:],
    )
    def test_a_bad_request_is_refused(self, server, model, path, body, cause):
        assert_refused(server, model, path, body, cause)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is refused on the CPU only")
def test_the_gpus_profilers_are_refused(server, model, tmp_path):
    body = {"activities": ["MEM"], "output_dir": str(tmp_path)}
    assert_refused(server, model, "/start_profile", body, "MEM needs a GPU")


def test_without_overlap_a_grammar_with_no_token_left_is_a_bad_request(folder, model):
    """SGLang then checks the stand-in token after the row was failed, and not before."""
    with SglangServer(folder, "--dtype", "float32", "--disable-overlap-schedule") as server:
        body = sampling(regex="a", min_new_tokens=4)
        assert_refused(server, model, "/generate", body, "no token")


def test_a_grammar_masks_the_right_tokens_of_padded_logits():
    """With the kernel that SGLang uses on a GPU."""
    from sglang.kernels.ops.grammar.bitmask_ops import apply_token_bitmask_inplace_triton

    logits = torch.zeros(2, VOCAB_SIZE + 32)[:, :VOCAB_SIZE]
    mask = torch.zeros(2, VOCAB_SIZE // 32, dtype=torch.int32)
    mask[0, 0], mask[1, 2] = 0b10, 0b1
    mask_dense_rows.wrapper(apply_token_bitmask_inplace_triton, logits, mask)
    assert logits.isfinite().nonzero().tolist() == [[0, 1], [1, 64]]


def test_a_pipeline_of_deepseek_layers_needs_no_compiler_and_outlives_a_failed_row(tmp_path):
    """SGLang's expert router, penalties and seeded sampler all call torch.compile."""
    env = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with SglangServer(sparse_mla.checkpoint("deepseek_v32"), "--pp-size", 2, env=env) as server:
        options = {"temperature": 1, "seed": 1, "repetition_penalty": 1.5}
        first = server.complete([5], **options)
        with pytest.raises(RuntimeError, match=r"400.*no token can be sampled"):
            server.complete([5], temperature=1e300, min_tokens=1)
        assert server.complete([5], **options).tokens == first.tokens
        assert ("sparse_mla_attention", "reference") in server.usage()
