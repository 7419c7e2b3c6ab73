"""Many clients at once, some of which hang up, against any engine's OpenAI-compatible server."""

import http.client
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from testbed.logprobs import random_prompts
from testbed.server import REQUEST_SECONDS, completion_body

CLIENTS = 32
ROUNDS = int(os.environ.get("TWINHULL_TEST_LOAD_ROUNDS", "4"))  # a hundred or so for a soak
HANG_UP_SHARE = 0.25
ABANDONED_TOKENS = 48
MOST_CROWDS = 10
ALLOWED_GROWTH_BYTES = 16 * 2**20  # of all the server's processes, in the second half


@dataclass
class LoadReport:
    finished: int = 0
    hung_up: int = 0
    worst_error: float = 0.0
    memory_bytes: list[int] = field(default_factory=list)  # after each round


def mixed_jobs(vocab_size, count=12, longest=200):
    """(prompt, max_tokens) pairs of mixed lengths. Every third prompt starts like the first."""
    draw = random.Random(0)
    lengths = [longest, 1, *(draw.randint(2, longest) for _ in range(count - 2))]
    prompts = random_prompts(lengths, vocab_size)
    for prompt in prompts[3::3]:
        prompt[: len(prompt) // 2] = prompts[0][: len(prompt) // 2]
    return [(prompt, draw.randint(1, 24)) for prompt in prompts]


def run_load(server, jobs, tolerance=1e-3, rounds=ROUNDS):
    """Asserts that every finished answer is that job's answer alone, and that memory levels off.

    Start the server with too little cache for 32 jobs, and room for any prompt plus 48 tokens.
    """
    alone = [server.complete(*job) for job in jobs]
    draw, report = random.Random(0), LoadReport()

    def client(number, hang_up_after):
        prompt, max_tokens = jobs[number]
        if hang_up_after is not None:
            return _hang_up(server, prompt, hang_up_after)
        return _difference(server.complete(prompt, max_tokens), alone[number])

    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(rounds):
            numbers = [draw.randrange(len(jobs)) for _ in range(CLIENTS)]
            lines = [draw.randrange(6) if draw.random() < HANG_UP_SHARE else None for _ in numbers]
            for number, error in zip(numbers, clients.map(client, numbers, lines), strict=True):
                if error is None:
                    report.hung_up += 1
                    continue
                assert error <= tolerance, f"job {number} is {error:.3g} from its answer alone"
                report.finished += 1
                report.worst_error = max(report.worst_error, error)
            report.memory_bytes.append(server.memory_bytes())
    print(report)
    assert report.finished
    assert report.hung_up
    growth = report.memory_bytes[-1] - max(report.memory_bytes[: (rounds + 1) // 2])
    assert growth <= ALLOWED_GROWTH_BYTES, f"memory has not levelled off: {report.memory_bytes}"
    return report


def crowd_until_preempted(server, job, preemptions, clients=CLIENTS, tolerance=1e-3):
    """Asserts that copies of `job` preempt each other, and that each gives its answer alone.

    The engines admit only prompts that fit, so `job` must need another page while it decodes.
    How far the copies overlap is up to the machine: they are sent until `preemptions()` rises.
    """
    alone, before = server.complete(*job), preemptions()
    with ThreadPoolExecutor(clients) as threads:
        for _ in range(MOST_CROWDS):
            for answer in threads.map(lambda _: server.complete(*job), range(clients)):
                assert _difference(answer, alone) <= tolerance
            if preemptions() > before:
                print(f"{preemptions() - before:.0f} preemptions")
                return
    raise AssertionError("no request was preempted")


def _difference(answer, alone):
    """The largest gap in log-probability. Tied tokens may swap; what follows then differs."""
    assert len(answer.tokens) == len(alone.tokens)
    same = [a == b for a, b in zip(answer.tokens, alone.tokens, strict=True)]
    compared = len(same) if all(same) else same.index(False) + 1
    return max(abs(a - b) for a, b in zip(answer.logprobs[:compared], alone.logprobs, strict=False))


def _hang_up(server, prompt, lines):
    """After some lines of a stream; with none, while a plain request is still waiting."""
    body = completion_body(prompt, ABANDONED_TOKENS) | {"stream": lines > 0}
    address = urlsplit(server.url).netloc
    with closing(http.client.HTTPConnection(address, timeout=REQUEST_SECONDS)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        if lines == 0:
            time.sleep(0.05)
            return
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            for _ in range(lines):
                response.readline()
