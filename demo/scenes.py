"""What the demo asks of each model. Every answer is checked, so a broken install cannot pass."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from demo.progress import show, waiting
from testbed.cases import (
    deepseek_v4,
    deepseek_v4_reference,
    glm53,
    glm53_reference,
    jet_nemotron,
    smollm,
    smolvlm,
    sparse_mla,
    sparse_mla_reference,
)
from testbed.logprobs import logprob_errors, reference_logprobs
from testbed.server import Server

ON_GPU = torch.cuda.is_available()  # where the engines serve in bf16, not float32
SPARSE_FAMILY = "glm_moe_dsa"


@dataclass(frozen=True)
class Scene:
    title: str
    checkpoint: Callable[[], Path]
    play: Callable[[Server], str]  # returns what it found, and raises if that is wrong
    operator: str | None = None  # one of ours that must have run


def gap(error: float, reference: str) -> str:
    """A model with random weights says nothing readable, so this is its whole result."""
    return f"log-probabilities within {error:.1e} of {reference}"


def _chat_about(server: Server, question: str, content: object, words: tuple[str, ...]) -> str:
    with waiting("question", question):
        answer = server.chat(content, max_tokens=24)
    show("answer", answer.strip())
    if missing := [word for word in words if word.lower() not in answer.lower()]:
        raise AssertionError(f"the answer does not mention {' or '.join(missing)}")
    return f"the answer mentions {' and '.join(words)}"


def _chat(server: Server) -> str:
    return _chat_about(server, smollm.QUESTION, smollm.QUESTION, (smollm.EXPECTED_WORD,))


def _sparse_mla(server: Server) -> str:
    with waiting("prompt", f"random tokens, each of which attends to its top {sparse_mla.TOPK}"):
        prompt = sparse_mla_reference.prompts(SPARSE_FAMILY)[0]
        answer = server.complete(prompt, sparse_mla_reference.NEW_TOKENS, prompt_logprobs=True)
    errors = logprob_errors(answer, sparse_mla_reference.reference(SPARSE_FAMILY, answer.sequence))
    if ON_GPU:  # near-ties swap in bf16, so only the mean has a bound
        sparse_mla_reference.assert_close(SPARSE_FAMILY, [answer])
        return gap(float(errors.mean()), "transformers', on average")
    sparse_mla_reference.assert_matches(SPARSE_FAMILY, answer)
    return gap(float(errors.max()), "transformers'")


def _pooled(case: ModuleType, server: Server) -> str:
    """`case` is the reference of a model that selects among pools of tokens."""
    with waiting("prompt", "random tokens, more than the model attends to"):
        answer = server.complete(case.prompts()[0], case.NEW_TOKENS, prompt_logprobs=True)
    errors = logprob_errors(answer, reference_logprobs(case.model(), answer.sequence))
    if ON_GPU:
        case.assert_close([answer])
        return gap(float(errors.mean()), "transformers', on average")
    case.assert_matches(answer)
    return gap(float(errors.max()), "transformers'")


def _jet(server: Server) -> str:
    prompt = jet_nemotron.PROMPTS[-1]
    with waiting("prompt", f"{len(prompt)} random tokens"):
        answer = server.complete(prompt, jet_nemotron.NEW_TOKENS)
    if ON_GPU:
        return gap(jet_nemotron.assert_reproduces_in_bf16([answer])[0], "the float32 formulas'")
    return gap(jet_nemotron.assert_reproduces([answer]), "the authors' code's")


def _vision(server: Server) -> str:
    show("picture", "a red disc on white, drawn just now")
    return _chat_about(server, smolvlm.QUESTION, smolvlm.message_content(), smolvlm.EXPECTED_WORDS)


SCENES = {
    "chat": Scene(f"{smollm.MODEL}, real weights", smollm.checkpoint, _chat),
    "sparse_mla": Scene(
        "Sparse MLA: a generated GLM-5 style checkpoint, random weights",
        partial(sparse_mla.checkpoint, SPARSE_FAMILY),
        _sparse_mla,
        "sparse_mla_attention",
    ),
    "deepseek_v4": Scene(
        "DeepSeek V4: a generated checkpoint, random weights",
        deepseek_v4.checkpoint,
        partial(_pooled, deepseek_v4_reference),
        "gated_pool",
    ),
    "glm53": Scene(
        "GLM-5.3-Flash: a generated checkpoint, random weights",
        glm53.checkpoint,
        partial(_pooled, glm53_reference),
        "pools_to_tokens",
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


def perform(scene: Scene, serve: Callable[[Path], Server]) -> str:
    with waiting("model", "downloading or generating"):
        model = scene.checkpoint()
    with ExitStack() as stack:
        with waiting("server", "starting, which can take a minute"):
            server = stack.enter_context(serve(model))
        result = scene.play(server)
        show("check", result)
        usage = sorted(server.usage())
        ran = ", ".join(f"{operator} ({backend})" for operator, backend in usage)
        show("operators", ran or "none of twinhull's: the engine has its own for this model")
        if scene.operator and scene.operator not in dict(usage):
            raise AssertionError(f"twinhull's {scene.operator} did not run")
        if not server.stop():
            raise AssertionError("the server did not stop by itself")
    show("stopped", "cleanly")
    return result
