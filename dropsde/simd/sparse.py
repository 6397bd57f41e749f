"""Products whose left factor is mostly zeros, as derivatives are behind a ReLU and dropout.

The factor's other entries are listed once. A row of the product is then a sum of a few rows of the
right factor, and stays in registers while they are added. Operands are tuples as in `matrices`.
Terms are added in their order, so a row's result depends on no other row.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dropsde.simd.kernel import aligned, inline
from dropsde.simd.matrices import keep_rolled
from dropsde.simd.rows import load_row, store_row
from dropsde.simd.vector import FUSE, LANES, WIDE, Vector, address_of, broadcast, prefetch

# The sum is taken in groups of so many terms. Their panel, which is a copy of some columns of the
# right factor's rows, then stays in the nearest cache.
_TERMS = 48
# The most bytes in a row of the panel. Its sums fill all but two of AVX2's registers.
_PANEL_BYTES = 14 * 32
# The numbers of columns that are taken at a time, as offsets of `rows`.
_FOURTEEN, _EIGHT, _FOUR, _TWO = (tuple(range(0, n * LANES, LANES)) for n in (14, 8, 4, 2))


class Entries(NamedTuple):
    """The entries of a left factor that are not zero, by group of terms and then by row."""

    values: np.ndarray
    places: np.ndarray  # for each value: where its term's row starts in the panel
    starts: np.ndarray  # (group x row + 1): where a row's values of a group start
    panel: np.ndarray  # working memory

    @classmethod
    def allocate(cls, rows: int, terms: int, dtype: Any) -> Self:
        """Make room for a factor of at most so many rows and terms."""
        return cls(
            aligned((rows * terms,), dtype),
            aligned((rows * terms,), np.uint16),
            aligned((rows * -(-terms // _TERMS) + 1,), np.uint32),
            aligned((_TERMS * _PANEL_BYTES // np.dtype(dtype).itemsize,), dtype),
        )


@inline
def list_entries(entries: Entries, left: tuple, rows: int, terms: int) -> None:
    """Fill `entries` from the factor `left`, whose array is flat. NaN is not zero."""
    (array, first, row_stride, term_stride), panel_row = left, len(entries.panel) // _TERMS
    count = lists = 0
    for group in range(0, terms, _TERMS):
        for row in range(rows):
            start = first + row * row_stride + group * term_stride
            for term in range(min(_TERMS, terms - group)):
                # A zero is written too, and overwritten by the next entry. That needs no branch.
                value = array[np.uint64(start + term * term_stride)]
                entries.values[np.uint64(count)] = value
                entries.places[np.uint64(count)] = term * panel_row
                count += value != 0
            lists += 1
            entries.starts[lists] = count


@inline
def multiply_entries(
    out: tuple, entries: Entries, right: tuple, shape: tuple[int, int, int], adds: bool
) -> None:
    """Write the product of `entries` and `right` into `out`, or if `adds`, add it.

    Both operands are a flat array, its first element, and the distance between rows. `shape` is
    (rows, columns, terms), where the columns are numbers that fill whole wide vectors.
    """
    done = _take_columns(out, entries, right, shape, adds, 0, _FOURTEEN)
    done = _take_columns(out, entries, right, shape, adds, done, _EIGHT)
    done = _take_columns(out, entries, right, shape, adds, done, _FOUR)
    _take_columns(out, entries, right, shape, adds, done, _TWO)


@inline
def _take_columns(
    out: tuple,
    entries: Entries,
    right: tuple,
    shape: tuple[int, int, int],
    adds: bool,
    done: int,
    offsets: tuple[int, ...],
) -> int:
    """Compute as many whole blocks of columns as fit after those `done`. Return their end."""
    (target, target_first, target_stride), (source, source_first, source_stride) = out, right
    starts, panel, (rows, columns, terms) = entries.starts, entries.panel, shape
    length, panel_row = len(offsets) * LANES, len(panel) // _TERMS
    end = columns - (columns - done) % length if length <= panel_row else done
    for column in range(done, end, length):
        lists = np.uint64(0)
        for group in range(0, terms, _TERMS):
            for term in range(min(_TERMS, terms - group)):
                start = source_first + (group + term) * source_stride + column
                store_row(panel, term * panel_row, offsets, load_row(source, start, offsets))
            for row in range(rows):
                start = target_first + row * target_stride + column
                prefetch(target, start + 2 * target_stride, length)
                span = starts[lists], starts[lists + np.uint64(1)]
                _sum_rows(target, start, offsets, adds or group > 0, entries, span)
                lists += np.uint64(1)
    return end


@intrinsic
def _sum_rows(
    typing: Any, out: Any, index: Any, offsets: Any, adds: Any, entries: Any, span: Any
) -> Any:
    """Write the sum of a `span` of the values, times their rows of the panel, at `out[index]`.

    It is an intrinsic because a loop would keep a row's spare lanes in registers too.
    """
    vector = Vector(out.dtype, WIDE)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = address_of(context, builder, signature, arguments, vector)
        values, places, _, panel = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(
                entries, cgutils.unpack_tuple(builder, arguments[4]), strict=True
            )
        )
        first, stop = (
            builder.zext(end, cgutils.intp_t) for end in cgutils.unpack_tuple(builder, arguments[5])
        )
        numbers = [cgutils.intp_t(k) for k in range(len(offsets) * LANES // WIDE)]
        sums = [cgutils.alloca_once_value(builder, target.type.pointee(None)) for _ in numbers]
        with builder.if_then(arguments[3]):
            for k, running_sum in zip(numbers, sums, strict=True):
                builder.store(builder.load(builder.gep(target, [k]), align=1), running_sum)
        with cgutils.for_range(builder, stop, start=first) as loop:
            value, place = (builder.load(builder.gep(at, [loop.index])) for at in (values, places))
            factor = broadcast(context, builder, value, out.dtype, vector)
            row = builder.gep(panel, [builder.zext(place, cgutils.intp_t)])
            for k, running_sum in zip(numbers, sums, strict=True):
                piece = builder.load(builder.gep(builder.bitcast(row, target.type), [k]), align=1)
                term = builder.fmul(factor, piece, flags=FUSE)
                builder.store(
                    builder.fadd(builder.load(running_sum), term, flags=FUSE), running_sum
                )
            keep_rolled(builder)
        for k, running_sum in zip(numbers, sums, strict=True):
            builder.store(builder.load(running_sum), builder.gep(target, [k]), align=1)

    return types.void(out, index, offsets, types.boolean, entries, span), generate
