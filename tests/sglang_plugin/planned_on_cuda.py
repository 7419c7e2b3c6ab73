"""`python -m THIS GPU,GPU FOLDER...`: resolves `plan`'s commands on SGLang's stock CUDA platform.

The GPU is only claimed, and sgl_kernel is a placeholder.
"""

import sys

from sglang_plugin.compat.absent_kernels import tolerate_absent_kernels
from sglang_plugin.options import current
from tests.support.plans import check_on_each_gpu


def check(card, layout, node, words):
    from sglang.srt.platforms import current_platform
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_platform
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    assert not current_platform.is_out_of_tree()
    assert get_platform().is_sm90 == (card.arch == 90)
    assert words[:2] == ["sglang", "serve"]
    server_args = prepare_server_args(words[2:])
    server_args.resolve_once()
    server_args.check_server_args()
    args = current(server_args)
    found = (args.tp_size, args.pp_size, args.nnodes, args.node_rank, args.context_length)
    assert found == (layout["tp"], layout["pp"], layout["nodes"], node, layout["context"])
    assert args.attention_backend == ("triton" if "2B" in words[3] else "twinhull_sparse_mla")
    assert (args.kv_cache_dtype == "fp8_e4m3") == (layout["kv_format"] != "plain")
    assert args.dcp_size == layout["cp"]
    assert (1 - args.mem_fraction_static) * card.memory <= layout["reserved_bytes"]


if __name__ == "__main__":
    tolerate_absent_kernels()
    check_on_each_gpu("sglang", check, sys.argv[1:])
