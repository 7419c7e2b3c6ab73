"""An engine's OpenAI-compatible server as a child process on loopback, and requests to it."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import requests
import torch
from filelock import FileLock, Timeout

from shared_ops.runtime.usage import USAGE_DIR_VARIABLE, read_kernels, read_usage
from testbed import gpu_memory
from testbed.folders import kept_folder
from testbed.forks import ForkedCommand
from testbed.logprobs import Answer
from testbed.loopback import child_environment

MODEL_NAME = "model"
START_SECONDS = 900
QUEUED_START_SECONDS = 3600  # on a shared GPU, where it may have to wait for every other test
REQUEST_SECONDS = 900
STOP_SECONDS = 60
# Below the ports that Linux and SGLang hand out. The step leaves room for those derived from one.
_PORTS = range(12_000, 20_000, 32)


def engine_variables(folder):
    """They keep one engine's usage files and compiled graphs apart, and share its other caches."""
    variables = {USAGE_DIR_VARIABLE: str(folder)}
    if torch.cuda.is_available():
        # What vLLM has learnt of each architecture saves it a second interpreter.
        (folder / "modelinfos").symlink_to(kept_folder("modelinfos"))
        variables["VLLM_CACHE_ROOT"] = str(folder)
        # DeepGEMM's kernels take nvcc 4 s each, and the engines would compile over a hundred.
        variables["DG_JIT_CACHE_DIR"] = str(kept_folder("deep-gemm"))
        variables |= {"VLLM_DEEP_GEMM_WARMUP": "skip", "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0"}
    return variables


def vllm_command(model, *flags):
    """`vllm serve`, in this interpreter's environment."""
    return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *flags]


class Server:
    """`with Server(command) as server:` adds --host, --port and --served-model-name.

    With `preload`, a `python -m` command is forked from a process that has imported that module.
    With `gpu_gib`, it waits for that much of a GPU which tests share.
    """

    SECOND_PORT_FLAGS = ()

    def __init__(self, command, env=None, ready_path="/health", preload=None, gpu_gib=None):
        self._folder = Path(tempfile.mkdtemp(prefix="twinhull-server-"))
        self._ready_path = ready_path
        self.headers = {}
        port, self._port_lock = _reserve_ports()
        self.url = f"http://127.0.0.1:{port}"
        address = ["--host", "127.0.0.1", "--port", port, "--served-model-name", MODEL_NAME]
        address += [word for flag in self.SECOND_PORT_FLAGS for word in (flag, port + 1)]
        command = [str(word) for word in (*command, *address)]
        env = child_environment(**engine_variables(self._folder) | (env or {}))
        if gpu_gib and gpu_memory.is_shared():
            command.insert(2, "testbed.shared_gpu")
            env |= gpu_memory.claim_variables(gpu_gib) | {"OMP_NUM_THREADS": "1"}
        with open(self._folder / "log", "wb") as log:
            if preload:
                self.process = ForkedCommand(command, env, log.name, preload)
                return
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        try:
            self.stop()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._port_lock.release()

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def usage(self):
        """The (operator, backend) pairs that ran."""
        return read_usage(self._folder)

    def kernels(self):
        """Our kernels compiled so far. No request should add one."""
        return read_kernels(self._folder)

    def memory_bytes(self):
        return sum(process.memory_info().rss for process in self._processes())

    def stop(self):
        """Sends SIGTERM. True if the server and all of its children then left by themselves."""
        if self.process.poll() is not None:
            return False
        processes = self._processes()
        self.process.terminate()
        deadline = time.monotonic() + STOP_SECONDS
        while self.process.poll() is None or any(map(_is_running, processes)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True

    def request(self, path, body=None, stream=False):
        """A GET, or a POST of `body`. The caller checks the status."""
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            session.headers.update(self.headers)
            method = "GET" if body is None else "POST"
            return session.request(
                method, self.url + path, json=body, stream=stream, timeout=REQUEST_SECONDS
            )

    def post(self, path, **body):
        response = self.request(path, {"model": MODEL_NAME, **body})
        if not response.ok:
            raise RuntimeError(f"{response.status_code}: {response.text}\n{self.log()[-6000:]}")
        return response.json()

    def complete(self, prompt, max_tokens=8, prompt_logprobs=False, **options):
        """A greedy `Answer` to a list of token ids."""
        body = completion_body(prompt, max_tokens) | {"echo": prompt_logprobs} | options
        reply = self.post("/v1/completions", **body)
        choice, usage = reply["choices"][0], reply["usage"]
        count, logprobs = usage["completion_tokens"], choice["logprobs"]["token_logprobs"]
        return Answer(
            prompt=list(prompt),
            tokens=choice["token_ids"][-count:],
            logprobs=logprobs[-count:],
            prompt_logprobs=logprobs[1:-count] if prompt_logprobs else None,
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
            text=choice["text"],
        )

    def chat(self, content, max_tokens=32, **options):
        """The reply's text. `content` is a string or a list of OpenAI content parts."""
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0} | options
        reply = self.post("/v1/chat/completions", max_tokens=max_tokens, **body)
        return reply["choices"][0]["message"]["content"]

    def _processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def _wait_until_ready(self):
        seconds = QUEUED_START_SECONDS if gpu_memory.is_shared() else START_SECONDS
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if self.request(self._ready_path).ok:
                    return
            time.sleep(0.3)
        raise RuntimeError(f"the server did not start:\n{self.log()[-20000:]}")


def completion_body(prompt, max_tokens):
    return {
        "model": MODEL_NAME,
        "prompt": list(prompt),
        "max_tokens": max_tokens,
        "temperature": 0,
        "logprobs": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _reserve_ports():
    """A port and its lock. An engine binds a minute later, so a free port alone is not enough."""
    folder = kept_folder("ports")
    # At random, because a port that has just been closed cannot always be bound.
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        lock = FileLock(folder / str(port), thread_local=False)
        with suppress(Timeout, OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            lock.acquire(blocking=False)
            return port, lock
    raise RuntimeError(f"no port is free in {_PORTS}")
