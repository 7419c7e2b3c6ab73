"""Real vLLM for tests: on twinhull's CPU platform without a GPU, on stock CUDA with one.

`Engine` runs `vllm.LLM` in a child process, and `serve` runs `vllm serve`.
"""

import multiprocessing
import shutil
import tempfile
import traceback
import zlib
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from shared_ops.runtime.usage import read_kernels, read_usage
from testbed import forks
from testbed.gpu_memory import SMALL_ENGINE_GIB, claim_until_exit, claim_variables
from testbed.logprobs import Answer
from testbed.loopback import child_environment
from testbed.server import STOP_SECONDS, Server, engine_variables, vllm_command

ON_GPU = torch.cuda.is_available()

# Small enough to share a host or a GPU with other tests.
DEFAULTS = {
    "dtype": "bfloat16" if ON_GPU else "float32",
    "max_model_len": 1024,
    "max_num_seqs": 32,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.05,
}
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TRITON_F32_DEFAULT": "ieee"}
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # spares each worker its imports
FORKED_SERVER = {"env": FORK, "preload": "testbed.vllm_preload"}
_GREEDY = {
    "temperature": 0,
    "logprobs": 0,
    "prompt_logprobs": 0,
    "ignore_eos": True,
    "detokenize": False,
}


def serve(model, *flags, env=None, defaults=DEFAULTS, preload=None, gpu_gib=SMALL_ENGINE_GIB):
    """`with serve(model, "--flag", "value") as server`. Flags override `defaults`.

    With `preload` it is forked, as an `Engine` is.
    """
    default_flags = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in defaults.items()
        if f"--{name.replace('_', '-')}" not in flags
    ]
    flags = *default_flags, "--enable-prompt-tokens-details", *flags
    command, env = vllm_command(model, *flags), ENVIRONMENT | (env or {})
    return Server(command, env, preload=preload, gpu_gib=gpu_gib)


def engine_config(model, **options):
    """What vLLM makes of these options before it starts a worker, in this process."""
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(model=str(model), max_model_len=256, **options).create_engine_config()


def tensorized(path):
    """The options of an `Engine` that loads this file of vLLM's tensorizer."""
    stored = {
        "load_format": "tensorizer",
        "model_loader_extra_config": {"tensorizer_uri": str(path)},
    }
    return stored | {"setup": None if ON_GPU else _number_the_cpu}


def _number_the_cpu():
    """That loader asks for the accelerator's index."""
    torch.accelerator.current_device_index = lambda: 0


class EngineError(RuntimeError):
    """The child's traceback, and the end of its log."""


