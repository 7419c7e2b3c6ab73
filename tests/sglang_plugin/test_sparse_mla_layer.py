"""What a sparse layer does only on a GPU, in SGLang's real model runner on the CPU."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch

from shared_ops.models.sparse import layer, warm_up
from shared_ops.runtime import launch
from testbed.cases.sparse_mla import checkpoint
from testbed.sglang_runner import with_runner
from tests.sglang_plugin.test_sparse_mla_checkpoints import FLAGS
from tests.support import sparse_mla_fields as fields

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU"),
]

V32 = "deepseek_v32"
LAYERS = 2


def variant(argument):
    """What Triton would specialise a kernel on."""
    if isinstance(argument, tuple):
        return tuple(map(variant, launch._generalized(argument)))
    if hasattr(argument, "data_ptr"):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else argument


def interpret_the_glue(events):
    """Each launch adds its variant to `events`."""

    def noted(launcher, grid, *args, run=launch.Launcher.__call__):
        events.append((launcher, variant(args[:-1])))  # the last is the number of tokens
        run(launcher, grid, *args)

    launch.Launcher.__call__, warm_up._compiles = noted, lambda device: True
    layer.prepare_latent_inputs = partial(layer.prepare_latent_inputs, backend="triton")


@contextmanager
def capturing(runner, events):
    """With stand-ins for the two streams."""
    from sglang.srt.model_executor.runner_utils import capture_mode

    @contextmanager
    def on_stream(stream):
        events.append("on the second stream")
        yield
        events.append("back")

    main = Mock(wait_stream=lambda other: events.append("join"))
    for block in runner.model.model.layers:
        block.self_attn.alt_stream = Mock(wait_stream=lambda other: events.append("fork"))
    with (
        patch.multiple(torch.cuda, current_stream=lambda: main, stream=on_stream),
        patch.object(capture_mode, "is_capture_mode", True),
    ):
        yield


def warm_up_and_decode(runner, prompt):
    from sglang.benchmark import model_batch

    interpret_the_glue(events := [])
    type(runner.attn_backend)(runner)
    (warmed,) = events
    start, scored = prompt[: -fields.SCORED], prompt[-fields.SCORED :]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(1, 0, [start], len(scored))
    _, *logits, batch = model_batch.extend(requests, runner)
    assert events == [warmed] * (1 + LAYERS)
    events.clear()
    with capturing(runner, events):
        logits += [model_batch.decode(torch.tensor([t]), batch, runner)[1] for t in scored[:-1]]
    forked = ["fork", "on the second stream", warmed, "back", "join"]
    assert events == forked * LAYERS * len(scored[:-1])
    return torch.cat(logits).log_softmax(-1)[range(len(scored)), scored].tolist()


def test_the_kernel_is_warmed_up_and_decodes_beside_the_indexer():
    served = partial(
        with_runner, checkpoint(V32), warm_up_and_decode, flags=FLAGS, interpreted=True
    )
    fields.assert_served_as_transformers(checkpoint(V32), served)


def load_with_a_scale_for_each_row(runner):
    """As the first load, then as an update of this layer, and as one of another."""
    attention = runner.model.model.layers[0].self_attn
    exact, stored = (attention.w_kc, attention.w_vc), attention.kv_b_proj
    stored.weight_scale = stored.weight.abs().amax(1, keepdim=True) / 448
    stored.weight.data = (stored.weight / stored.weight_scale).to(torch.float8_e4m3fn)
    attention.w_kc = attention.w_vc = None
    addresses = set()
    for number in (0, 0, 1):
        runner.model.post_load_weights(weight_names=[f"model.layers.{number}.self_attn.kv_b_proj"])
        torch.testing.assert_close((attention.w_kc, attention.w_vc), exact, rtol=0.13, atol=1e-5)
        addresses.add((attention.w_kc.data_ptr(), attention.w_vc.data_ptr()))
    assert len(addresses) == 1, "a graph would go on reading the old weights"


def test_fp8_absorbed_weights_are_widened_and_updated_in_place():
    with_runner(checkpoint(V32), load_with_a_scale_for_each_row, flags=FLAGS)
