"""What an engine answered, and its comparison with a reference's log-probabilities."""

from dataclasses import dataclass

import torch


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]  # the continuation
    logprobs: list[float]  # of `tokens`
    prompt_logprobs: list[float] | None = None  # of `prompt[1:]`, when they were asked for
    cached_tokens: int = 0  # taken from the prefix cache
    text: str = ""

    @property
    def sequence(self):
        return self.prompt + self.tokens


@torch.no_grad()
def reference_logprobs(model, tokens, **inputs):
    """From a transformers model, `[len(tokens), vocab]`. Row i predicts token i + 1."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    ids = torch.tensor([tokens], device=model.device)
    logits = model(**{name: ids}, use_cache=False, **inputs).logits
    return logits[0].float().log_softmax(-1).cpu()


def logprob_errors(answer, reference):
    """|engine − reference| for every token that the engine scored."""
    scored = torch.tensor([*(answer.prompt_logprobs or []), *answer.logprobs])
    targets = torch.tensor(answer.sequence[1:])
    expected = reference[: len(targets)].gather(1, targets[:, None])[:, 0]
    return (scored - expected[-len(scored) :]).abs()


def assert_matches(answer, reference, tolerance=1e-3):
    """`reference` is `reference_logprobs` of `answer.sequence`; the answer must be greedy."""
    assert answer.tokens, "the engine generated nothing"
    assert len(answer.logprobs) == len(answer.tokens)
    if answer.prompt_logprobs is not None:
        assert len(answer.prompt_logprobs) == len(answer.prompt) - 1
    errors = logprob_errors(answer, reference)
    assert errors.max() <= tolerance, (
        f"{int((~(errors <= tolerance)).sum())} of {len(errors)} log-probabilities are off by more "
        f"than {tolerance}; the worst by {errors.max():.3g}, at {int(errors.argmax())}"
    )
    best = reference[len(answer.prompt) - 1 : len(answer.sequence) - 1].max(-1).values
    shortfall = (best - torch.tensor(answer.logprobs)).max()
    assert shortfall <= 3 * tolerance, f"a token is {shortfall:.3g} below the reference's best"


def random_prompts(lengths, vocab_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]
