"""How `vllm serve` is started for each scene."""

import json
import os
from pathlib import Path

from testbed import vllm_engine
from testbed.cases import smolvlm
from testbed.server import Server

_SPARSE = ["--attention-backend", "TWINHULL_SPARSE_MLA"]
_FLAGS: dict[str, list[str]] = {
    "chat": [],
    "sparse_mla": _SPARSE,
    "deepseek_v4": _SPARSE,
    "glm53": [*_SPARSE, "--language-model-only"],
    "jet": [],
    "vision": [
        *("--mm-processor-kwargs", json.dumps(smolvlm.PROCESSOR_OPTIONS)),
        "--skip-mm-profiling",
    ],
}
SCENES = tuple(_FLAGS)
_MOST_THREADS = 8  # these models are too small for more


def serve(scene: str, model: Path) -> Server:
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    environment = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "TWINHULL_ENCODER_ATTENTION": "on",  # on a GPU it is opt-in
    }
    return vllm_engine.serve(model, *_FLAGS[scene], env=environment)
