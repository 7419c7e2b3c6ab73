"""Config files as people save them."""

import json

import pytest

from testbed.cases.jet_nemotron import DATA

JET_2B = DATA / "config-2B.json"
RELEASED = DATA.parent / "sparse_mla"
# transformers' defaults are the released model's, but for the pool.
GLM_53 = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "model_type": "glm5_next",
    "text_config": {"index_kpool": 4, "dtype": "bfloat16"},
}


def save(folder, config):
    (folder / "config.json").write_bytes(config if isinstance(config, bytes) else dumps(config))
    return folder


def hub_snapshot(cache, name):
    """The folder in which the hub's cache keeps a model."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return snapshot


def dumps(config, encoding="utf-8"):
    return json.dumps(config, indent=1).encode(encoding)


def with_numbers_as(spell, config):
    return json.loads(json.dumps(config), parse_int=spell, parse_float=lambda x: spell(float(x)))


each_resave = pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda c: dumps(c, "utf-8-sig").replace(b"\n", b"\r\n"), id="BOM and CRLF"),
        pytest.param(lambda c: dumps(c, "utf-16"), id="UTF-16"),
        pytest.param(lambda c: with_numbers_as(str, c), id="quoted numbers"),
        pytest.param(lambda c: with_numbers_as(float, c), id="whole floats"),
        pytest.param(
            lambda c: c | {"tie_word_embeddings": str(c.get("tie_word_embeddings", False))},
            id="quoted boolean",
        ),
        pytest.param(lambda c: {"model_type": "wrapper", "text_config": c}, id="nested"),
    ],
)
