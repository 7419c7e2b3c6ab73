"""SGLang's real model runner on the CPU, without a scheduler or a server: it starts in a second.

Each runner is forked from a process that has imported SGLang, whose state is one for a process.
"""

import os

from testbed import forks


def with_runner(model, function, *args, flags=(), env=(), interpreted=False):
    """The result of the module-level `function(runner, *args)`. Errors carry their traceback."""
    preload = "testbed.sglang_preload" + "_interpreted" * interpreted
    return forks.call(preload, _run, model, flags, env, function, args)


def next_logprobs(runner, prompts):
    """`[len(prompts), vocab]`, for the token that follows each prompt."""
    from sglang.benchmark import model_batch

    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompts), 0, prompts, 1)
    return model_batch.extend(requests, runner)[1].float().log_softmax(-1).tolist()


def _run(model, flags, env, function, args):
    from sglang.benchmark import model_batch
    from sglang.srt.server_args import PortArgs, prepare_server_args

    os.environ.update(env)
    flags = ("--model-path", model, "--max-total-tokens", 1024, *flags)
    server_args = prepare_server_args(list(map(str, flags)))
    server_args.resolve_once()
    ports = PortArgs.init_new(server_args)
    runner, *_ = model_batch._load_rank_model(server_args, ports, 0, 0, set_cpu_affinity=False)
    return function(runner.torch_runner, *args)
