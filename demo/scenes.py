"""What the demo asks of each model. Every answer is checked, so a broken install cannot pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from testbed.cases import jet_nemotron, smollm, smolvlm, sparse_mla, sparse_mla_reference
from testbed.logprobs import logprob_errors
from testbed.server import Server

ON_GPU = torch.cuda.is_available()  # where the engines serve in bf16, not float32
SPARSE_FAMILY = "glm_moe_dsa"


@dataclass(frozen=True)
class Scene:
    title: str
    checkpoint: Callable[[], Path]
    play: Callable[[Server], None]
    operator: str | None = None  # one of ours that must have run


def show(label: str, text: object) -> None:
    print(f"  {label:<11}{text}", flush=True)


def _expect(words: tuple[str, ...], answer: str) -> None:
    show("answer", answer.strip())
    if missing := [word for word in words if word.lower() not in answer.lower()]:
        raise AssertionError(f"the answer does not mention {' or '.join(missing)}")


def _chat(server: Server) -> None:
    show("question", smollm.QUESTION)
    _expect((smollm.EXPECTED_WORD,), server.chat(smollm.QUESTION, max_tokens=24))


def _sparse_mla(server: Server) -> None:
    prompt = sparse_mla_reference.prompts(SPARSE_FAMILY)[0]
    show("prompt", f"{len(prompt)} random words; each attends to its top {sparse_mla.TOPK}")
    answer = server.complete(prompt, sparse_mla_reference.NEW_TOKENS, prompt_logprobs=True)
    show("answer", " ".join(f"w{token}" for token in answer.tokens))
    errors = logprob_errors(answer, sparse_mla_reference.reference(SPARSE_FAMILY, answer.sequence))
    show("check", f"log-probabilities are {errors.mean():.1e} from transformers' on average")
    if ON_GPU:
        sparse_mla_reference.assert_close(SPARSE_FAMILY, [answer])
    else:
        sparse_mla_reference.assert_matches(SPARSE_FAMILY, answer)


def _jet(server: Server) -> None:
    prompt = jet_nemotron.PROMPTS[-1]
    show("prompt", f"{len(prompt)} tokens")
    answer = server.complete(prompt, jet_nemotron.NEW_TOKENS)
    show("answer", f"tokens {answer.tokens}")
    if ON_GPU:
        error, _ = jet_nemotron.assert_reproduces_in_bf16([answer])
    else:
        error = jet_nemotron.assert_reproduces([answer])
    show("check", f"log-probabilities are within {error:.1e} of the reference's")


def _vision(server: Server) -> None:
    show("picture", "a red disc on white, drawn just now")
    show("question", smolvlm.QUESTION)
    _expect(smolvlm.EXPECTED_WORDS, server.chat(smolvlm.message_content(), max_tokens=24))


SCENES = {
    "chat": Scene(f"{smollm.MODEL}, real weights", smollm.checkpoint, _chat),
    "sparse_mla": Scene(
        "Sparse MLA: a generated GLM-5 style checkpoint, random weights",
        partial(sparse_mla.checkpoint, SPARSE_FAMILY),
        _sparse_mla,
        "sparse_mla_attention",
    ),
    "jet": Scene(
        "Jet-Nemotron: a tiny checkpoint, random weights",
        lambda: jet_nemotron.TINY,
        _jet,
        "jet_core",
    ),
    "vision": Scene(
        f"Encoder attention: {smolvlm.MODEL}, real weights",
        smolvlm.checkpoint,
        _vision,
        "encoder_attention",
    ),
}


def perform(scene: Scene, serve: Callable[[Path], Server]) -> None:
    print(f"\n{scene.title}", flush=True)
    server = serve(scene.checkpoint())
    show("starting", f"{server.url} (a minute or so)")
    with server:
        scene.play(server)
        usage = sorted(server.usage())
        ran = ", ".join(f"{operator} ({backend})" for operator, backend in usage)
        show("operators", ran or "none of twinhull's: the engine has its own for this model")
        if scene.operator and scene.operator not in dict(usage):
            raise AssertionError(f"twinhull's {scene.operator} did not run")
        if not server.stop():
            raise AssertionError("the server did not stop by itself")
    show("stopped", "cleanly")
