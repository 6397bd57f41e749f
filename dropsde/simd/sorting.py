"""Batcher's bitonic sort of integers, which has no branch to mispredict and no bad case.

Every comparison puts the smaller key first. So a block that does not exist can stand for keys
that are larger than all others, and the length need not be a power of two.
"""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from dropsde.simd.kernel import inline
from dropsde.simd.vector import WIDE, Vector, address_of, load_wide, reverse, shuffle, store, where

# So many keys are sorted in registers.
BLOCK = 4 * WIDE


def _network(partners: Sequence[int], lanes: Sequence[int]) -> Any:
    """Make an intrinsic that sorts, or partly sorts, keys in registers.

    It compares the key of each rank r with that of rank r ^ partner, for each partner in turn.
    Meanwhile rank r lies in `lanes[r]`, so the keys must be in no order or `lanes` in its own.
    """
    ranks = sorted(range(len(lanes)), key=lanes.__getitem__)

    def compare(typing: Any, keys: Any, first: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            at = address_of(context, builder, signature, values, Vector(keys.dtype, len(lanes)))
            current = builder.load(at, align=1)
            for partner in partners:
                other = shuffle(
                    builder, current, current, (lanes[rank ^ partner] for rank in ranks)
                )
                low, high = (
                    builder.select(builder.icmp_signed(test, current, other), current, other)
                    for test in "<>"
                )
                picks = (k + len(lanes) * (rank > rank ^ partner) for k, rank in enumerate(ranks))
                current = shuffle(builder, low, high, picks)
            builder.store(shuffle(builder, current, current, lanes), at, align=1)

        return types.void(keys, types.intp), generate

    compare.__name__ = compare.__qualname__ = f"compare_{len(partners)}_times"
    return intrinsic(compare)


def _halvings(size: int) -> list[int]:
    return [size >> k for k in range(1, size.bit_length())]


def _merges(size: int) -> list[int]:
    """List the partners that sort `size` keys: each half, the mirror image, and the halvings."""
    return [*_merges(size // 2), size - 1, *_halvings(size // 2)] if size > 1 else []


_sort_vector = _network(_merges(WIDE), range(WIDE))
# Near ranks meet most often. In the same lane of two registers, they need no shuffle to do so.
_sort_block = _network(_merges(BLOCK), [rank % 4 * WIDE + rank // 4 for rank in range(BLOCK)])
_finish_block = _network(_halvings(BLOCK), range(BLOCK))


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
        _compare_vectors(keys, 2 * run - WIDE, True)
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
    for i in range(0, len(keys), WIDE):
        if i < i ^ partner < len(keys):
            current, other = load_wide(keys, i), load_wide(keys, i ^ partner)
            other = reverse(other) if is_mirrored else other
            high = where(current > other, current, other)
            store(keys, i, where(current < other, current, other))
            store(keys, i ^ partner, reverse(high) if is_mirrored else high)
