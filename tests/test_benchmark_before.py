"""Another checkout's operators are timed beside today's, and never in their place."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import shared_ops
from benchmarks import harness
from benchmarks.before import BEFORE, Before, copy_operators
from benchmarks.harness import OURS, Case


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Its other checkout is this one, with a wrong norm and without `apply_rope`."""
    checkout, scratch = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("scratch")
    package = shutil.copytree(Path(shared_ops.__file__).parent, checkout / "shared_ops")
    with (package / "__init__.py").open("a") as file:
        file.write("gated_rms_norm = lambda x, *_: x\ndel _PACKAGE_OF['apply_rope']\n")
    copy_operators(checkout, scratch)
    names = "apply_rope", "gated_rms_norm", "topk_positions"
    suite = SimpleNamespace(**{name: getattr(shared_ops, name) for name in names})
    suite.before = Before(scratch, [suite])
    return suite


def timing(suite, monkeypatch, call, expected):
    """Here a contender's time is 1 if it gives `expected`."""

    def check(contender, result):
        assert torch.equal(result, expected), "a wrong result"

    def microseconds(calls):
        return {name: int(torch.equal(call(), expected)) for name, call in calls.items()}

    monkeypatch.setattr(harness, "microseconds", microseconds)
    monkeypatch.setattr(harness, "hardware_limits", lambda: (1, 1))
    for name in ("host_microseconds", "extra_megabytes"):
        monkeypatch.setattr(harness, name, lambda call: 0)
    case = Case(name="a row", ours=call, rivals={}, check=check)
    suite.before.check(case)
    return suite.before.measure(case)


def test_each_checkout_runs_its_own_code(suite, monkeypatch):
    from shared_ops_before.runtime import dispatch as theirs

    from shared_ops.runtime import dispatch as ours

    ran = []
    for name, dispatch in ((OURS, ours), (BEFORE, theirs)):
        monkeypatch.setattr(dispatch, "note_usage", lambda *_, name=name: ran.append(name))
    scores, counts = torch.tensor([[1.0, 3.0, 2.0]]), torch.tensor([3], dtype=torch.int32)

    def call():
        return suite.topk_positions(scores, counts, 1)

    row = timing(suite, monkeypatch, call, torch.tensor([[1]], dtype=torch.int32))
    assert (row.ours_us, row.rivals_us, row.skipped) == (1, {BEFORE: 1}, {})
    assert ran == [BEFORE, OURS, OURS, BEFORE]
    assert torch.ops.twinhull.topk_positions is not torch.ops.twinhull_before.topk_positions


def test_a_wrong_result_is_not_timed(suite, monkeypatch):
    operands = torch.ones(1, 1, 8), torch.zeros(1, 1, 8), torch.ones(8)
    row = timing(suite, monkeypatch, lambda: suite.gated_rms_norm(*operands), operands[1])
    assert (row.ours_us, row.rivals_us) == (1, {})
    assert row.skipped == {BEFORE: "a wrong result"}


def test_an_absent_operator_is_named(suite):
    with pytest.raises(harness.MissingRival, match="exports no `apply_rope`"):
        suite.before.run(suite.apply_rope)


def test_todays_code_is_not_timed_as_the_others(suite, monkeypatch):
    row = timing(suite, monkeypatch, lambda: torch.ones(1), torch.ones(1))
    assert row.rivals_us == {}
    assert "no operator" in row.skipped[BEFORE]
