"""A recipe gives Triton's C launcher what Triton itself would, under each release."""

import pytest
import torch

from shared_ops.runtime.recipe import STREAM, Allocation, Pointer, make_recipe
from tests.support.ahead_of_time import TRITON_RELEASES, compile_launches, path_of_triton


def listening_launcher(calls):
    """Triton's own class. Its constructor needs the CUDA driver."""
    from triton.backends.nvidia.driver import CudaLauncher

    launcher = object.__new__(CudaLauncher)
    vars(launcher).update(
        launch=lambda *native: calls.append(native),
        **dict.fromkeys(("global_scratch_size", "profile_scratch_size", "gsan_enabled"), 0),
        **dict.fromkeys(("global_scratch_align", "profile_scratch_align", "num_ctas"), 1),
        launch_cooperative_grid=False,
        launch_pdl=True,
        arg_annotations=["annotations"],
        kernel_signature=b"signature",
    )
    return launcher


def arguments(stream, *values):
    return [3, 2, 1, stream, 0xF00, (4, 1, 0), None, None, None, *values]


def replay_two_launches():
    replayed, expected = [], []
    launcher = listening_launcher(replayed)
    # After one input: 600 bytes of scratch with gaps, the result, and more scratch.
    allocations = [
        Allocation((3, 50), (125, 1), torch.float16),
        Allocation((7,), (1,), torch.float32),
        Allocation((5,), (1,), torch.int32),
    ]
    launches = [
        (launcher, arguments(STREAM, Pointer(0, 32), Pointer(1, 0), 0.5, None)),
        (launcher, arguments(STREAM, Pointer(1, 16), Pointer(3, 4), Pointer(2, 0), 64)),
    ]
    recipe = make_recipe(1, allocations, launches, results=[2])
    assert recipe.allocations == [allocations[1], ((1024 + 512,), (1,), torch.uint8)]
    assert recipe.pick_result(["input", "result", "scratch"]) == "result"
    assert not replayed

    recipe.launch([10_000, 20_000, 30_000], stream=77)
    listening_launcher(expected)(*arguments(77, 10_032, 30_000, 0.5, None))
    listening_launcher(expected)(*arguments(77, 30_016, 31_028, 20_000, 64))
    assert replayed == expected


@pytest.mark.parametrize("release", TRITON_RELEASES)
def test_launches_match_tritons_with_scratch_in_one_allocation(release):
    assert compile_launches(replay_two_launches, 90, triton_path=path_of_triton(release)) == []
