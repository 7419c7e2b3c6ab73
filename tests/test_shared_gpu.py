"""Tests take turns with a GPU's memory, here without a GPU."""

import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from testbed import gpu_memory
from testbed.gpu_memory import WHOLE_GPU, claimed
from testbed.loopback import child_environment
from tests.support.hosts import write_files


class WaitedError(Exception):
    pass


@pytest.fixture
def pool_of_8(monkeypatch, tmp_path):
    """Waiting raises. Returns what nvidia-smi answers about the free memory."""
    free = Mock(stdout="81000 MiB")
    monkeypatch.setattr(gpu_memory, "shutil", Mock())
    monkeypatch.setattr(gpu_memory, "subprocess", Mock(**{"run.return_value": free}))
    monkeypatch.setenv(gpu_memory.POOL_VARIABLE, "8")
    monkeypatch.setattr(gpu_memory, "kept_folder", lambda name: tmp_path)
    monkeypatch.setattr(gpu_memory, "_GPU_LOCK", tmp_path / "gpu")
    monkeypatch.setattr(gpu_memory, "time", Mock(**{"sleep.side_effect": WaitedError}))
    return free


def fits(gib):
    try:
        with claimed(gib):
            return True
    except WaitedError:
        return False


def test_a_claim_waits_until_it_fits(pool_of_8):
    with claimed(5):
        assert [fits(4), fits(3), fits(3)] == [False, True, True]
    assert fits(8)
    assert fits(100), "a claim beyond the pool takes all of it"


def test_small_claims_cannot_pass_a_large_one(pool_of_8):
    small_ones_fit = []

    def while_it_waits(seconds):
        gpu_memory.time.sleep.side_effect = WaitedError
        small_ones_fit.append(fits(1))
        running.close()

    gpu_memory.time.sleep.side_effect = while_it_waits
    with ExitStack() as running:
        running.enter_context(claimed(4))
        with claimed(6):
            assert [fits(3), fits(2)] == [False, True]
    assert small_ones_fit == [False]


def test_nothing_fits_beside_the_whole_gpu(pool_of_8):
    with claimed(WHOLE_GPU):
        assert not fits(1)
    assert fits(1)


def test_a_claim_waits_for_the_driver_too(pool_of_8):
    pool_of_8.stdout = "3000 MiB"
    assert [fits(2), fits(3)] == [True, False]


SERVER = """
import multiprocessing, os, sys, triton, triton.language as tl

IMPORTED_BY = os.getpid()

def run_scheduler_process():
    configs = [triton.Config({"N": n}) for n in range(9)]
    tuner = triton.autotune(configs, [])(triton.jit(kernel))
    print(IMPORTED_BY != os.getpid(), len(tuner.prune_configs({})), flush=True)

def run_detokenizer_process():
    run_scheduler_process()

def kernel(N: tl.constexpr):
    pass

if __name__ == "__main__":
    import testbed.gpu_memory, unittest.mock

    scheduler, detokenizer = run_scheduler_process, run_detokenizer_process
    for status, target in [(3, scheduler), (0, scheduler), (0, detokenizer)]:
        with unittest.mock.patch("ctypes.CDLL") as driver:
            driver().cuDeviceGetCount.return_value = status
            worker = multiprocessing.get_context("spawn").Process(target=target)
            worker.start()
        worker.join()
    print(*sys.argv[1:])
"""


def test_a_worker_is_forked_unless_it_would_lose_the_gpu(tmp_path):
    variables = write_files(tmp_path, {"server.py": SERVER}) | gpu_memory.claim_variables(1)
    command = [sys.executable, "-m", "testbed.shared_gpu", "server", "--port", "1"]
    said = subprocess.check_output(command, env=child_environment(**variables), text=True)
    assert said.splitlines() == ["True 2", "False 2", "True 2", "--port 1"]
