"""Tile sizes for the portable kernel."""

from typing import NamedTuple

from shared_ops.runtime.devices import Gpu


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


def choose_tiles(gpu: Gpu, width: int, element_size: int, longest: int) -> Tiles:
    if element_size == 4:
        return Tiles(32, 32 if width <= 128 else 16, 4, 1)
    if width > 128:
        return Tiles(64, 32, 4 if width <= 160 else 8, 2)
    if longest <= 128 or gpu.arch != 90:
        return Tiles(64, 64, 4, 2)
    return Tiles(128, 64, 8, 3)
