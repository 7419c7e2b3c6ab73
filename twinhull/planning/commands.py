"""A layout as the shell commands that start it, one a node."""

import shlex

from sglang_plugin.flags import SPARSE_MLA_BACKEND as SGLANG_BACKEND
from shared_ops.formats import PLAIN
from shared_ops.hybrid.engine_dtypes import kv_dtype, served_dtype
from twinhull.caches import is_sparse
from twinhull.footprints.base import Split
from twinhull.planning.layouts import Layout, Planner
from vllm_plugin.names import SPARSE_MLA_BACKEND as VLLM_BACKEND

# What only the user knows is left to the shell, which stops if the variable is not set.
MODEL, HEAD_NODE = '"${MODEL:?}"', '"${HEAD_NODE:?}"'
_SGLANG_PORT = 29500
_FIRST_BLACKWELL = 100
# SGLang's table of 2,048 requests' tokens is outside its budget, and takes 2 GiB at this context.
_LONG_CONTEXT, _REQUESTS_AT_LONG_CONTEXT = 2**18, 256

_Flags = dict[str, object]  # a flag whose value is None is left out


def commands(planner: Planner, layout: Layout, source: str | None, context: int) -> list[str]:
    """`source` is the model's folder or hub name, if that is known."""
    model = MODEL if source is None else shlex.quote(source)
    line = _vllm if planner.engine == "vllm" else _sglang
    dtypes = _dtype_flags(planner, layout)
    backend = {"vllm": VLLM_BACKEND, "sglang": SGLANG_BACKEND}[planner.engine]
    common = {"--attention-backend": backend if is_sparse(planner.model) else None} | dtypes
    own = planner.footprint.flags(Split(layout.tp, layout.pp, layout.cp))
    lines = (line(model, layout, context, common, node) for node in range(layout.nodes))
    return [" ".join((command, *own)) for command in lines]


def _dtype_flags(planner: Planner, layout: Layout) -> _Flags:
    """Only where `auto` would mean something else, as it can for GLM-5's cache on Blackwell."""
    model, engine, dtype = planner.model, planner.engine, planner.dtype
    auto_is_plain = kv_dtype(model, engine, "auto", dtype) == dtype
    is_default = (
        layout.cache.format is PLAIN and auto_is_plain and planner.card.arch < _FIRST_BLACKWELL
    )
    return {
        "--dtype": None if served_dtype(model, engine) == dtype else "bfloat16",
        "--kv-cache-dtype": None if is_default else layout.cache.flag,
    }


def _vllm(model: str, layout: Layout, context: int, common: _Flags, node: int) -> str:
    flags = {"-tp": _above_one(layout.tp), "-pp": _above_one(layout.pp)}
    flags["-dcp"] = _above_one(layout.cp)
    flags |= {"--max-model-len": context} | common
    if layout.nodes > 1:
        flags |= {"--nnodes": layout.nodes, "--node-rank": node, "--master-addr": HEAD_NODE}
    return f"vllm serve {model} {_words(flags)}" + (" --headless" if node else "")


def _sglang(model: str, layout: Layout, context: int, common: _Flags, node: int) -> str:
    flags = {"--tp-size": _above_one(layout.tp), "--pp-size": _above_one(layout.pp)}
    flags["--dcp-size"] = _above_one(layout.cp)
    flags |= {"--context-length": context} | common
    if context > _LONG_CONTEXT:
        flags["--max-running-requests"] = _REQUESTS_AT_LONG_CONTEXT
    if layout.nodes > 1:
        address = f"{HEAD_NODE}:{_SGLANG_PORT}"
        flags |= {"--nnodes": layout.nodes, "--node-rank": node, "--dist-init-addr": address}
    return f"sglang serve --model-path {model} {_words(flags)}"


def _above_one(count: int) -> object:
    return count if count > 1 else None


def _words(flags: _Flags) -> str:
    return " ".join(f"{flag} {value}" for flag, value in flags.items() if value is not None)
