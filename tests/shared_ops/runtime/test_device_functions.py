"""The e4m3 functions against PyTorch's own conversion, and the launcher against Triton's."""

import pytest
import torch
import triton
import triton.language as tl

from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.e4m3 import decode_e4m3, decode_e4m3_pairs, encode_e4m3, power_of_two_scale
from shared_ops.runtime.launch import Launcher

E4M3 = torch.float8_e4m3fn


@triton.jit
def _convert(source, target, count, ACTION: tl.constexpr, NATIVE: tl.constexpr):
    at = tl.arange(0, 2048)
    x = tl.load(source + at, at < count)
    if ACTION == "decode":
        x = decode_e4m3(x, NATIVE)
    elif ACTION == "encode":
        x = encode_e4m3(x, NATIVE)
    elif ACTION == "scale":
        x = power_of_two_scale(x)
    tl.store(target + at, x, at < count)


def convert(action, source, dtype, native=False):
    target = torch.empty_like(source, dtype=dtype)
    _convert[(1,)](source, target, len(source), action, native)
    return target


@pytest.fixture(params=[False, True], ids=["integer", "native"])
def native(request, device):
    if request.param and not gpu_of(device).converts_e4m3:
        pytest.skip("needs sm89 or newer")
    return request.param


def test_every_finite_byte_decodes(device, native):
    codes = torch.arange(256, device=device).to(torch.uint8)
    codes = codes[codes & 0x7F != 0x7F]
    assert torch.equal(convert("decode", codes, torch.float16, native), codes.view(E4M3).half())


@triton.jit
def _decode_pairs(source, target, BY_WORDS: tl.constexpr):
    at = tl.arange(0, 256).reshape(16, 16)
    low, high = decode_e4m3_pairs(tl.load(source + at), target.dtype.element_ty, BY_WORDS)
    tl.store(target + 2 * at, low)
    tl.store(target + 2 * at + 1, high)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("by_words", [False, True])
def test_every_finite_byte_decodes_in_either_place_of_a_pair(device, dtype, by_words):
    codes = torch.stack([torch.randperm(256, device=device) for _ in range(2)], 1).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    values = torch.empty_like(codes, dtype=dtype)
    _decode_pairs[(1,)](codes.view(torch.uint16), values, by_words)
    assert torch.equal(values, codes.view(E4M3).to(dtype))


def test_encoding_rounds_to_even_and_saturates(device, native):
    exact = torch.arange(127, device=device).to(torch.uint8).view(E4M3).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([449, 1e9, torch.inf], device=device)
    x = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, beyond])
    x = torch.cat([x, -x])
    expected = x.clamp(-448, 448).to(E4M3).view(torch.uint8)
    assert torch.equal(convert("encode", x, torch.uint8, native), expected)


def test_the_scale_is_the_least_power_of_two_that_fits(device):
    amax = torch.tensor([448, 448.0001, 447.9, 224, 1e-4, 3e38], device=device)
    expected = torch.exp2(torch.log2(amax.double() / 448).ceil()).float()
    assert torch.equal(convert("scale", amax, torch.float32), expected)


def test_a_launcher_never_reuses_a_kernel_specialised_for_another_call(device):
    copy = Launcher(_convert, ACTION="copy", NATIVE=False)
    for dtype in (torch.float32, torch.int16):
        for start, count in [(0, 1), (0, 32), (0, 33), (1, 32), (0, 48), (0, 1)]:
            source = torch.arange(1, 65, device=device).to(dtype)[start:]
            target = torch.zeros_like(source)
            copy((1,), source, target, count)
            assert torch.equal(target[:count], source[:count])
            assert not target[count:].any()
