"""Rounding sizes on the host. Triton has these too, but may be absent, and calls them slowly."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
