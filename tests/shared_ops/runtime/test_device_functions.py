"""The e4m3 functions against PyTorch's own conversion, and the launcher against Triton's."""

import pytest
import torch
import triton
import triton.language as tl

from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.e4m3 import (
    KEY_GAIN,
    WORD_SCALE,
    decode_e4m3,
    decode_e4m3_keys,
    decode_e4m3_words,
    decode_finite_e4m3,
    encode_e4m3,
    power_of_two_scale,
)
from shared_ops.runtime.launch import Launcher

E4M3 = torch.float8_e4m3fn


@triton.jit
def _convert(source, target, count, ACTION: tl.constexpr, NATIVE: tl.constexpr):
    at = tl.arange(0, 2048)
    x = tl.load(source + at, at < count)
    if ACTION == "encode":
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


def every_pair_of_bytes(device):
    """uint8 [2¹⁶, 4]. Each pair fills the even places of one word, and the odd ones of another."""
    pairs = torch.arange(1 << 16, device=device).short().view(torch.uint8).view(-1, 2)
    return torch.stack([pairs, pairs[torch.randperm(len(pairs))]], 2).flatten(1)


@triton.jit
def _decode(source, target, DECODER: tl.constexpr, NATIVE: tl.constexpr):
    """A program takes 4,096 bytes, which `source` holds in the type that the decoder takes."""
    WIDTH: tl.constexpr = 64 * 8 // source.dtype.element_ty.primitive_bitwidth
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    tile = tl.load(source + rows * WIDTH + tl.arange(0, WIDTH))
    if DECODER == "bytes":
        values = decode_e4m3(tile, NATIVE)
    elif DECODER == "words":
        values = decode_e4m3_words(tile)
    elif DECODER == "keys":
        values = tl.interleave(*decode_e4m3_keys(tile))
    else:
        values = tl.interleave(*decode_finite_e4m3(tile, target.dtype.element_ty))
    tl.store(target + rows * 64 + tl.arange(0, 64), values)


def decode(decoder, source, dtype=torch.float16, native=False):
    values = source.new_empty((len(source), 4), dtype=dtype)
    _decode[(values.numel() // 4096,)](source, values, decoder, native)
    return values


def assert_same(values, expected):
    torch.testing.assert_close(values.float(), expected, atol=0, rtol=0, equal_nan=True)


def test_every_byte_decodes(device, native):
    codes = every_pair_of_bytes(device).view(-1, 2, 2).mT.flatten(1)  # a pair is two neighbours
    assert_same(decode("bytes", codes, native=native), codes.view(E4M3).float())


def test_every_byte_decodes_by_words(device):
    codes = every_pair_of_bytes(device)
    expected = codes.view(E4M3).float()[:, [0, 2, 1, 3]] / WORD_SCALE.value
    assert_same(decode("words", codes.view(torch.uint32)), expected)


def test_keys_are_exact_and_infinite_for_nan(device):
    codes = every_pair_of_bytes(device)
    keys, expected = decode("keys", codes.view(torch.uint16)), codes.view(E4M3).float()
    assert_same(keys.masked_fill(keys.isinf(), torch.nan), expected * KEY_GAIN.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_byte_decodes_in_either_place_of_a_pair(device, dtype):
    codes = every_pair_of_bytes(device)
    codes[codes & 0x7F == 0x7F] = 0
    assert_same(decode("finite", codes.view(torch.uint16), dtype), codes.view(E4M3).float())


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
