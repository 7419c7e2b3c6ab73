import json

import pytest
from huggingface_hub import constants

from twinhull.main import main


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def text(self, *words, status=0):
        assert main([str(word) for word in words]) == status
        return self._capsys.readouterr().out

    def json(self, *words, status=0):
        return json.loads(self.text(*words, "--json", status=status))

    def error(self, *words):
        """The one line that bad input earns."""
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        out, err = self._capsys.readouterr()
        assert (stop.value.code, out, err.count("\n")) == (2, "", 1), err
        return err


@pytest.fixture
def twinhull(capsys):
    return Command(capsys)


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"
