"""The cards that a plan is for: named by the user, or this machine's."""

import re
from typing import NamedTuple

import torch

OLDEST_ARCH = 80  # that twinhull's kernels run on
_MIB = 2**20


class Card(NamedTuple):
    name: str
    arch: int  # 80 for sm80
    memory: int  # in bytes


# Memory as nvidia-smi reports it, which is less than the name says on cards with ECC.
CARDS = (
    Card("A10", 86, 23_028 * _MIB),
    Card("A100-40GB", 80, 40_960 * _MIB),
    Card("A100-80GB", 80, 81_920 * _MIB),
    Card("L4", 89, 23_034 * _MIB),
    Card("L40S", 89, 46_068 * _MIB),
    Card("H100", 90, 81_559 * _MIB),
    Card("H200", 90, 143_771 * _MIB),
    Card("B200", 100, 183_359 * _MIB),
)
_OLDER_ARCHS = {"P100": 60, "P40": 61, "V100": 70, "T4": 75, "2080": 75}  # by a word of the name
_NAMES = ", ".join(card.name for card in CARDS)


def named_card(name: str, memory: int | None) -> Card:
    """A card of the table. With `memory` any other, an sm80 unless its name says otherwise."""
    words = re.findall(r"[A-Z0-9]+", name.upper())
    key = "-".join(words).removeprefix("NVIDIA-")
    for card in CARDS:
        if card.name == key:
            return card._replace(memory=memory or card.memory)
    if memory is None:
        raise ValueError(f"--gpu must be one of {_NAMES}, or come with --gpu-memory; got {name!r}")
    if arch := re.fullmatch(r"SM-?(\d{2,3})", key):
        return Card(name, int(arch[1]), memory)
    older = (_OLDER_ARCHS[word] for word in words if word in _OLDER_ARCHS)
    return Card(name, min(older, default=OLDEST_ARCH), memory)


def local_cards() -> tuple[Card, int]:
    """This machine's kind of card, and how many it has."""
    count = torch.cuda.device_count() if torch.cuda.is_available() and torch.version.cuda else 0
    found = map(torch.cuda.get_device_properties, range(count))
    kinds = {Card(gpu.name, gpu.major * 10 + gpu.minor, gpu.total_memory) for gpu in found}
    if not kinds:
        raise ValueError(f"this machine has no NVIDIA GPU in use: pass --gpu, one of {_NAMES}")
    if len({card[:2] for card in kinds}) > 1:
        names = " and ".join(sorted({card.name for card in kinds}))
        raise ValueError(f"this machine has {names}: choose one kind with CUDA_VISIBLE_DEVICES")
    return min(kinds), count
