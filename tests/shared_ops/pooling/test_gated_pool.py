import pytest
import torch

from shared_ops import gated_pool
from tests.shared_ops.pooling.problems import GLM, V4_INDEX, V4_RATIO_4, V4_RATIO_128, Requests
from tests.shared_ops.rope.problems import assert_rounded

each_backend = pytest.mark.parametrize("backend", ["reference", "triton"])
ODD = {"ratio": 3, "dim": 12, "overlap": True, "finished": True}


@each_backend
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(GLM | {"dtype": torch.bfloat16}, id="glm-ring"),
        pytest.param(GLM | {"dtype": torch.half, "state_dtype": torch.float32}, id="wider-state"),
        pytest.param(V4_RATIO_4 | {"page_size": 4, "rows": 4}, id="v4-pages"),
        pytest.param(V4_INDEX | {"page_size": 16, "rows": 8}, id="v4-ring-a-page"),
        pytest.param(ODD | {"rows": 5}, id="smallest-ring"),
        pytest.param({"ratio": 1, "dim": 1}, id="no-pooling"),
    ],
)
def test_steps_are_cut_anywhere(device, backend, layout):
    """The long step's last tokens take the rows of the ring that its first entry reads."""
    requests = Requests(device, [26, 9], **layout)
    requests.step(backend, (0, 0, 6), (1, 0, 2), padding=2)
    requests.step(backend, (1, 2, 3), (0, 6, 23))
    requests.step(backend, (0, 23, 24), (1, 3, 4), padding=1)
    requests.step(backend, (0, 24, 26), (1, 4, 9))


@each_backend
@pytest.mark.parametrize("layout", [{}, {"page_size": 8, "rows": 8}], ids=["ring", "pages"])
def test_groups_of_128(device, backend, layout):
    requests = Requests(device, [384], **V4_RATIO_128, **layout)
    requests.step("reference", (0, 0, 126))
    requests.step(backend, (0, 126, 257))
    requests.step("reference", (0, 257, 383))
    requests.step(backend, (0, 383, 384))


@each_backend
def test_the_cuts_change_no_bit(device, backend):
    requests = Requests(device, [12], **V4_INDEX, dtype=torch.bfloat16)
    whole = requests.step(backend, (0, 0, 12))
    single = [requests.step(backend, (0, p, p + 1)) for p in range(12)]
    assert torch.equal(torch.cat(single), whole)


@each_backend
@pytest.mark.parametrize("layout", [{"page_size": 4, "rows": 4}, {"page_size": 16, "rows": 8}])
def test_a_prefix_resumes_from_the_end_of_a_page(device, backend, layout):
    requests = Requests(device, [36, 36], **V4_INDEX, **layout)
    requests.step(backend, (0, 0, 36))
    shared = 16 // layout["page_size"]
    requests.inputs[1][:16] = requests.inputs[0][:16]
    requests.state.table[1, :shared] = requests.state.table[0, :shared]
    requests.step(backend, (1, 16, 21))


@each_backend
def test_a_request_resumes_from_whole_pages_that_another_writes_in_the_same_step(device, backend):
    requests = Requests(device, [12, 12], **V4_INDEX, page_size=4, rows=4)
    requests.inputs[1][:8] = requests.inputs[0][:8]
    requests.state.table[1, :2] = requests.state.table[0, :2]
    requests.step(backend, (1, 8, 12), (0, 0, 12))


@each_backend
def test_rejected_drafts_are_redone_from_a_larger_ring(device, backend):
    drafts = 3
    requests = Requests(device, [12], **GLM, rows=4 + drafts - 1)
    requests.step(backend, (0, 0, 7 + drafts))
    requests.inputs[0][7:].normal_()
    requests.step(backend, (0, 7, 12))


@each_backend
def test_padding_touches_no_state(device, backend):
    requests = Requests(device, [4], **GLM)
    call = requests.arguments((0, 0, 4))
    call["request_ids"] = torch.tensor([-1, 1, 0, 1 << 32], device=device)
    call["positions"] = torch.tensor([3, 3, -1, 3], device=device)
    assert (gated_pool(**call, backend=backend) == 0).all()
    assert requests.memory.tensor.isnan().all()
    requests.memory.assert_intact()


