"""SGLang on the CPU with the features that need its CUDA platform.

Its Triton kernels run in the interpreter. Its scheduler, pools, workers and transports are the real
ones; the few compiled kernels and driver calls that a feature makes have stand-ins here.
"""

import runpy
import sys
from importlib import import_module
from pkgutil import resolve_name
from unittest.mock import patch

import torch

from testbed.server import Server
from testbed.sglang_server import SglangServer, idle_flags, preload_for, unused_models

REPLAY_GRAPHS = "--replay-graphs"  # see sglang_graphs.py
SPLIT_MIN_TOKENS = 32
SCORED = "this rank scores tokens"
# UCX, which carries NIXL's pages, would otherwise listen on every interface.
_UCX_ON_LOOPBACK = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


class InterpretedServer(SglangServer):
    def __init__(self, model, *flags, env=()):
        env = {"TRITON_INTERPRET": "1", **dict(env)}
        preload = preload_for(env)
        env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        env |= {"SGLANG_DISABLED_MODEL_ARCHS": unused_models(), **_UCX_ON_LOOPBACK}
        if "--tp" in flags:
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
        launcher = (sys.executable, "-m", __name__, "--model-path", model, "--enable-cache-report")
        Server.__init__(self, [*launcher, *idle_flags(flags), *flags], env, preload=preload)


def _speculation():
    # For an XPU, SGLang has these kernels in Triton.
    for kernels in ("spec_tree", "cache_locs"):
        import_module(f"sglang.kernels.ops.speculative.{kernels}")._is_xpu = True
    with patch("sglang.srt.utils.is_xpu", return_value=True):
        import_module("sglang.kernels.ops.speculative.reconstruct_tree")
    platform = resolve_name("sglang.srt.platforms").current_platform
    platform.supports_speculative_algorithm = lambda algorithm: True


def _hierarchical_cache():
    """For `--hicache-io-backend direct --hicache-mem-layout layer_first`."""

    def copy(src_layers, dst_layers, src_indices, dst_indices, page_size):
        for source, target in zip(src_layers, dst_layers, strict=True):
            target[dst_indices] = source[src_indices]

    def unpinned(method):
        return lambda pool: pin_nothing(method, pool)

    pin_nothing = resolve_name("sglang_plugin.compat.lora:pin_nothing")
    for name in ("mla:MLATokenToKVPoolHost", "dsa:DSAIndexerPoolHost"):
        pool = resolve_name(f"sglang.srt.mem_cache.pool_host.{name}")
        pool.get_dummy_flat_data_page = unpinned(pool.get_dummy_flat_data_page)
        sys.modules[pool.__module__].transfer_kv_direct = copy
    resolve_name("sglang.srt.mem_cache.pool_host.common")._cuda_host_register = lambda *_: None


def _disaggregation():
    """SGLang tells NIXL that every pool lies on a GPU."""
    nixl = resolve_name("sglang.srt.disaggregation.nixl.conn")
    devices = nixl._buffer_devices
    nixl._buffer_devices = lambda **buffers: devices(**buffers | {"gpu_id": -1})


def _deterministic_inference():
    """Rounded from float64, a product no longer shows the order of its sums."""

    def enable():
        def product(a, b):
            out = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch.float64)
            multiply = torch.mm if a.ndim == 2 else torch.bmm
            return multiply(a.double(), b.double(), out=out).to(a.dtype)

        for name in ("mm", "bmm"):
            library.impl(name, product, "CPU")

    library = torch.library.Library("aten", "IMPL")
    resolve_name("sglang.srt.batch_invariant_ops").enable_batch_invariant_mode = enable


def _context_parallelism():
    resolve_name("sglang.srt.distributed.parallel_state").is_cuda = lambda: True


def _fp8_weights():
    """SGLang's own method rounds the weights, and multiplies with `torch._scaled_mm`."""

    def round_rows(x, group_size):
        scales = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return (x / scales).to(torch.float8_e4m3fn), scales

    resolve_name("sglang.srt.layers.quantization.fp8_utils").per_token_group_quant_fp8 = round_rows
    resolve_name("sglang_plugin.experts.registration").request = lambda server_args: None


def _split_short_prefills():
    layer = resolve_name("shared_ops.models.sparse.layer")
    resolve_name("sglang_plugin.sparse_mla.indexer").SPLIT_MIN_TOKENS = SPLIT_MIN_TOKENS
    fill_in_turns = layer.fill_in_turns

    def logged(ranks, fill, out):
        def own_part(rows, target):
            print(f"{SCORED} {len(target)} of {len(out)}\n", end="", flush=True)
            fill(rows, target)

        fill_in_turns(ranks, own_part, out)

    layer.fill_in_turns = logged


def _replay_graphs():
    sys.argv.remove(REPLAY_GRAPHS)
    resolve_name("testbed.sglang_graphs:replay_on_the_cpu")()


_STAND_INS = {
    "--speculative-algorithm": _speculation,
    "--enable-hierarchical-cache": _hierarchical_cache,
    "--disaggregation-mode": _disaggregation,
    "--enable-deterministic-inference": _deterministic_inference,
    "--dcp-size": _context_parallelism,
    "--quantization": _fp8_weights,
    "--tp": _split_short_prefills,
    REPLAY_GRAPHS: _replay_graphs,
}

if __name__ == "__main__":
    resolve_name("sglang.srt.plugins:load_plugins")()
    resolve_name("sglang_plugin.sparse_mla.family").NEED_STOCK_PLATFORM = ()
    resolve_name("sglang_plugin.platforms.registration").ALLOWED_ON_A_CPU = {}
    torch.cuda.synchronize = lambda: None
    for flag, stand_in in _STAND_INS.items():
        if flag in sys.argv:
            stand_in()
    runpy.run_module("testbed.sglang_forking", run_name="__main__")
