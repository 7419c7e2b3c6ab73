"""Driving a vLLM engine step by step, so that prefill and decode are timed apart."""

import time
from typing import Any

LONGEST_ANSWER = 4096  # early requests keep decoding until the last has joined
SETTLING_STEPS = 16


class Batch:
    """Submits the prompts as it is built."""

    def __init__(self, engine: Any, name: str, prompts: list[list[int]]) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = SamplingParams(
            temperature=0,
            max_tokens=LONGEST_ANSWER,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        self._engine, self._counts = engine, {f"{name}-{i}": 0 for i in range(len(prompts))}
        self._submitted = time.perf_counter()
        for request, prompt in zip(self._counts, prompts, strict=True):
            engine.add_request(request, {"prompt_token_ids": prompt}, sampling)

    def step(self) -> None:
        for output in self._engine.step():
            if output.finished:
                raise AssertionError("a request ended before the batch was measured")
            self._counts[output.request_id] += len(output.outputs[0].token_ids)

    def run_until(self, least: int) -> tuple[float, int]:
        """Until each request has that many tokens. The seconds so far, and all their tokens."""
        while min(self._counts.values()) < least:
            self.step()
        return time.perf_counter() - self._submitted, sum(self._counts.values())

    def abort(self) -> None:
        self._engine.abort_request(list(self._counts))
