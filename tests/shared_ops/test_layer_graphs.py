"""Pooling, mHC, rope and the experts under torch.compile and in CUDA graphs."""

import pytest
import torch

import shared_ops
from tests.shared_ops.layer_calls import CALLS
from tests.shared_ops.pooling.problems import V4_INDEX, Requests
from tests.shared_ops.rope.problems import assert_rounded
from tests.support.tensors import capture_graph, no_host_sync

each_operator = pytest.mark.parametrize("name", CALLS)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_operator
def test_it_traces_whole_with_any_token_count(device, name):
    operator = getattr(shared_ops, name)
    torch.compiler.reset()
    compiled = torch.compile(lambda call: operator(**call), fullgraph=True, backend="aot_eager")
    for tokens in (4, 5):  # the second trace has a symbolic count
        call = CALLS[name](device, tokens)
        assert_identical(compiled(call), operator(**call))


def test_a_traced_step_keeps_its_state(device):
    requests = Requests(device, [12], **V4_INDEX)
    step = torch.compile(shared_ops.gated_pool, fullgraph=True, backend="aot_eager")
    for span in ((0, 0, 6), (0, 6, 12)):
        assert_rounded(step(**requests.arguments(span)), requests.expected(*span))
    requests.memory.assert_intact()


def test_a_state_that_tracing_shifts_is_refused(device):
    requests = Requests(device, [6], **V4_INDEX)
    call = requests.arguments((0, 0, 6))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(memory, table):
        return shared_ops.gated_pool(**call, state=shared_ops.PoolState(*memory.chunk(2, 2), table))

    with pytest.raises(ValueError, match="slice it outside the compiled function"):
        step(requests.memory.tensor, call.pop("state").table)


@pytest.mark.gpu
@each_operator
def test_a_graph_replays_with_new_inputs(device, name):
    operator, call = getattr(shared_ops, name), CALLS[name](device)
    graph, result = capture_graph(lambda: operator(**call))
    for key, value in CALLS[name](device).items():
        if isinstance(value, torch.Tensor):
            call[key].copy_(value)
    graph.replay()
    with no_host_sync():
        expected = operator(**call)
    assert_identical(result, expected)
