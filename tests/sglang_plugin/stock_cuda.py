"""Takes the plugin through SGLang's stock CUDA platform as far as it goes without running a kernel.

torch only claims to have an H100, and sgl_kernel is a placeholder. Prints what happened as JSON.
"""

import json
from types import SimpleNamespace
from unittest.mock import Mock, patch

from sglang_plugin import report
from sglang_plugin.compat.absent_kernels import tolerate_absent_kernels
from sglang_plugin.compat.startup import has_note
from sglang_plugin.options import current
from shared_ops.runtime.devices import Gpu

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


def chosen_on(arch, model, *flags, deep_gemm=True):
    """The attention backend, and whether the experts are ours for want of SGLang's."""
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args(["--model-path", str(model), *flags])
    with (
        patch("shared_ops.runtime.devices._probe", return_value=Gpu(arch, 108, 101_376)),
        patch("sglang_plugin.sparse_mla.registration.find_spec", return_value=deep_gemm),
    ):
        server_args.resolve_once()
    args = current(server_args)
    return [args.attention_backend, args.moe_runner_backend, has_note(server_args, "experts")]


def observe():
    from sglang.srt.layers.attention import attention_registry, vision
    from sglang.srt.models import deepseek_v2
    from sglang.srt.models.registry import ModelRegistry

    from testbed.cases import deepseek_v4, glm53, jet_nemotron, sparse_mla

    found = report.collect()
    parts = (
        deepseek_v2.dsa_indexer_cls(),
        attention_registry.ATTENTION_BACKENDS["twinhull_sparse_mla"],
        vision.QKV_BACKEND_IMPL["twinhull"],
        ModelRegistry.resolve_model_cls("JetNemotronForCausalLM")[0],
    )
    glm, v32 = map(sparse_mla.checkpoint, ("glm_moe_dsa", "deepseek_v32"))
    fp8, v4 = sparse_mla.checkpoint("glm_moe_dsa", block_fp8=True), deepseek_v4.checkpoint("fp4")
    flag = ("--attention-backend", "twinhull_sparse_mla")
    return found | {
        "fp8": {arch: chosen_on(arch, fp8, *flag) for arch in (80, 86, 89)},
        "v4": {arch: chosen_on(arch, v4) for arch in (80, 89, 90)},
        "v4_with_the_flag": chosen_on(90, v4, *flag),
        "v4_without_deep_gemm": chosen_on(90, v4, deep_gemm=False),
        "packages": [part.__module__.partition(".")[0] for part in parts],
        "jet": settled(jet_nemotron.TINY),
        "glm": settled(glm, "--attention-backend", "twinhull_sparse_mla"),
        "glm_without_the_flag": {arch: chosen_on(arch, glm)[0] for arch in (80, 89, 90)},
        "v32_without_the_flag": {arch: chosen_on(arch, v32)[0] for arch in (80, 90, 100)},
        "sm120": {
            "v32": chosen_on(120, v32)[0],
            "glm": chosen_on(120, glm)[0],
            "glm_in_bf16": chosen_on(121, glm, "--kv-cache-dtype", "bfloat16")[0],
            "glm53": chosen_on(120, glm53.checkpoint())[0],
            "v4": chosen_on(120, v4)[0],
        },
        "v32_without_deep_gemm": chosen_on(90, v32, deep_gemm=False)[0],
        "v32_with_stock_kernels": chosen_on(80, v32, "--dsa-decode-backend", "fa3")[0],
    }


if __name__ == "__main__":
    tolerate_absent_kernels()
    answers = {name: Mock(return_value=value) for name, value in CUDA_ANSWERS.items()}
    with patch.multiple("torch.cuda", **answers):
        print(json.dumps(observe()))
