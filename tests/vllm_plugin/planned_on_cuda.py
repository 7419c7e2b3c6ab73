"""`python -m THIS GPU,GPU FOLDER...`: resolves `plan`'s commands on vLLM's stock CUDA platform.

The GPU is only claimed, and the compiled kernels are placeholders.
"""

import sys
from functools import cache
from unittest.mock import MagicMock, patch

import torch

from tests.support.plans import check_on_each_gpu
from twinhull.planning.layouts import vllm_step


@cache
def _parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    return parser, serve


def parse(words):
    """As `vllm serve` does."""
    assert words[:2] == ["vllm", "serve"]
    parser, serve = _parser()
    args = parser.parse_args(words[1:])
    serve.validate(args)
    args.model = args.model_tag
    return args


def check(card, layout, node, words):
    from vllm import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    assert current_platform.get_device_capability().to_int() == card.arch
    registry._run_in_subprocess = lambda inspect: inspect()  # a child would lack the mocks
    args = parse(words)
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(
        UsageContext.OPENAI_API_SERVER, headless=args.headless
    )
    parallel, backend = config.parallel_config, config.attention_config.backend
    found = (parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.nnodes)
    assert found == (layout["tp"], layout["pp"], layout["nodes"])
    assert parallel.decode_context_parallel_size == layout["cp"]
    assert not (layout["cp"] > 1 and parallel.dcp_q_replicate)
    assert (parallel.node_rank, args.headless) == (node, node > 0)
    assert config.model_config.max_model_len == layout["context"]
    assert (backend is not None and "TWINHULL" in backend.name) == ("2B" not in words[2])
    scheduler = config.scheduler_config
    if "V4" in words[2]:  # whose states and block tables grow with these
        assert (scheduler.max_num_batched_tokens, scheduler.max_num_seqs) == vllm_step(card)
    cache = config.cache_config.cache_dtype
    assert (cache in ("auto", "bfloat16")) == (layout["kv_format"] == "plain")


if __name__ == "__main__":
    for library in (
        "_C_stable_libtorch",
        "vllm_flash_attn._vllm_fa2_C",
        "vllm_flash_attn._vllm_fa3_C",
    ):
        sys.modules[f"vllm.{library}"] = MagicMock()
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = lambda arch: arch >= 89
    torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda arch: arch >= 90
    stock = "vllm.platforms.cuda.CudaPlatform"
    with patch("vllm.platforms.resolve_current_platform_cls_qualname", lambda: stock):
        check_on_each_gpu("vllm", check, sys.argv[1:])
