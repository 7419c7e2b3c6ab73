"""Requests that vLLM would admit, and that would then end the engine or get a wrong answer.

Its CPU sampler keeps each option in a table of fixed width and type, and raises in the worker for
what does not fit.
"""

from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.cpu import logits_processors as sampler

_INT64 = range(-(2**63), 2**63)
_MOST_TOKENS = 2**30  # with the prompt's length, it still fits int32
_LARGEST_FACTOR = 1e20  # scaled by this and by the temperature, a logit still fits float32


def check_request(request: Any, vocabulary: int) -> None:
    """Raises what vLLM answers with a 400. `request` is about to be sent to the engine."""
    _check_prompt(request, vocabulary)
    if (params := request.sampling_params) is not None:
        _check_tables(params)
        _check_numbers(params)
        _check_that_a_token_is_left(params, vocabulary)
        _check_extras(params)
    _check_that_it_arrives(request)


def _require(holds: bool, option: str, rule: str) -> None:
    if not holds:
        raise VLLMValidationError(f"{option} {rule}.", parameter=option)


def _check_prompt(request: Any, vocabulary: int) -> None:
    """For a multimodal model, vLLM admits every id of the tokenizer, which may have more."""
    tokens = list(request.prompt_token_ids or ())
    for feature in request.mm_features or ():
        start, length = feature.mm_position.offset, feature.mm_position.length
        tokens[start : start + length] = [0] * length
    largest = max(tokens, default=0)
    _require(largest < vocabulary, "prompt", f"has the token id {largest}, past the vocabulary")


def _stops_held_back(params: SamplingParams) -> set[int]:
    return params.all_stop_token_ids if params.min_tokens else set()


def _check_tables(params: SamplingParams) -> None:
    tables = {
        "allowed_token_ids": (params.allowed_token_ids, sampler.MAX_NUM_ALLOWED_TOKEN_IDS),
        "logit_bias": (params.logit_bias, sampler.MAX_NUM_LOGIT_BIAS_TOKENS),
        "stop_token_ids": (_stops_held_back(params), sampler.MAX_NUM_STOP_TOKEN_IDS),
    }
    for option, (entries, most) in tables.items():
        _require(len(entries or ()) <= most, option, f"may have at most {most} entries")


def _check_numbers(params: SamplingParams) -> None:
    _require(params.seed is None or params.seed in _INT64, "seed", "must fit in 64 bits")
    _require(params.max_tokens <= _MOST_TOKENS, "max_tokens", f"must be at most {_MOST_TOKENS}")
    low, high = 1 / _LARGEST_FACTOR, _LARGEST_FACTOR
    in_range = low <= params.repetition_penalty <= high
    _require(in_range, "repetition_penalty", f"must be from {low:g} to {high:g}")
    in_range = all(abs(bias) <= high for bias in (params.logit_bias or {}).values())
    _require(in_range, "logit_bias", f"must hold numbers within ±{high:g}")


def _check_that_a_token_is_left(params: SamplingParams, vocabulary: int) -> None:
    """With none, the sampler would answer token 0."""
    words = params.bad_words_token_ids or []
    known = all(token < vocabulary for word in words for token in word)
    _require(known, "bad_words", "has a token past the vocabulary")
    forbidden = _stops_held_back(params) | {word[0] for word in words if len(word) == 1}
    allowed = params.allowed_token_ids or range(vocabulary)
    is_left = any(token not in forbidden for token in allowed)
    _require(is_left, "allowed_token_ids", "leaves no token beside bad_words and min_tokens")


def _check_extras(params: SamplingParams) -> None:
    transfer = (params.extra_args or {}).get("kv_transfer_params")
    _require(isinstance(transfer, dict | None), "kv_transfer_params", "must be an object")


def _check_that_it_arrives(request: Any) -> None:
    """The engine stops reading requests at the first that it cannot decode."""
    options = msgspec.structs.replace(request, prompt_token_ids=None, mm_features=None)
    try:
        MsgpackDecoder(type(request)).decode(MsgpackEncoder().encode(options))
    except Exception as error:
        raise VLLMValidationError(f"The request has a bad value: {error}") from error
