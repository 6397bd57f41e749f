"""Products and transposes of small matrices, which are kept in registers block by block.

An operand is a tuple that addresses a contiguous array as if it were flat: the array, the first
element, and the distance between rows. A factor of a product adds the distance between the terms
of its sum. The right factor is given column by column, so both factors have the same form.

Every sum adds its terms in one order, so the shape of the blocks changes no bit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dropsde.simd.vector import FUSE, LANES, REGISTER_BYTES, WIDE, shuffle

_FIRST_LANE = ir.IntType(32)(0)
# The numbers of rows, and of columns, that a block of sums may have, from the largest down.
BlockShape = tuple[list[int], list[int]]


@dataclass
class _Operand:
    """A matrix in LLVM's terms: a pointer to its first element, and its strides."""

    builder: Any
    first: Any  # a pointer
    strides: list[Any]

    @classmethod
    def of(cls, context: Any, builder: Any, tuple_type: Any, value: Any) -> "_Operand":
        """Read an operand from its tuple of an array, a first element and strides."""
        array, *numbers = cgutils.unpack_tuple(builder, value)
        start, *strides = _indices(context, builder, numbers, tuple_type.types[1:])
        data = context.make_array(tuple_type[0])(context, builder, array).data
        return cls(builder, builder.gep(data, [start]), strides)

    def address(self, *indices: Any, offset: Any = None, lanes: int = 1) -> Any:
        """Return a pointer to an element, or to the vector of so many `lanes` that starts there."""
        pointer = self.first if offset is None else self.builder.gep(self.first, [offset])
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = self.builder.gep(pointer, [self.builder.mul(index, stride)])
        if lanes == 1:
            return pointer
        return self.builder.bitcast(
            pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer()
        )

    def wide(self, row: Any, term: Any, is_scalar: bool = False) -> Any:
        """Load a wide vector, or with `is_scalar` one number into all its lanes."""
        if not is_scalar:
            return self.builder.load(self.address(row, term, lanes=WIDE), align=1)
        scalar = self.builder.load(self.address(row, term))
        empty = ir.VectorType(scalar.type, WIDE)(ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _FIRST_LANE)
        return shuffle(self.builder, first, empty, [0] * WIDE)


def _indices(context: Any, builder: Any, values: Any, value_types: Any) -> list[Any]:
    return [
        context.cast(builder, *typed, types.intp) for typed in zip(values, value_types, strict=True)
    ]


def _square(room: int) -> BlockShape:
    """Return blocks that are about square, and whose sums fill half of the registers."""
    height, length = {32: (4, 4), 16: (4, 2), 8: (2, 2), 4: (2, 1)}[room]
    return [height], [length]


