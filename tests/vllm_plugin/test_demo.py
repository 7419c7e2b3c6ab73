"""`python -m demo`. Its other scenes repeat what each model's own tests serve."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.loopback import child_environment
from testbed.vllm_engine import FORK

pytestmark = pytest.mark.slow


def test_it_chats_and_serves_deepseek_v4():
    result = subprocess.run(
        [sys.executable, "-m", "demo", "chat", "deepseek_v4"],
        cwd=Path(__file__).parents[2],
        env=child_environment(OMP_NUM_THREADS="1", **FORK),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Paris" in result.stdout
    assert "sparse_mla_attention (" in result.stdout
    assert result.stdout.count("cleanly") == 2
    assert re.search(r"\[2/2\] DeepSeek V4.*starting[^\n]* \.\.+ \d+ s\n", result.stdout, re.DOTALL)
    summary = result.stdout.partition("\nSummary\n")[2]
    assert re.search(r"chat +ok", summary)
    assert 0 < float(re.search(r"deepseek_v4 +ok +log-probabilities within (\S+)", summary)[1]) < 1
