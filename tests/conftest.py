"""The same operator tests run natively on a GPU, and under Triton's interpreter without one."""

import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from testbed.interpreter import skip_idle_work
from testbed.loopback import LOOPBACK

HAS_GPU = torch.cuda.is_available()

os.environ.update(LOOPBACK)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported
    skip_idle_work()

# No environment holds both engines; `make test` runs each folder in its own.
collect_ignore = [f"{engine}_plugin" for engine in ("vllm", "sglang") if not find_spec(engine)]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
