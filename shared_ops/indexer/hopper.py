"""The hopper backend: the Triton backend with a scoring kernel in Gluon."""

from functools import cache, partial

from shared_ops.indexer import portable, tuning
from shared_ops.indexer.kernels.hopper_scores import hopper_scores_kernel
from shared_ops.runtime.devices import Gpu
from shared_ops.runtime.launch import Launcher


@cache
def _scorer(gpu: Gpu, heads: int, dim: int, page_size: int) -> Launcher:
    shapes = tuning.score_shapes(heads, dim, page_size)
    return Launcher(hopper_scores_kernel, **shapes, **tuning.hopper_scores(shapes["BLOCK_H"]))


indexer_scores = partial(portable.indexer_scores, scorer=_scorer)
indexer_topk = partial(portable.indexer_topk, scorer=_scorer)
