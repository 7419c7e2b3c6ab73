"""The wheel, the sdist and a git URL, installed outside the checkout with no network.

Each goes into a new virtual environment that borrows this one's other packages. The three are shown
to install the same bytes, so one of them serving a model speaks for all.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from testbed.cases import jet_nemotron as jet
from testbed.loopback import child_environment
from testbed.server import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PACKAGES = ("twinhull", "shared_ops", "vllm_plugin", "sglang_plugin")
UV = shutil.which("uv", path=f"{ROOT}/.venv-uv/bin{os.pathsep}{os.environ['PATH']}")
WITHOUT_CHECKOUT = {"PYTHONPATH": "", "PYTHONSAFEPATH": "1", "CUDA_VISIBLE_DEVICES": ""}


def run(*command, cwd, status=0, **variables):
    environment = child_environment(**WITHOUT_CHECKOUT, **variables)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Installation:
    """twinhull from `source`, beside this environment's packages but for those `without`."""

    def __init__(self, folder, source, without=()):
        venv.create(folder, symlinks=True)
        self.folder, self.bin = folder, folder / "bin"
        [self.site] = folder.glob("lib/python*/site-packages")
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith(("__editable__", *PACKAGES, *without)):
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(str(borrowed))
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache")
        run(UV, "pip", "install", "--python", self.bin / "python", *offline, source, cwd=folder)

    def run(self, program, *words, **options):
        return run(self.bin / program, *words, cwd=self.folder, **options)

    def files(self):
        entry_points = next(self.site.glob("twinhull-*.dist-info/entry_points.txt"))
        return shipped_files(self.site) | {"entry points": entry_points.read_bytes()}


def shipped_files(root):
    return {
        str(path.relative_to(root)): path.read_bytes()
        for package in PACKAGES
        for path in (root / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's packages and top-level files, as a repository's one commit."""
    if UV is None:
        pytest.skip("needs uv: run `make envs`")
    folder = tmp_path_factory.mktemp("repository")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for path in filter(Path.is_file, ROOT.iterdir()):
        if path.name != ".git":
            shutil.copy(path, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message", "Test")):
        run(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def installations(repository, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    build = ("build", "--python", sys.executable, "--no-build-isolation", "--offline", "--no-cache")
    run(UV, *build, "--out-dir", dist, cwd=repository)
    [wheel], [sdist] = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {
        "wheel": Installation(dist / "wheel", wheel, without=("triton",)),
        "sdist": Installation(dist / "sdist", sdist, without=("triton", "vllm", "sglang")),
        "git": Installation(dist / "git", f"git+{repository.as_uri()}"),
    }


def test_all_three_install_every_file_and_py_typed(repository, installations):
    wheel, sdist, git = (installation.files() for installation in installations.values())
    assert wheel == sdist == git
    assert wheel.keys() - {"entry points"} == shipped_files(repository).keys()
    assert {f"{package}/py.typed" for package in PACKAGES} <= wheel.keys()


def test_it_serves_a_model_and_says_once_that_triton_is_missing(installations):
    command = [installations["wheel"].bin / "python", "-m", "vllm.entrypoints.cli.main", "serve"]
    flags = ["--dtype=float32", "--max-model-len=512", f"--kv-cache-memory-bytes={2**26}"]
    with Server([*command, jet.TINY, *flags], WITHOUT_CHECKOUT) as server:
        jet.assert_reproduces([server.complete(jet.PROMPTS[3], jet.NEW_TOKENS)])
        assert ("jet_core", "reference") in server.usage()
        assert server.log().count("twinhull: Triton is not installed") == 1


def test_the_doctor_sees_the_plugin_in_a_real_engine(installations):
    [vllm] = json.loads(installations["git"].run("twinhull", "doctor", "--json").stdout)["engines"]
    assert (vllm["engine"], vllm["supported"]) == ("vllm", True)
    assert vllm["platform"] == "TwinhullPlatform"
    assert list(vllm["registrations"].values()) == [None] * 3


def test_shared_ops_needs_neither_an_engine_nor_triton(installations):
    bare = installations["sdist"]
    report = json.loads(bare.run("twinhull", "doctor", "--json", TRITON_INTERPRET="1").stdout)
    assert report["engines"] == []
    verdicts = [(check["passed"], check["checked"]) for check in report["self_check"]]
    assert set(verdicts) == {(True, False)}
    reasons = {row["others"]["triton"] for row in report["operators"] if "triton" in row["others"]}
    assert reasons == {"Triton is not installed"}

    script = (
        "from shared_ops import *; import torch; quantize_e4m3(torch.ones(4), backend='triton')"
    )
    refusal = bare.run("python", "-c", script, status=1, TRITON_INTERPRET="1").stderr
    assert refusal.endswith("backend 'triton' cannot run quantize_e4m3: Triton is not installed\n")
