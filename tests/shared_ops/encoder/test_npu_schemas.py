"""Our calls bind to the operator schemas in the official torch_npu wheel."""

import json
import subprocess
import sys

import pytest
import torch

from shared_ops import encoder_attention
from testbed.loopback import child_environment
from tests.shared_ops.encoder import npu_schemas
from tests.shared_ops.encoder.problems import random_qkv
from tests.support.attention import offsets
from tests.support.npu_stand_in import PROMPT, UNPAD, UNPAD_V2
from tests.support.wheels import unpacked_wheel

pytestmark = pytest.mark.slow


class Bound(Exception):
    """PyTorch accepted the arguments, and reached the operator's kernel."""


@pytest.fixture(scope="module")
def official():
    """Operators with the wheel's schemas, whose kernels raise `Bound`."""
    package = unpacked_wheel("torch_npu-2.14.0") / "torch_npu"
    command = [sys.executable, "-m", npu_schemas.__name__, package]
    schemas = json.loads(subprocess.check_output(command, env=child_environment()))

    def kernel(*args, **kwargs):
        raise Bound

    library = torch.library.Library("official_npu", "DEF")
    for name, schema in schemas.items():
        library.define(schema.removeprefix("atb::"))
        library.impl(name, kernel, "CPU")
    yield torch.ops.official_npu
    library._destroy()


@pytest.fixture(params=[UNPAD, UNPAD_V2, PROMPT])
def call(request, npu, monkeypatch):
    if request.param == UNPAD_V2:
        monkeypatch.setenv("TWINHULL_ASCEND_EXPONENTIAL", "approximate")
    if request.param == PROMPT:
        delattr(npu, UNPAD)
    encoder_attention(*random_qkv(8, 4, 72, kv_heads=2), offsets([4, 4]), backend="ascend310p")
    (call,) = npu.calls
    assert call.operator == request.param
    return call


def test_our_calls_bind(official, call):
    with pytest.raises(Bound):
        getattr(official, call.operator)(*call.args, **call.kwargs)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"scale": 0.1}, "scale|at most"), ({"num_heads": "four"}, "num_heads")],
)
def test_wrong_calls_do_not(official, call, wrong, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(official, call.operator)(*call.args, **call.kwargs | wrong)
