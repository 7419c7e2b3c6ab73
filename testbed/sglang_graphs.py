"""SGLang's own CUDA-graph runners on a CPU, with a stand-in for the graph itself.

A replay runs the captured step again on the runner's fixed buffers. Our token maps are not built
again: as in a graph, their recorded operators run on the same tensors. Each replay is checked
against the maps that an eager step would have had, and says so in the log.
"""

from contextlib import nullcontext
from pkgutil import resolve_name
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

REPLAYED = "replayed as in an eager step"
RUNNERS = {
    "verification": "model_executor.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner",
    "draft steps": "speculative.eagle_draft_cuda_graph_runner:EAGLEDraftCudaGraphRunner",
    "draft extension": (
        "speculative.eagle_draft_extend_cuda_graph_runner:EAGLEDraftExtendCudaGraphRunner"
    ),
}


def _sglang(name):
    return resolve_name(f"sglang.srt.{name}")


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_gather = operator is torch.ops.aten.index.Tensor and args[1][0].dtype != torch.bool
        assert is_gather or not reads_values & set(operator.tags), f"no graph can hold {operator}"
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            if (again := operator(*args, **kwargs)).data_ptr() != result.data_ptr():
                result.copy_(again)


def _taped(map_tokens):
    tapes = {}

    def in_graph(backend, batch):
        if (key := (id(backend), id(batch))) not in tapes:
            with _Tape() as tape:
                map_tokens(backend, batch)
            tapes[key] = tape, dict(vars(backend)), batch
        tape, state, _ = tapes[key]
        tape.replay()
        vars(backend).update(state)

    return in_graph


def _graph_backend(runner):
    contexts = _sglang("model_executor.forward_context")

    class Rerun(_sglang("model_executor.runner_backend.base_graph_backend:BaseGraphBackend")):
        supports_shared_read_events = False

        def capture_session(self, stream=None):
            return nullcontext()

        replay_session = cleanup = capture_session

        def capture_one(self, shape_key, forward_fn, capture_inputs=None, post_warmup_hook=None):
            forward_fn()
            steps[shape_key] = forward_fn, contexts.get_forward_context()

        def can_run(self, forward_batch, shape_key):
            return shape_key in steps

        def replay(self, shape_key, static_forward_batch, **kwargs):
            step, context = steps[shape_key]
            with contexts.forward_context(context):
                return step()

    steps = {}
    return Rerun()


def _checked(phase, execute):
    def checked(runner, batch, *args, **kwargs):
        backends = getattr(runner.attn_backend, "attn_backends", [runner.attn_backend])
        if batch.forward_mode.is_idle():
            return execute(runner, batch, *args, **kwargs)
        runner.attn_backend.init_forward_metadata(batch)
        eager_maps = [backend.forward_metadata for backend in backends]
        result = execute(runner, batch, *args, **kwargs)
        for backend, eager in zip(backends, eager_maps, strict=True):
            replayed, (requests, pages) = backend.forward_metadata, eager.block_table.shape
            tokens = len(eager.request_ids)
            assert replayed.max_keys > eager.max_keys
            assert torch.equal(replayed.block_table[:requests, :pages], eager.block_table)
            assert torch.equal(replayed.request_ids[:tokens], eager.request_ids)
            assert torch.equal(replayed.key_counts[:tokens], eager.key_counts)
        padded = "padded" if len(replayed.request_ids) > tokens else "full"
        print(f"{padded} {phase} {REPLAYED}", flush=True)
        return result

    return checked


def replay_on_the_cpu():
    setup = _sglang("model_executor.model_runner_components.cuda_graph_setup")
    runners = {phase: _sglang(name) for phase, name in RUNNERS.items()}
    for phase, runner in runners.items():
        runner.execute = _checked(phase, runner.execute)
        resolve_name(runner.__module__).resolve_decode_backend = _graph_backend
    decoding = resolve_name(runners["verification"].__module__)
    decoding.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    decoding.get_or_create_global_graph_capture_stream = lambda: None

    platform = _sglang("platforms:current_platform")
    platform.capabilities = _sglang("platforms.interface:PlatformCapabilities")(graph_capture=True)
    draft_runners = {
        "draft_decode": runners["draft steps"],
        "draft_extend": runners["draft extension"],
    }
    platform.get_speculative_graph_runner_cls = lambda algorithm, phase: draft_runners[phase]
    setup.capture_decode_graph = lambda model_runner, prefill_runner: setup.GraphCapture(
        runner=runners["verification"](model_runner),
        memory_phase="decode",
        memory_usage_gb=0,
        capture_time=0,
    )
    options = resolve_name("sglang_plugin.options")
    disable = options.disable_graphs
    options.disable_graphs = lambda args, name, phase: (
        phase == "decode" or disable(args, name, phase)
    )
    backend = resolve_name("sglang_plugin.sparse_mla.backend:SparseMlaBackend")
    backend.init_forward_metadata_in_graph = _taped(backend.init_forward_metadata_in_graph)
    modes = _sglang("model_executor.forward_mode:ForwardMode")
    modes.is_cpu_graph = modes.is_cuda_graph