@each_backend
@pytest.mark.parametrize("block", [-1, 2, 1 << 32, "unlisted"])
def test_a_missing_block_gives_nan_to_the_entry_that_needs_it(device, backend, block):
    requests = Requests(device, [8], **GLM, page_size=4)
    requests.memory.tensor.zero_()
    columns = [] if block == "unlisted" else [block] * 2
    table = torch.tensor([columns], dtype=torch.int64, device=device)
    requests.state = requests.state._replace(table=table)
    out = gated_pool(**requests.arguments((0, 2, 8)), backend=backend)
    assert out[1].isnan().all()
    assert_rounded(out[2:], requests.expected(0, 4, 8))
    assert (requests.memory.tensor == 0).all()
    requests.memory.assert_intact()


@each_backend
def test_extreme_scores(device, backend):
    requests = Requests(device, [4], ratio=4, dim=5)
    values, scores = requests.inputs[0].chunk(2, 1)
    scores[:, :2] = -1e30
    scores[2, 0], scores[1, 1], scores[1:, 2] = 1e30, -1e20, -torch.inf
    scores[0, 3], scores[3, 4] = torch.nan, torch.inf
    entry = gated_pool(**requests.arguments((0, 0, 4)), backend=backend)[3]
    assert torch.equal(entry[:3], values[[2, 1, 0], [0, 1, 2]])
    assert entry[3:].isnan().all()


@each_backend
def test_a_narrower_result_and_an_empty_batch(device, backend):
    requests = Requests(device, [4], **V4_INDEX)
    out = gated_pool(**requests.arguments((0, 0, 4)), out_dtype=torch.bfloat16, backend=backend)
    assert out.dtype == torch.bfloat16
    assert_rounded(out, requests.expected(0, 0, 4))
    call = requests.arguments((0, 0, 4))
    call |= {name: call[name][:0] for name in ("values", "scores", "positions", "request_ids")}
    assert gated_pool(**call, backend=backend).shape == (0, 128)


def with_state(**changes):
    return lambda call: {"state": call["state"]._replace(**changes)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"scores": c["scores"].half()}, "scores must be torch.float32"),
        (lambda c: {"bias": c["bias"][:, :12]}, r"bias must have shape \[ratio, 24\]"),
        (lambda c: {"bias": c["bias"][:0]}, "bias must not be empty"),
        (lambda c: {"bias": c["bias"].repeat(2, 1)}, "at least 11 rows in a block"),
        (lambda c: {"positions": c["positions"][1:]}, "positions must have shape"),
        (lambda c: {"positions": c["positions"].flip(0)}, "positions count up by one"),
        (lambda c: {"overlap": False}, r"norm_weight must have shape \[24\]"),
        (lambda c: {"overlap": None}, "overlap must be True or False"),
        (lambda c: {"norm_eps": -1.0}, "norm_eps must be positive"),
        (lambda c: {"rope": (torch.ones(9, 7),) * 2}, "at least 14; got 12"),
        (lambda c: {"out_dtype": torch.int8}, "out_dtype must be"),
        (lambda c: {"state": tuple(c["state"])}, "state must be a PoolState"),
        (with_state(values=torch.ones(1, 6, 24).half()), "state.values must be torch.float32"),
        (with_state(scores=torch.ones(1, 24, 6).mT), "state.scores must have stride 1"),
        (with_state(table=torch.zeros(1).int()), "state.table must have shape"),
        (with_state(page_size=0), "state.page_size must be at least 1"),
    ],
)
def test_bad_input_writes_nothing(change, message):
    requests = Requests("cpu", [6], **ODD)
    call = requests.arguments((0, 0, 6))
    with pytest.raises((ValueError, TypeError), match=message):
        gated_pool(**call | change(call))
    assert requests.memory.tensor.isnan().all()
