"""How `sglang serve` is started for each scene."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from demo.progress import waiting
from demo.scenes import ON_GPU, Scene, gap
from testbed import pictures
from testbed.cases import qwen2_5_vl
from testbed.server import Server
from testbed.sglang_server import SglangServer

_SPARSE = ["--attention-backend", "twinhull_sparse_mla"]
_FLAGS: dict[str, list[str]] = {
    "chat": [],
    "sparse_mla": _SPARSE,
    "deepseek_v4": _SPARSE,
    "glm53": _SPARSE,
    "jet": [],
    "vision": ["--mm-attention-backend", "twinhull"],
}
SCENES = tuple(_FLAGS)
_DTYPE = "bfloat16" if ON_GPU else "float32"
_SCRATCH = TemporaryDirectory(prefix="twinhull-demo-")


def serve(scene: str, model: Path) -> Server:
    return SglangServer(model, "--dtype", _DTYPE, *_FLAGS[scene], gpu=ON_GPU, as_user=True)


@cache
def _vision_checkpoint() -> Path:
    return qwen2_5_vl.write_checkpoint(_SCRATCH.name)


def _vision(server: Server) -> str:
    with waiting("pictures", "two of noise, in different sizes"):
        answer = pictures.ask(server, _vision_checkpoint())
    error = pictures.check(_vision_checkpoint(), answer, getattr(torch, _DTYPE))
    return gap(error, "transformers'")


# SGLang runs SmolVLM's tower in transformers, where no attention backend reaches it.
OWN_SCENES = {
    "vision": Scene(
        "Encoder attention: a tiny Qwen2.5-VL, random weights",
        _vision_checkpoint,
        _vision,
        "encoder_attention",
    )
}
