"""The host side of encoder attention's `hopper` backend. Importing this module imports Gluon."""

from functools import cache

from shared_ops.encoder import portable, tuning
from shared_ops.encoder.call import EncoderCall
from shared_ops.encoder.kernels.hopper_attention import hopper_encoder_attend
from shared_ops.runtime.devices import gpu_of
from shared_ops.runtime.launch import Launcher

_REGISTERS_A_LANE = 512  # a multiprocessor's, shared among its warpgroups


@cache
def _kernel(heads: int, group: int, head_size: int, short: bool) -> tuple[Launcher, int]:
    """Also how many of its blocks a multiprocessor holds."""
    main, rest = tuning.split_head(head_size)
    tiles = tuning.hopper_tiles(head_size, short)
    resident_warpgroups = tiles.blocks * (tiles.consumers + 1)
    kernel = Launcher(
        hopper_encoder_attend,
        HEADS=heads, GROUP=group, D=head_size, MAIN=main, REST=rest, CONSUMERS=tiles.consumers,
        BLOCK_K=tiles.keys, STAGES=tiles.stages, REGISTERS=tiles.registers,
        num_warps=4, maxnreg=_REGISTERS_A_LANE // resident_warpgroups // 8 * 8,
    )  # fmt: skip
    return kernel, tiles.blocks


def attend(call: EncoderCall) -> None:
    heads, head_size = call.q.shape[-2:]
    shape = heads, heads // call.k.shape[-2], head_size
    choices = tuning.short_now_and_later(call.longest, call.window is not None)
    (kernel, blocks), (other, _) = (_kernel(*shape, short) for short in choices)
    programs = gpu_of(call.q.device).multiprocessors * blocks
    portable.launch(kernel, other, programs, call, portable.segment_arguments(call))