class Engine:
    """`with Engine(model, **options_of_LLM) as engine`. Options override `defaults`.

    `setup` is a module-level function that runs in the child before plugins load. Without a GPU
    the child is forked from a process that has imported `preload`, and with it vLLM, which
    saves most of the start-up; `fresh=True` starts it from nothing. `gpu_gib` is as for a `Server`.
    """

    def __init__(
        self,
        model,
        *,
        env=None,
        setup=None,
        fresh=False,
        preload="testbed.vllm_preload",
        defaults=DEFAULTS,
        gpu_gib=SMALL_ENGINE_GIB,
        **options,
    ):
        self._folder = Path(tempfile.mkdtemp(prefix="twinhull-engine-"))
        (self._folder / "log").touch()
        context = multiprocessing.get_context("spawn" if fresh or ON_GPU else "forkserver")
        environment = child_environment(
            **ENVIRONMENT
            | engine_variables(self._folder)
            | claim_variables(gpu_gib)
            | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            | ({} if ON_GPU else FORK)
            | (env or {})
        )
        options = {"model": str(model), "disable_log_stats": False} | defaults | options
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=_run_engine, args=(child_pipe, self._folder / "log", environment, setup, options)
        )
        with forks.forking_from(preload):
            self._process.start()
        child_pipe.close()

    def __enter__(self):
        try:
            self._receive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        processes = []
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self._process.pid)
            processes = [root, *root.children(recursive=True)]
        self._pipe.close()
        self._process.join(STOP_SECONDS)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def generate(self, prompts, max_tokens=8, prompt_logprobs=True, **sampling):
        """An `Answer` to each prompt, in one batch; greedy unless `sampling` says otherwise.

        A prompt is a list of token ids or anything that `LLM.generate` takes, such as a dict with
        `multi_modal_data`. vLLM skips the prefix cache when asked for prompt log-probabilities.
        """
        asked = {"max_tokens": max_tokens, "prompt_logprobs": 0 if prompt_logprobs else None}
        return self.call(_generate, prompts, _GREEDY | asked | sampling)

    def generate_with(self, adapters, prompts, max_tokens=8):
        """One batch of prompts, each with the LoRA adapter in its folder, or with None."""
        return self.call(_generate, prompts, _GREEDY | {"max_tokens": max_tokens}, adapters)

    def add_adapter(self, folder):
        self.call(_add_adapter, folder)

    def call(self, function, *args):
        """The result of the module-level `function(llm, *args)` in the child."""
        self._pipe.send((function, args))
        return self._receive()

    def counter(self, name):
        """One of vLLM's counters, such as "vllm:num_preemptions"."""
        return self.call(_counter, name)

    def reset_prefix_cache(self):
        assert self.call(_reset_prefix_cache)

    def usage(self):
        """The (operator, backend) pairs that ran."""
        return read_usage(self._folder)

    def kernels(self):
        """Our kernels compiled so far. No request should add one."""
        return read_kernels(self._folder)

    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def _receive(self):
        try:
            error, result = self._pipe.recv()
        except EOFError:
            error, result = "the engine's process died", None
        if error:
            raise EngineError(f"{self.log()[-12000:]}\n{error}")
        return result


def _run_engine(pipe, log_path, environment, setup, options):
    forks.take_over(log_path, environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        if setup is not None:
            setup()
        from vllm import LLM
        from vllm.model_executor.models import registry

        if ON_GPU:  # as vllm_preload.py does for the forked engines
            registry._run_in_subprocess = lambda inspect: inspect()
        claim_until_exit()
        llm = LLM(**options)
    except Exception:
        pipe.send((traceback.format_exc(), None))
        return
    pipe.send((None, None))
    with suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                pipe.send((None, function(llm, *args)))
            except Exception:
                pipe.send((traceback.format_exc(), None))
    llm.llm_engine.engine_core.shutdown()


def _generate(llm, prompts, sampling, adapters=None):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    adapted = adapters and [folder and _lora_request(folder) for folder in adapters]
    params = SamplingParams(**sampling)
    return list(map(_answer, llm.generate(prompts, params, use_tqdm=False, lora_request=adapted)))


def _add_adapter(llm, folder):
    llm.llm_engine.add_lora(_lora_request(folder))


def _lora_request(folder):
    from vllm.lora.request import LoRARequest

    return LoRARequest(str(folder), 1 + zlib.crc32(bytes(folder)) % 2**30, str(folder))


def _answer(output):
    def chosen(tokens, tables):
        return [table[token].logprob for token, table in zip(tokens, tables, strict=True)]

    prompt, completion = list(output.prompt_token_ids), output.outputs[0]
    scores = output.prompt_logprobs
    return Answer(
        prompt=prompt,
        tokens=list(completion.token_ids),
        logprobs=chosen(completion.token_ids, completion.logprobs),
        prompt_logprobs=chosen(prompt[1:], scores[1:]) if scores else None,
        cached_tokens=output.num_cached_tokens or 0,
        text=completion.text,
    )


def _counter(llm, name):
    (metric,) = (metric for metric in llm.get_metrics() if metric.name == name)
    return metric.values if hasattr(metric, "values") else metric.value


def _reset_prefix_cache(llm):
    return llm.reset_prefix_cache()
