"""What a family must say about its weights and caches."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from shared_ops.formats import PageFormat
from shared_ops.hybrid import RequestMemory
from shared_ops.models.checkpoint import Shapes
from twinhull.footprints.weight_formats import WeightFormat, weight_format


class Split(NamedTuple):
    """Tensor ranks, pipeline stages, and the tensor ranks that share out a request's cache."""

    tp: int = 1
    pp: int = 1
    cp: int = 1


class Cache(NamedTuple):
    format: PageFormat
    dtype: torch.dtype  # the model's
    flag: str  # the value of --kv-cache-dtype that gives the format


class Load(NamedTuple):
    """What a server must have room for."""

    context: int  # tokens in a request
    step_tokens: int  # the most that vLLM puts in a step
    step_requests: int


class Held(NamedTuple):
    """How a rank holds a tensor of the checkpoint."""

    module: str
    shape: tuple[int, ...]
    storage: str  # one of those in `weight_formats`
    axis: int | None = None  # the one that tensor parallelism divides
    kv_heads: int | None = None  # where its rows are KV heads, which too many ranks share
    is_copied: bool = False  # the engine also keeps it in 16 bits


class Allocation(NamedTuple):
    """The cache bytes that an engine sets aside on one GPU."""

    fixed: int  # however many requests there are
    request: int


class Footprint(ABC):
    """`model` is what `build_config` returns, settled."""

    page = 64  # tokens: the engines hand out whole pages
    fp8_format: PageFormat | None = None  # of its latent rows
    shares_context = False  # whether it takes decode context parallelism

    def __init__(self, model: Any, engine: str) -> None:
        self.model, self.config, self.engine = model, model.text_config, engine

    def weight_format(self) -> WeightFormat:
        stated = getattr(self.config, "quantization_config", None) or self.model.quantization_config
        return weight_format(stated or {})

    @abstractmethod
    def shapes(self) -> Shapes:
        """The checkpoint's tensors. Those outside `layers.N` are counted by `outside_layers`."""

    @abstractmethod
    def held(self, name: str, shape: tuple[int, ...], stored: WeightFormat) -> Held: ...

    @abstractmethod
    def request(self, layers: range, context: int, split: Split, cache: Cache) -> RequestMemory:
        """What one request needs on a rank of that stage, before any rounding to pages."""

    def check(self, split: Split, stages: list[range]) -> None:  # noqa: B027
        """Raises ValueError if the engine or twinhull would refuse the split."""

    def outside_layers(self, layers: range, split: Split, table_bytes: int) -> int:
        """A stage's other weight bytes, given a rank's share of one vocabulary table."""
        return table_bytes * ((layers.start == 0) + (layers.stop == self.config.num_hidden_layers))

    def token_bytes(self, layers: range, split: Split, cache: Cache) -> float:
        """What one more token takes, once a request has filled any windows."""
        long, step = 2**40, self.page * split.cp
        before, after = (self.request(layers, n, split, cache) for n in (long, long + step))
        return (after.kv_bytes - before.kv_bytes) / step

    def allocation(self, layers: range, load: Load, split: Split, cache: Cache) -> Allocation:
        """The context is a multiple of `page`. By default, one page is kept aside for padding."""
        spare = round(self.page * split.cp * self.token_bytes(layers, split, cache))
        return Allocation(spare, self.request(layers, load.context, split, cache).total_bytes)

    def flags(self, split: Split) -> tuple[str, ...]:
        """Any shell words that its server needs besides the layout's."""
        return ()