def _tall(room: int) -> BlockShape:
    """Return blocks of a single column."""
    return [min(8, room // 2)], [1]


def _flat(room: int) -> BlockShape:
    """Return blocks of a single row."""
    return [1], [4, 3, 2] if room > 4 else [2]


def _large(room: int) -> BlockShape:
    """Return blocks that leave few registers idle, for products with many rows and terms."""
    return _square(room) if room > 8 else ([room * 3 // 4, 2], [1])


def _in_blocks(
    builder: Any, count: Any, sizes: list[int], visit: Callable[[list[Any]], None]
) -> None:
    """Visit `range(count)` in blocks of each of `sizes` in turn, and what is left one by one."""
    start = count.type(0)
    for length in dict.fromkeys([*sizes, 1]):
        stop = builder.sub(count, builder.urem(builder.sub(count, start), count.type(length)))
        with cgutils.for_range_slice(builder, start, stop, count.type(length)) as (first, _):
            visit([builder.add(first, count.type(k)) for k in range(length)])
        start = stop


def _product(
    name: str,
    left_is_scalar: bool,
    finish: Callable[..., None],
    block_shape: Callable[[int], BlockShape] = _square,
) -> Any:
    """Make an intrinsic that multiplies two matrices, block by block.

    `finish` writes a block of sums into the output. `block_shape` gets the number of wide vectors
    for which the registers have room.
    """

    def product(typing: Any, out: Any, left: Any, right: Any, shape: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            typed = zip((out, left, right), values, strict=False)
            target, first, second = (_Operand.of(context, builder, *operand) for operand in typed)
            sizes = _indices(context, builder, cgutils.unpack_tuple(builder, values[3]), shape)
            zero = ir.VectorType(context.get_value_type(out[0].dtype), WIDE)(None)

            def block(rows: list[Any], columns: list[Any]) -> None:
                sums = [cgutils.alloca_once_value(builder, zero) for _ in rows for _ in columns]
                with cgutils.for_range(builder, sizes[2]) as loop:
                    lefts = [first.wide(row, loop.index, left_is_scalar) for row in rows]
                    rights = [second.wide(column, loop.index) for column in columns]
                    terms = (builder.fmul(a, b, flags=FUSE) for a in lefts for b in rights)
                    for running_sum, term in zip(sums, terms, strict=True):
                        builder.store(
                            builder.fadd(builder.load(running_sum), term, flags=FUSE), running_sum
                        )
                    keep_rolled(builder)
                finish(builder, target, rows, columns, [builder.load(slot) for slot in sums])

            heights, lengths = block_shape(REGISTER_BYTES * 8 // (WIDE * out[0].dtype.bitwidth))

            def band(rows: list[Any]) -> None:
                _in_blocks(builder, sizes[1], lengths, partial(block, rows))

            _in_blocks(builder, sizes[0], heights, band)

        return types.void(out, left, right, shape), generate

    product.__name__ = product.__qualname__ = name
    return intrinsic(product)


def keep_rolled(builder: Any) -> None:
    """Stop LLVM from unrolling the current loop, which would cost compile time and gain none."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def _store(
    builder: Any, out: _Operand, rows: list, columns: list, sums: list, combine: str | None = None
) -> None:
    """Write a block of sums, after combining it with `out` by the LLVM instruction `combine`."""
    places = [(row, builder.mul(column, column.type(WIDE))) for row in rows for column in columns]
    for (row, offset), value in zip(places, sums, strict=True):
        address = out.address(row, offset=offset, lanes=WIDE)
        if combine:
            value = getattr(builder, combine)(value, builder.load(address, align=1))
        builder.store(value, address, align=1)


def _add_totals(builder: Any, out: _Operand, rows: list, columns: list, sums: list) -> None:
    """Add the total over each sum's lanes to `out`.

    The lanes are halved four times, and the halves of two vectors are packed into one.
    """
    lanes = WIDE
    while lanes := lanes // 2:
        pairs = list(zip(sums[::2], sums[1::2], strict=False)) or [(sums[0], sums[0])]
        length = sums[0].type.count * min(2, len(sums))
        halves = [[k for k in range(length) if k // lanes % 2 == half] for half in (0, 1)]
        sums = [builder.fadd(*(shuffle(builder, *two, half) for half in halves)) for two in pairs]
    for k, row in enumerate(rows):
        totals = shuffle(builder, sums[0], sums[0], range(k * len(columns), (k + 1) * len(columns)))
        address = builder.bitcast(out.address(row, offset=columns[0]), totals.type.as_pointer())
        builder.store(builder.fadd(builder.load(address, align=1), totals), address, align=1)


# Each is called as `(out, left, right, (rows, columns, terms))`. `right` holds wide vectors.
# Numbers times vectors, which are stored side by side in each row of `out`.
multiply = _product("multiply", True, _store)
# The same, but what `out` holds is multiplied by the result, or has it added.
scale_by_product = _product("scale_by_product", True, partial(_store, combine="fmul"))
add_product = _product("add_product", True, partial(_store, combine="fadd"), _large)
# Faster where `right` has a single column.
multiply_column = _product("multiply_column", True, _store, _tall)
add_to_column = _product("add_to_column", True, partial(_store, combine="fadd"), _tall)
# Faster where `left` has a single row.
multiply_row = _product("multiply_row", True, _store, _flat)
# Vectors times vectors: sixteen separate products, one in each lane.
multiply_by_lane = _product("multiply_by_lane", False, _store)
# Vectors times vectors, summed over the lanes too, and added to the numbers in `out`.
add_inner_products = _product("add_inner_products", False, _add_totals)
# Faster where `right` has a single column.
add_inner_column = _product("add_inner_column", False, _add_totals, _tall)


@intrinsic
def transpose(typing: Any, out: Any, source: Any, count: Any) -> Any:
    """Turn sixteen rows of eight into eight wide vectors. Rows from `count` on repeat the last."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = _Operand.of(context, builder, out, values[0])
        original = _Operand.of(context, builder, source, values[1])
        index, last = values[2].type, builder.sub(values[2], values[2].type(1))
        rows = [
            builder.select(builder.icmp_signed("<", index(row), last), index(row), last)
            for row in range(WIDE)
        ]
        loaded = [builder.load(original.address(row, lanes=LANES), align=1) for row in rows]
        pairs = list(zip(loaded[::2], loaded[1::2], strict=True))
        vectors = [shuffle(builder, *two, range(WIDE)) for two in pairs]
        # Sorting all values into the even and the odd ones three times sorts them by column.
        for _ in range(3):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [
                shuffle(builder, *two, range(odd, 2 * WIDE, 2)) for odd in (0, 1) for two in pairs
            ]
        for row, vector in enumerate(vectors):
            builder.store(vector, target.address(index(row), lanes=WIDE), align=1)

    return types.void(out, source, types.intp), generate
