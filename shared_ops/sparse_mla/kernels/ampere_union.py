"""Finding the union of the rows that a group of neighbouring tokens select.

A program adds one token after another to the union, and finds the rows that are already there in a
hash table. A row that the table has no place for is merely listed again for the next token that
selects it. The earliest row wins a place, so the same indices always give the same union.

The table is in shared memory, which Triton can only index through PTX. In global memory, the
kernel took twice as long.
"""

import triton
import triton.language as tl

from shared_ops.formats.addressing import is_valid
from shared_ops.sparse_mla.kernels.common import Columns, load_slots

# A slot has one place in each of the table's levels. An entry is its column in the union, above
# the slot's bits that its place does not tell.
_LEVELS = tl.constexpr(2)
_PLACE_BITS = tl.constexpr(12)
_TAG_BITS = tl.constexpr(17)
_PLACES = tl.constexpr(1 << _PLACE_BITS.value)
_TAG_MASK = tl.constexpr((1 << _TAG_BITS.value) - 1)
_EMPTY = tl.constexpr(2**31 - 1)
_MOST_HEADS = tl.constexpr(64)  # of a group
_SAMPLES = tl.constexpr(32)  # of a token's columns

_NEW_TABLE = tl.constexpr(
    f"{{ .shared .align 16 .b32 table[{_LEVELS.value * _PLACES.value}]; mov.u32 $0, table; }}"
)
_CLEAR_FOUR = tl.constexpr(
    "{ .reg .b32 e; mov.b32 e, 0x7fffffff; st.shared.v4.b32 [$1], {e,e,e,e}; mov.b32 $0, 0; }"
)
_LOAD = tl.constexpr("ld.volatile.shared.b32 $0, [$1];")
_MIN_UNLESS_EMPTY = tl.constexpr("""{
.reg .pred p;
setp.ne.s32 p, $2, 0x7fffffff;
mov.b32 $0, 0;
@p atom.shared.min.s32 $0, [$1], $2;
}""")

SAMPLED_TOKENS = tl.constexpr(64)
MOST_COLUMNS = 1 << (31 - _TAG_BITS.value)
MOST_SLOTS = _TAG_MASK.value * _PLACES.value  # the last tag is that of _EMPTY
UNION_GRANULE = tl.constexpr(64)  # the most rows that an attention kernel takes in a step


@triton.jit
def _columns_of(cache, token):
    end = cache.topk
    if cache.lengths is not None:
        end = tl.minimum(end, tl.load(cache.lengths + token))
    return Columns(cache.indices + token * cache.indices_stride, 0, end)


