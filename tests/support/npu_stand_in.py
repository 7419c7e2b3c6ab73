"""A strict stand-in for torch_npu on an Ascend 310P, which no test machine has.

It computes on the CPU, and refuses whatever the chip's operators refuse or leave undefined.
"""

from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch

from tests.support.attention import exact_attention

UNPAD = "_npu_flash_attention_unpad"
UNPAD_V2 = "_npu_flash_attention_unpad_v2"
PROMPT = "npu_prompt_flash_attention"
_NO_WINDOW = 2**31 - 1


class ChipRefusal(RuntimeError):
    """A call that the 310P would fail, or answer wrongly."""


class Call(NamedTuple):
    operator: str
    args: tuple
    kwargs: dict


def _require(holds, rule):
    if not holds:
        raise ChipRefusal(rule)


def _require_operands(query, key, value, max_head_size):
    _require(all(x.dtype == torch.float16 for x in (query, key, value)), "float16 only")
    _require(all(x.is_contiguous() for x in (query, key, value)), "operands must be contiguous")
    _require(key.shape == value.shape, "K and V must be alike")
    head_size = query.shape[-1]
    _require(key.shape[-1] == head_size, "Q and K must share a head size")
    _require(head_size % 16 == 0 and head_size <= max_head_size, f"head size {head_size}")


def _unpad(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out):
    _require(query.dim() == key.dim() == 3, "the layout is [T, N, D]")
    _require_operands(query, key, value, max_head_size=256)
    _require(out.shape == query.shape and out.dtype == query.dtype, "out must be like Q")
    _require(out.is_contiguous(), "out must be contiguous")
    _require(seq_len.is_cpu and seq_len.dtype == torch.int32, "lengths are a CPU int32 tensor")
    _require(seq_len.dim() == 1 and 1 <= len(seq_len) <= 2000, "1 to 2000 segments")
    lengths = seq_len.numpy().tolist()
    _require(min(lengths) > 0, "an empty segment")
    _require(len(key) == len(query), "Q and K of different length")
    _require(sum(lengths) == len(query), "lengths must sum to T")
    _require((num_heads, num_kv_heads) == (query.shape[1], key.shape[1]), "head counts")
    _require(num_heads % num_kv_heads == 0, "KV heads must divide the heads")
    out.copy_(exact_attention(query, key, value, lengths, scale=scale_value))


def _unpad_v2(
    query, key, value, seq_len, scale_value, num_heads, num_kv_heads, *, kernel_type=0, out
):
    _require(kernel_type in (0, 2), "kernel_type")
    _unpad(query, key, value, seq_len, scale_value, num_heads, num_kv_heads, out)


def _as_bsnd(tensor, layout, heads):
    _require(layout in ("BSH", "BSND", "BNSD"), "layout")
    _require(tensor.dim() == len(layout), f"the rank of {layout}")
    _require(tensor.is_contiguous(), "operands must be contiguous")
    if layout == "BSH":
        _require(tensor.shape[-1] % heads == 0, "head counts")
        return tensor.unflatten(-1, (heads, -1))
    return tensor.transpose(1, 2).contiguous() if layout == "BNSD" else tensor


def _prompt(
    query,
    key,
    value,
    *,
    num_heads=1,
    scale_value=1.0,
    pre_tokens=_NO_WINDOW,
    next_tokens=0,
    input_layout="BSH",
    num_key_value_heads=0,
    **others,
):
    _require(not others, f"not supported: {', '.join(others)}")
    _require(pre_tokens == _NO_WINDOW and next_tokens in (0, _NO_WINDOW), "windows")
    _require(num_key_value_heads == 0, "num_key_value_heads must be 0")
    q, k, v = (_as_bsnd(x, input_layout, num_heads) for x in (query, key, value))
    _require_operands(q, k, v, max_head_size=512)
    batch, queries, heads, _ = q.shape
    _require(heads == k.shape[2] == num_heads and len(k) == batch, "head counts")
    _require(batch <= 128 and heads <= 256 and max(queries, k.shape[1]) <= 65535, "size limits")
    if not (q.numel() and k.numel()):
        return torch.full_like(query, torch.nan)  # the chip returns early and writes nothing
    packed = (x.flatten(0, 1) for x in (q, k, v))
    out = exact_attention(*packed, [queries] * batch, [k.shape[1]] * batch, scale_value)
    out = out.half().view(q.shape)
    return (out.transpose(1, 2) if input_layout == "BNSD" else out).reshape(query.shape)


class StandIn(ModuleType):
    """Put one in `sys.modules["torch_npu"]`. `calls` lists what it was asked."""

    def __init__(self, operators=(UNPAD, UNPAD_V2, PROMPT), soc_version=202):
        super().__init__("torch_npu")
        self.__spec__ = ModuleSpec("torch_npu", None)
        self.npu = SimpleNamespace(get_soc_version=lambda: soc_version)
        self.calls = []
        functions = {UNPAD: _unpad, UNPAD_V2: _unpad_v2, PROMPT: _prompt}
        for name in operators:
            setattr(self, name, self._recorded(name, functions[name]))

    def _recorded(self, name, function):
        def call(*args, **kwargs):
            self.calls.append(Call(name, args, kwargs))
            return function(*args, **kwargs)

        return call


class HostReads(torch.overrides.TorchFunctionMode):
    """Lists the reads of a tensor's values that would be syncs if it were on the chip."""

    _SYNCS = frozenset({"tolist", "item", "cpu", "__int__", "__index__", "__bool__", "__float__"})

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self._SYNCS:
            self.reads.append(function.__name__)
        return function(*args, **(kwargs or {}))
