"""Batcher's bitonic sort of integers, which has no branch to mispredict and no bad case.

Every comparison puts the smaller key first. So a block that does not exist can stand for keys
that are larger than all others, and the length need not be a power of two.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dropsde.simd.kernel import inline
from dropsde.simd.vector import (
    NATIVE,
    WIDE,
    Vector,
    address_of,
    load_native,
    reverse,
    shuffle,
    store,
    where,
)

# So many keys are sorted in registers.
BLOCK = 4 * WIDE
# A shuffle is cheapest within groups of so many lanes.
_GROUP = 4
# The ranks of the keys that a register holds, lane by lane.
Ranks = tuple[int, ...]


def _network(partners: Sequence[int], size: int, is_in_order: bool = False) -> Any:
    """Make an intrinsic that sorts, or partly sorts, `size` keys in registers.

    It compares the key of each rank r with that of rank r ^ partner, for each partner in turn.
    The smaller keys of a comparison stay together in one register, and the larger ones in another,
    so the ranks wander and are put in order only at the end. Unless `is_in_order`, a key's first
    rank has nothing to do with its place.
    """
    lanes = min(NATIVE, size // 2)
    count = size // lanes
    in_order = [tuple(range(start, start + lanes)) for start in range(0, size, lanes)]
    # Near ranks meet most often. In the same lane of two registers, they need no shuffle to do so.
    at_first = in_order if is_in_order else [tuple(range(k, size, count)) for k in range(count)]

    def compare(typing: Any, keys: Any, first: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            start = address_of(context, builder, signature, values, Vector(keys.dtype, lanes))
            addresses = [builder.gep(start, [ir.IntType(32)(k)]) for k in range(count)]
            registers = {
                ranks: builder.load(address, align=1)
                for ranks, address in zip(at_first, addresses, strict=True)
            }
            for done, partner in enumerate(partners):
                compared = {}
                for ranks in _lower_ranks(list(registers), partners[done:]):
                    others = tuple(rank ^ partner for rank in ranks)
                    pair = _gather(builder, registers, ranks), _gather(builder, registers, others)
                    for test, held in (("<", ranks), (">", others)):
                        compared[held] = builder.select(builder.icmp_signed(test, *pair), *pair)
                registers = compared
            for ranks, address in zip(in_order, addresses, strict=True):
                builder.store(_gather(builder, registers, ranks), address, align=1)

        return types.void(keys, types.intp), generate

    compare.__name__ = compare.__qualname__ = f"compare_{len(partners)}_times"
    return intrinsic(compare)


def _lower_ranks(registers: list[Ranks], partners: Sequence[int]) -> list[Ranks]:
    """Return the lower rank of each pair r, r ^ partners[0], as vectors that take few shuffles.

    The partner's highest bit decides which is lower. Each bit of a rank either picks the register
    or the lane. If this one picks the lane, it changes places with the bit of the registers that
    the later `partners` need last.
    """
    bits = [1 << (partner.bit_length() - 1) for partner in partners]
    lanes, first = len(registers[0]), registers[0]
    if first[0] ^ bits[0] not in first:
        return [ranks for ranks in registers if not ranks[0] & bits[0]]
    all_bits = (1 << k for k in range((lanes * len(registers) - 1).bit_length()))
    of_registers = [bit for bit in all_bits if first[0] ^ bit not in first]
    given_up = max(of_registers, key=lambda bit: [*bits, bit].index(bit))
    vectors = []
    for ranks in registers:
        if not ranks[0] & given_up:
            both = ranks + next(other for other in registers if ranks[0] ^ given_up in other)
            picks = [k for k, rank in enumerate(both) if not rank & bits[0]]
            if sum(k < _GROUP for k in picks) == _GROUP // 2:
                picks.sort(key=lambda k: k % lanes // _GROUP)
            vectors.append(tuple(both[k] for k in picks))
    return vectors


def _gather(builder: Any, registers: dict[Ranks, Any], ranks: Ranks) -> Any:
    """Return the keys of these ranks as one vector. They must lie in at most two registers."""
    sources = [held for held in registers if set(held) & set(ranks)]
    first, second = sources[0], sources[-1]
    return shuffle(builder, registers[first], registers[second], map((first + second).index, ranks))


def _halvings(size: int) -> list[int]:
    return [size >> k for k in range(1, size.bit_length())]


def _merges(size: int) -> list[int]:
    """List the partners that sort `size` keys: each half, the mirror image, and the halvings."""
    return [*_merges(size // 2), size - 1, *_halvings(size // 2)] if size > 1 else []


_sort_vector = _network(_merges(WIDE), WIDE)
_sort_block = _network(_merges(BLOCK), BLOCK)
_finish_block = _network(_halvings(BLOCK), BLOCK, is_in_order=True)


@inline
def sort(keys: Any) -> None:
    """Sort one wide vector, or any number of whole blocks, in place."""
    if len(keys) == WIDE:
        _sort_vector(keys, 0)
        return
    for i in range(0, len(keys), BLOCK):
        _sort_block(keys, i)
    run = BLOCK
    while run < len(keys):
        _compare_vectors(keys, 2 * run - NATIVE, True)
        distance = run // 2
        while distance >= BLOCK:
            _compare_vectors(keys, distance, False)
            distance //= 2
        for i in range(0, len(keys), BLOCK):
            _finish_block(keys, i)
        run *= 2


@inline
def _compare_vectors(keys: Any, partner: int, is_mirrored: bool) -> None:
    """Order the vectors at i and i ^ partner lane by lane, the second reversed if mirrored."""
    for i in range(0, len(keys), NATIVE):
        if i < i ^ partner < len(keys):
            current, other = load_native(keys, i), load_native(keys, i ^ partner)
            other = reverse(other) if is_mirrored else other
            high = where(current > other, current, other)
            store(keys, i, where(current < other, current, other))
            store(keys, i ^ partner, reverse(high) if is_mirrored else high)
