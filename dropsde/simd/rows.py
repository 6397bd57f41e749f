"""Rows of several vectors that work as one, and so stay in registers from one use to the next.

A row's `offsets` are a tuple with an entry for every eight lanes, whose length the compiler knows.
LLVM handles only powers of two well. So a row has spare lanes, which it drops as never used.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dropsde.simd.vector import LANES, NATIVE, REGISTER_BYTES, WIDE, Vector, address_of, shuffle


def _pieces(offsets: Any) -> list[range]:
    """Cut a row's lanes into wide vectors, of which the last may be half as long."""
    lanes = range(len(offsets) * LANES)
    return [lanes[start : start + WIDE] for start in lanes[::WIDE]]


def _addresses(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return a pointer to each piece of the row that starts at `array[index]`."""
    array, offsets = signature.args[0], signature.args[2]
    element = context.get_value_type(array.dtype)
    first = builder.bitcast(
        address_of(context, builder, signature, values, Vector(array.dtype)), element.as_pointer()
    )
    return [
        builder.bitcast(
            builder.gep(first, [ir.IntType(32)(piece.start)]),
            ir.VectorType(element, len(piece)).as_pointer(),
        )
        for piece in _pieces(offsets)
    ]


@intrinsic
def load_row(typing: Any, array: Any, index: Any, offsets: Any) -> Any:
    """Load the row that starts at `array[index]`."""
    row = Vector(array.dtype, max(WIDE, 1 << (len(offsets) * LANES - 1).bit_length()))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = [
            builder.load(at, align=1) for at in _addresses(context, builder, signature, values)
        ]
        if parts[-1].type.count < WIDE:
            parts[-1] = shuffle(builder, parts[-1], parts[-1].type(ir.Undefined), range(WIDE))
        parts += [parts[0].type(ir.Undefined)] * (row.lanes // WIDE - len(parts))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [shuffle(builder, *pair, range(2 * parts[0].type.count)) for pair in pairs]
        return parts[0]

    return row(array, index, offsets), generate


@intrinsic
def store_row(typing: Any, array: Any, index: Any, offsets: Any, row: Any) -> Any:
    """Store a row from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = _addresses(context, builder, signature, values)
        for address, piece in zip(addresses, _pieces(offsets), strict=True):
            builder.store(shuffle(builder, values[3], values[3], piece), address, align=1)

    return types.void(array, index, offsets, row), generate


@intrinsic
def fold_row(typing: Any, offsets: Any, row: Any) -> Any:
    """Add up a row's vectors, without its spare lanes, into one native vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = range(len(offsets) * LANES)
        # The picks from `row.lanes` on are zeros, which fill up the last vector.
        picks = [*lanes, *range(row.lanes, row.lanes + -len(lanes) % NATIVE)]
        parts = [
            shuffle(builder, values[1], values[1].type(None), picks[start : start + NATIVE])
            for start in lanes[::NATIVE]
        ]
        return reduce(lambda a, b: builder.fadd(a, b, flags=("contract",)), parts[::-1])

    return Vector(row.dtype, NATIVE)(offsets, row), generate


@intrinsic
def cut_to_fit(typing: Any, array: Any, offsets: Any) -> Any:
    """Cut a row of `array` into parts so short that three of them stay in registers at once.

    Return the offsets of a whole part, and those of the last part, which may be shorter.
    """
    longest = REGISTER_BYTES // 4 // (LANES * array.dtype.bitwidth // 8)
    lengths = longest, (len(offsets) - 1) % longest + 1
    parts = types.Tuple([types.UniTuple(types.intp, length) for length in lengths])

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        starts = tuple(tuple(range(0, length * LANES, LANES)) for length in lengths)
        return context.get_constant_generic(builder, parts, starts)

    return parts(array, offsets), generate