@triton.jit(do_not_specialize=["tokens"])
def sparse_mla_overlap(cache, overlaps, tokens, BLOCK: tl.constexpr):
    """For tokens all over the batch: roughly, the share of their rows that the next has too."""
    token = tl.program_id(0).to(tl.int64) * (tokens - 1) // SAMPLED_TOKENS
    own, other = _columns_of(cache, token), _columns_of(cache, token + 1)
    samples = tl.load(own.indices + tl.arange(0, _SAMPLES) * (tl.maximum(own.end, 0) // _SAMPLES))
    found = tl.zeros([BLOCK], tl.int32)
    for first in tl.range(0, other.end, BLOCK, num_stages=1):
        slots = load_slots(other, first + tl.arange(0, BLOCK))
        nearest = tl.min((slots[None, :] - samples[:, None]).to(tl.uint32), 0)
        found += (is_valid(cache, slots) & (nearest == 0)).to(tl.int32)
    valid = tl.sum(is_valid(cache, samples).to(tl.int32))
    tl.store(overlaps + tl.program_id(0), tl.minimum(tl.sum(found) / tl.maximum(valid, 1), 1.0))


@triton.jit
def _next_places(places, tags):
    """Slots that met in one level have different tags, and so part in the next."""
    return (places + tags * 1567) & (_PLACES - 1)


@triton.jit
def _look_up(table, slots):
    """Each valid slot's column in the union, or −1."""
    places, tags = slots, slots >> _PLACE_BITS
    columns = tl.full(slots.shape, -1, tl.int32)
    for level in tl.static_range(_LEVELS):
        places = _next_places(places, tags)
        addresses = table + 4 * (level * _PLACES + places)
        entries = tl.inline_asm_elementwise(_LOAD, "=r,r", [addresses], tl.int32, False, 1)
        columns = tl.where(entries & _TAG_MASK == tags, entries >> _TAG_BITS, columns)
    return columns


@triton.jit
def _insert(table, slots, columns, wanted):
    """Of two entries that meet, the later moves on a level, whichever thread came first."""
    places = slots
    entries = tl.where(wanted, columns << _TAG_BITS | slots >> _PLACE_BITS, _EMPTY)
    for level in tl.static_range(_LEVELS):
        places = _next_places(places, entries & _TAG_MASK)
        operands = [table + 4 * (level * _PLACES + places), entries]
        held = tl.inline_asm_elementwise(_MIN_UNLESS_EMPTY, "=&r,r,r", operands, tl.int32, False, 1)
        entries = tl.maximum(entries, held)
    tl.debug_barrier()


@triton.jit
def _unite(cache, first_token, choosers, capacity, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """The union's length. −1 if it does not fit, or if one bit would have to count a row twice."""
    table = tl.inline_asm_elementwise(_NEW_TABLE, "=r", [], tl.int32, False, 1)
    fours = table + 16 * tl.arange(0, _LEVELS * _PLACES // 4)
    tl.inline_asm_elementwise(_CLEAR_FOUR, "=r,r", [fours], tl.int32, False, 1)
    tl.debug_barrier()
    union, length = choosers + capacity, 0
    repeats = tl.zeros([BLOCK], tl.int32)
    for member in tl.range(GROUP, num_stages=1):
        own, bit = _columns_of(cache, first_token + member), 1 << member
        for first in tl.range(0, own.end, BLOCK, num_stages=1):
            slots = load_slots(own, first + tl.arange(0, BLOCK))
            new = is_valid(cache, slots)
            if member > 0:
                found = _look_up(table, slots)
                known = new & (found >= 0)
                before = tl.atomic_or(choosers + found, bit, known, sem="relaxed", scope="cta")
                repeats |= tl.where(known, before & bit, 0)
                new &= found < 0
            columns = length + tl.cumsum(new.to(tl.int32), 0) - 1
            length += tl.sum(new.to(tl.int32))
            new &= columns < capacity
            tl.store(union + columns, slots, new)
            tl.store(choosers + columns, bit, new)
            if member < GROUP - 1:
                _insert(table, slots, columns, new)
    padding = length + tl.arange(0, UNION_GRANULE)
    tl.store(choosers + padding, 0, padding < capacity)
    return tl.where((tl.max(repeats) > 0) | (length > capacity), -1, length)


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["lse"])
def sparse_mla_union(
    cache, overlaps, unions, lengths, lse, heads, capacity, least_overlap,
    GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a group. It also sets `lse` to NaN, which marks a token as still to do.

    `unions` is [groups, 2, capacity]: each row's choosers, a bit for each token, then the slots.
    A length is −1 where there is no union. The overlap counts for the whole batch, because a few
    unions would take a whole wave of long programs.
    """
    group = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, _MOST_HEADS)
    tl.store(lse + group * GROUP * heads + head, float("nan"), head < GROUP * heads)
    length = -1
    if tl.sum(tl.load(overlaps + tl.arange(0, SAMPLED_TOKENS))) >= least_overlap * SAMPLED_TOKENS:
        length = _unite(cache, group * GROUP, unions + group * 2 * capacity, capacity, GROUP, BLOCK)
    tl.store(lengths + group, length)
