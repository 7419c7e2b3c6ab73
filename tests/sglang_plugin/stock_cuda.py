"""Takes the plugin through SGLang's stock CUDA platform as far as it goes without running a kernel.

torch only claims to have an H100, and sgl_kernel is a placeholder. Prints what happened as JSON.
"""

import json
from types import SimpleNamespace
from unittest.mock import Mock, patch

from sglang_plugin import report
from sglang_plugin.compat.absent_kernels import tolerate_absent_kernels
from sglang_plugin.options import current

MEMORY = 80 << 30
H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=132,
    shared_memory_per_block_optin=232_448,
)
CUDA_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_capability": (9, 0),
    "get_device_name": H100.name,
    "get_device_properties": H100,
    "mem_get_info": (MEMORY, MEMORY),
}


def settled(model, *flags):
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args(["--model-path", str(model), *flags])
    server_args.resolve_once()
    args = current(server_args)
    graphs = args.cuda_graph_config
    return [args.attention_backend, graphs.prefill.backend, graphs.decode.backend]


def observe():
    from sglang.srt.layers.attention import attention_registry, vision
    from sglang.srt.models import deepseek_v2
    from sglang.srt.models.registry import ModelRegistry

    from testbed.cases import jet_nemotron, sparse_mla

    found = report.collect()
    parts = (
        deepseek_v2.dsa_indexer_cls(),
        attention_registry.ATTENTION_BACKENDS["twinhull_sparse_mla"],
        vision.QKV_BACKEND_IMPL["twinhull"],
        ModelRegistry.resolve_model_cls("JetNemotronForCausalLM")[0],
    )
    glm = sparse_mla.checkpoint("glm_moe_dsa")
    return found | {
        "packages": [part.__module__.partition(".")[0] for part in parts],
        "jet": settled(jet_nemotron.TINY),
        "glm": settled(glm, "--attention-backend", "twinhull_sparse_mla"),
        "glm_without_the_flag": settled(glm),
    }


if __name__ == "__main__":
    tolerate_absent_kernels()
    answers = {name: Mock(return_value=value) for name, value in CUDA_ANSWERS.items()}
    with patch.multiple("torch.cuda", **answers):
        print(json.dumps(observe()))
