"""Jet-Nemotron 2B with random weights through SGLang: twinhull's model beside SGLang's own.

Both servers run at once on the twinhull CUDA platform, with the same flags, and take turns.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from sglang_plugin.flags import JET_VARIABLE
from testbed.cases.jet_nemotron import config_dict, random_tensors
from testbed.logprobs import random_prompts
from testbed.sglang_server import SglangServer

REQUESTS, PROMPT_TOKENS, DECODE_STEPS, ROUNDS = 32, 4096, 96, 2
CONTENDERS = {"twinhull": "on", "SGLang's own": "off"}
FLAGS = (
    *("--attention-backend", "triton", "--skip-tokenizer-init", "--stream-interval", DECODE_STEPS),
    *("--chunked-prefill-size", 8192, "--disable-radix-cache", "--cuda-graph-bs-decode", REQUESTS),
)
POOLS = (  # every request fits, and so does the other server
    *("--max-total-tokens", 48 * PROMPT_TOKENS, "--max-mamba-cache-size", 2 * REQUESTS),
    *("--mem-fraction-static", 0.99),
)
CONFIG = config_dict("2B")


def write_checkpoint(folder: Path) -> None:
    save_file(random_tensors(CONFIG), folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))


def check_agreement(servers: dict[str, SglangServer]) -> None:
    """On a prompt inside the window, where SGLang's own model is right."""
    prompts = random_prompts([1100], CONFIG["vocab_size"])
    ours, theirs = (
        torch.tensor(server.generate(prompts, 1, prompt_logprobs=True)[0].prompt_logprobs)
        for server in servers.values()
    )
    error, spread = (ours - theirs).abs().mean(), theirs.std()
    print(f"log-probabilities differ by {error:.3f} on average, in a spread of {spread:.2f}")
    if not error < 0.2 * spread:
        raise AssertionError("the two models disagree")
    if [bool(server.usage()) for server in servers.values()] != [True, False]:
        raise AssertionError(f"{JET_VARIABLE} did not choose the model")


def answer_times(server: SglangServer, prompt: list[int]) -> tuple[float, float]:
    """When one client sees its first token, and its last."""
    sampling = {"temperature": 0, "max_new_tokens": 1 + DECODE_STEPS, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    seen = {}
    for line in server.request("/generate", body, stream=True).iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            count = json.loads(line.removeprefix(b"data: "))["meta_info"]["completion_tokens"]
            seen[count] = time.perf_counter()
    if not {1, 1 + DECODE_STEPS} <= seen.keys():
        raise AssertionError(f"a request was answered at {list(seen)}:\n{server.log()[-4000:]}")
    return seen[1], seen[1 + DECODE_STEPS]


def tokens_per_second(server: SglangServer) -> tuple[float, float]:
    """Prefill, until every client has its first token; and decode, from then on."""
    prompts = random_prompts([PROMPT_TOKENS] * REQUESTS, CONFIG["vocab_size"])
    server.flush_cache()
    start = time.perf_counter()
    with ThreadPoolExecutor(REQUESTS) as clients:
        times = list(clients.map(partial(answer_times, server), prompts))
    prefilled, finished = map(max, zip(*times, strict=True))
    prefill, decode = prefilled - start, finished - prefilled
    return REQUESTS * PROMPT_TOKENS / prefill, REQUESTS * DECODE_STEPS / decode


def compare(servers: dict[str, SglangServer]) -> None:
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in servers}
    for _ in range(ROUNDS):
        for name, server in servers.items():
            rates[name].append(tokens_per_second(server))
            print("{}: prefill {:,.0f}, decode {:,.0f}".format(name, *rates[name][-1]), flush=True)
    print(f"{torch.cuda.get_device_name()}, {REQUESTS} requests of {PROMPT_TOKENS} tokens")
    for column, phase in enumerate(("prefill", "decode")):
        ours, theirs = (statistics.mean(row[column] for row in rows) for rows in rates.values())
        print(f"{phase}: {ours:,.0f} against {theirs:,.0f} tokens/s, {ours / theirs:.2f}×")


def main(before_timing: Callable[[], None] = lambda: None) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_checkpoint(folder)
        servers = {}
        for name, switch in CONTENDERS.items():
            env = {JET_VARIABLE: switch}
            servers[name] = SglangServer(folder, *FLAGS, gpu=True, env=env, pools=POOLS)
            stack.push(servers[name].__exit__)
        for server in servers.values():  # they start side by side
            server.__enter__()
        check_agreement(servers)
        for server in servers.values():
            tokens_per_second(server)  # compiles what the timed runs need
        before_timing()
        compare(servers)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")
    main()
