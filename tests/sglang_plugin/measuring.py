"""SGLang's forking launcher, whose ranks each write what they allocated into a folder."""

import json
import os
import runpy
from pathlib import Path
from unittest.mock import patch

from tests.support.plans import weight_bytes

FOLDER_VARIABLE = "ALLOCATIONS_FOLDER"


def a_token(pool):
    """Of the caches that grow with a request."""
    if hasattr(pool, "c4_kv_pool"):  # DeepSeek V4's, where each has one page for 256 tokens
        rows = pool.c4_kv_pool.kv_buffer + pool.c128_kv_pool.kv_buffer
        buffers = rows + pool.c4_indexer_kv_pool.index_k_with_scale_buffer
        return sum(buffer[0].nbytes for buffer in buffers) / pool.page_size
    pool = getattr(pool, "full_kv_pool", pool)  # a hybrid model's has its states beside it
    return pool.get_kv_size_bytes() / (pool.size + pool.page_size)


def measured(allocate):
    def allocate_and_measure(runner, *args, **kwargs):
        import torch.distributed

        result = allocate(runner, *args, **kwargs)
        found = [weight_bytes(runner.model), float(a_token(runner.token_to_kv_pool))]
        rank = torch.distributed.get_rank()
        Path(os.environ[FOLDER_VARIABLE], f"{rank}.json").write_text(json.dumps(found))
        return result

    return allocate_and_measure


if __name__ == "__main__":
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.model_executor.model_runner import ModelRunner

    with patch.object(ModelRunner, "alloc_memory_pool", measured(ModelRunner.alloc_memory_pool)):
        runpy.run_module("testbed.sglang_forking", run_name="__main__")
