"""Real SGLang servers for the tests: on the twinhull platform's CPU or GPU."""

import pkgutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from testbed.gpu_memory import SMALL_ENGINE_GIB
from testbed.logprobs import Answer
from testbed.server import Server

_MODELS_IN_USE = {
    "deepseek_nextn",
    "deepseek_v2",
    "glm4_moe",
    "glm5_next",
    "llama",
    "qwen2_5_vl",
    "jet_nemotron",
}
_READ_AFTER_THE_IMPORTS = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", "SGLANG_PP_LAYER_PARTITION"}
_SMALL_GPU_POOLS = (
    *("--max-total-tokens", 16384, "--max-mamba-cache-size", 48, "--max-running-requests", 16),
    *("--mem-fraction-static", 0.99, "--cuda-graph-bs-decode", 8),
)


def unused_models():
    """SGLang imports its hundreds of models in order to find one."""
    folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
    names = {module.name for module in pkgutil.iter_modules([str(folder)])}
    return ",".join(names - _MODELS_IN_USE)


def idle_flags(flags):
    """An idle scheduler would spin on a core that other tests need. These features poll in it."""
    polling = {"--attn-dp-size", "--disaggregation-mode", "--enable-hierarchical-cache"}
    return ("--sleep-on-idle",) if polling.isdisjoint(flags) else ()


def preload_for(variables):
    """None if a server with these variables must start from nothing: imports may read them."""
    early = variables.keys() - _READ_AFTER_THE_IMPORTS
    if early == {"TRITON_INTERPRET"}:
        return "testbed.sglang_preload_interpreted"
    return None if early else "testbed.sglang_preload"


class SglangServer(Server):
    """`sglang serve`. Unless `as_user`, with shortcuts that save most of its start-up time.

    With `gpu` it runs on twinhull's CUDA platform, or on SGLang's own if `stock`.
    """

    SECOND_PORT_FLAGS = ("--nccl-port",)

    def __init__(
        self,
        model,
        *flags,
        gpu=False,
        stock=False,
        as_user=False,
        env=None,
        pools=_SMALL_GPU_POOLS,
        gpu_gib=SMALL_ENGINE_GIB,
    ):
        given, env, preload = env or {}, dict(env or {}), None
        if gpu:
            env["TRITON_F32_DEFAULT"] = "ieee"
            if not stock:
                env["SGLANG_PLATFORM"] = "twinhull"
            elif not find_spec("flashinfer"):
                flags = ("--sampling-backend", "pytorch", *flags)
            flags = (*pools, *flags)
        else:
            env.setdefault("CUDA_VISIBLE_DEVICES", "")
        # `sglang serve` also imports the diffusion server, which an installation may lack.
        launcher = ["sglang.cli.main", "serve"] if as_user else ["sglang.launch_server"]
        if not as_user:
            env["SGLANG_DISABLED_MODEL_ARCHS"] = unused_models()
        if not as_user and not gpu:
            launcher, preload = ["testbed.sglang_forking"], preload_for(given)
            env["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive a fork
        if "--tp" in flags or "--pp-size" in flags:
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
        flags = ("--model-path", model, "--enable-cache-report", *idle_flags(flags), *flags)
        command = [sys.executable, "-m", *launcher, *flags]
        super().__init__(command, env, preload=preload, gpu_gib=gpu_gib if gpu else None)
        if "--admin-api-key" in flags:
            self.headers["Authorization"] = f"Bearer {flags[flags.index('--admin-api-key') + 1]}"

    def __exit__(self, kind=None, *exception):
        if kind is not None and self._folder.exists():  # pytest shows it beside the failure
            print(self.log()[-8000:])
        super().__exit__(kind, *exception)

    def generate(self, prompts, max_tokens, prompt_logprobs=False, **request):
        """Greedy answers to lists of token ids, which the scheduler receives together."""
        replies = self.post(
            "/generate",
            input_ids=prompts,
            sampling_params={"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0 if prompt_logprobs else -1,
            **request,
        )
        return [
            _answer(prompt, reply["meta_info"], prompt_logprobs)
            for prompt, reply in zip(prompts, replies, strict=True)
        ]

    def flush_cache(self):
        self.request("/flush_cache?timeout=60").raise_for_status()

    def retractions(self):
        """How often the scheduler has preempted requests for lack of cache."""
        return self.log().count("Retract requests")

    def replayed_graphs(self):
        """Whether every logged decode step was a CUDA graph's replay."""
        steps = [line for line in self.log().splitlines() if "Decode batch" in line]
        return bool(steps) and all("cuda graph: True" in step for step in steps)


@dataclass
class SglangAnswer(Answer):
    accepted_drafts: int = 0
    verifications: int = 0
    cached_by_tier: dict | None = None  # tokens from the "device", "host" and "storage"


def _answer(prompt, info, prompt_logprobs):
    scored_prompt = [entry[0] for entry in info["input_token_logprobs"][1:]]
    return SglangAnswer(
        prompt=list(prompt),
        tokens=[entry[1] for entry in info["output_token_logprobs"]],
        logprobs=[entry[0] for entry in info["output_token_logprobs"]],
        prompt_logprobs=scored_prompt if prompt_logprobs else None,
        cached_tokens=info["cached_tokens"],
        accepted_drafts=info.get("spec_num_correct_drafts", 0),
        verifications=info.get("spec_verify_ct", 0),
        cached_by_tier=info.get("cached_tokens_details"),
    )
