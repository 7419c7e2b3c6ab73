"""vLLM's list of the ops at which it cuts a compiled model into piecewise CUDA graphs.

It has no public way in: setting `splitting_ops` replaces vLLM's own entries.
"""

from vllm_plugin.compat.patch import Patch


def split_graphs_at(op: str) -> None:
    """For an op that reads the batch's metadata."""
    from vllm.config import CompilationConfig

    if op not in CompilationConfig._attention_ops:
        CompilationConfig._attention_ops.append(op)


PATCHES: list[Patch] = []
