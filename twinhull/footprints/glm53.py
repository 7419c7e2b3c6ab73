"""GLM-5.3-Flash: a state in three layers of four, and latent rows with pooled keys in the rest."""

from math import prod

import torch

from shared_ops.formats import FP8_DS_MLA, FP8_NOPE, PLAIN
from shared_ops.formats.index_page import SCALE_BYTES
from shared_ops.hybrid import Mamba2StateDType, RequestMemory
from shared_ops.hybrid.sharding import shard
from shared_ops.models.checkpoint import Shapes
from shared_ops.models.glm53.config import is_linear, stages_without_both_kinds
from shared_ops.models.glm53.tensors import text_shapes, tower_shapes
from shared_ops.runtime.arithmetic import cdiv, round_up
from twinhull.footprints.base import Allocation, Cache, Footprint, Held, Load, Split
from twinhull.footprints.latent import AXES, row_dtype
from twinhull.footprints.weight_formats import FLOAT32, HALF_BYTES, UNQUANTIZED, WeightFormat

_BY_HEAD = ("q_proj", "k_proj", "v_proj", "b_proj", "f_b_proj", "g_b_proj")
_CONVOLUTIONS = ("q_conv1d", "k_conv1d", "v_conv1d")
_AXES = AXES | dict.fromkeys((*_BY_HEAD, *_CONVOLUTIONS, "A_log", "dt_bias"), 0)
_MLPS = ("gate_proj", "up_proj", "down_proj")
_SPARSE_MATRICES = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj")
_WHOLE_IN_TOWER = ("patch_embed.", "downsample.", "merger.proj.")
_SGLANG_STATE_SHARE = 0.2  # of all cache memory
_SGLANG_STATES = 4  # that it reserves for each running request, with its radix cache on


class Glm53Footprint(Footprint):
    page = 256
    fp8_format = FP8_NOPE

    def shapes(self) -> Shapes:
        return text_shapes(self.config)

    def held(self, name: str, shape: tuple[int, ...], stored: WeightFormat) -> Held:
        path, layer = name.removesuffix(".weight"), int(name.split(".")[3])
        module = path.rpartition(".")[2]
        storage, in_sglang = UNQUANTIZED, self.engine == "sglang"
        # vLLM widens the sparse layers' matrices as it loads them.
        stays_fp8 = in_sglang and module in _SPARSE_MATRICES and not is_linear(self.config, layer)
        if module in _MLPS or stays_fp8:
            storage = stored.storage_of(path)
        elif module.startswith("hc_") or module in (*_CONVOLUTIONS, "A_log", "dt_bias"):
            storage = FLOAT32
        is_copied = module == "kv_b_proj" and in_sglang
        return Held(module, shape, storage, _AXES.get(module), is_copied=is_copied)

    def check(self, split: Split, stages: list[range]) -> None:
        if stages_without_both_kinds(self.config, stages):
            raise ValueError("each pipeline stage needs a linear and a sparse layer")

    def outside_layers(self, layers: range, split: Split, table_bytes: int) -> int:
        tower = 0
        if self.engine == "sglang":
            for name, shape in tower_shapes(self.model.vision_config).items():
                is_whole = any(part in name for part in _WHOLE_IN_TOWER)
                tower += prod(shape) * HALF_BYTES // (1 if is_whole else split.tp)
        return super().outside_layers(layers, split, table_bytes) + tower

    def request(self, layers: range, context: int, split: Split, cache: Cache) -> RequestMemory:
        config = self.config
        linear = sum(is_linear(config, layer) for layer in layers)
        pools = context // config.index_kpool * (config.index_head_dim + SCALE_BYTES)
        open_pool = 2 * config.index_kpool * config.index_head_dim * cache.dtype.itemsize
        rows = context * cache.format.row_bytes(config.kv_lora_rank, cache.dtype)
        return RequestMemory(
            layers=layers,
            state_layers=linear,
            kv_layers=len(layers) - linear,
            state_bytes=linear * self._state(split, cache),
            kv_bytes=(len(layers) - linear) * (rows + pools + open_pool),
            state_dtype=Mamba2StateDType(conv=cache.dtype, temporal=torch.float32),
            kv_dtype=row_dtype(cache),
        )

    def allocation(self, layers: range, load: Load, split: Split, cache: Cache) -> Allocation:
        request = self.request(layers, load.context, split, cache)
        token = self.token_bytes(layers, split, cache)
        if self.engine == "sglang":  # two pools, and the first to fill limits the requests
            shares = request.kv_bytes / (1 - _SGLANG_STATE_SHARE)
            states_share = _SGLANG_STATES * request.state_bytes / _SGLANG_STATE_SHARE
            return Allocation(round(self.page * token), round(max(shares, states_share)))
        # One pool, whose pages hold so many rows that a layer's state fits in one.
        sized_as = PLAIN if cache.format is PLAIN else FP8_DS_MLA
        row = sized_as.row_bytes(self.config.kv_lora_rank, cache.dtype)
        tokens = round_up(cdiv(self._state(split, cache), row), self.page)
        block = round(tokens * token)
        states = cdiv(request.state_layers, max(1, block // (tokens * row)))
        # With prefix caching a request holds two states. Its open pools take a block too.
        return Allocation(block, (cdiv(load.context, tokens) + 2 * states + 1) * block)

    def flags(self, split: Split) -> tuple[str, ...]:
        """vLLM takes this model's pictures only in its Rust front end."""
        return ("--language-model-only",) if self.engine == "vllm" else ()

    def _state(self, split: Split, cache: Cache) -> int:
        """A linear layer's: the convolutions' last inputs, and a float32 matrix a head."""
        config, width = self.config, self.config.linear_head_dim
        heads = shard("linear_num_heads", config.linear_num_heads, split.tp)
        window = 3 * width * (config.linear_conv_kernel_dim - 1) * cache.dtype.itemsize
        return heads * (window + width * width * torch.float32.itemsize)
