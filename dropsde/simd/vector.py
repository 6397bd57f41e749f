"""Explicit SIMD vectors for numba.

An auto-vectorizer may or may not keep a loop's accumulators in registers, and it reorders sums
only under `fastmath`, which also discards NaN. With explicit vectors a kernel says what it means,
and LLVM maps it onto whatever registers the processor has.

Vectors take Python's arithmetic and comparison operators. A scalar operand is converted to the
vector's element type, so a literal never promotes float32 arithmetic to float64.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

LANES, WIDE, RECORD = 8, 16, 4
_INT32 = ir.IntType(32)
# Multiplies and adds may fuse; nothing else is rearranged.
_FUSE = ("contract",)


def padded(count: int, lanes: int = LANES) -> int:
    """`count` rounded up to whole vectors."""
    return -(-count // lanes) * lanes


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _broadcast(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, given, vector.dtype)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, vector.lanes)(None))


def address_of(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
    """The address of `array[index]`, these being the first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    if isinstance(index_type, types.BaseTuple):
        typed = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
        indices = [context.cast(builder, value, given, types.intp) for value, given in typed]
    else:
        indices = [context.cast(builder, values[1], index_type, types.intp)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _loader(lanes: int) -> Any:
    def load(typing: Any, array: Any, index: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(address_of(context, builder, signature, values, vector), align=1)

        return vector(array, index), generate

    load.__name__ = load.__qualname__ = f"load_{lanes}"
    return intrinsic(load)


# `load(array, index)` reads along the last axis from `array[index]` on, with no bounds check.
load = _loader(LANES)
load_record = _loader(RECORD)
# Two registers that work as one, and so share every scalar that is broadcast to them.
load_wide = _loader(WIDE)
# For integers of half the size.
load_double_wide = _loader(2 * WIDE)


@intrinsic
def as_matrix(typing: Any, flat: Any, rows: Any, columns: Any) -> Any:
    """View the start of a flat array as a matrix. numba's `reshape` would call into C."""
    matrix = flat.copy(ndim=2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = context.make_array(flat)(context, builder, values[0])
        view, size = context.make_array(matrix)(context, builder), given.itemsize
        strides = builder.mul(values[2], size), size
        return populate_array(view, given.data, values[1:], strides, size, None)._getvalue()

    return matrix(flat, types.intp, types.intp), generate


@intrinsic
def load_partial(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """As `load`, but lanes from `count` on are zero and their memory is not touched."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        limit = _broadcast(context, builder, values[2], count, Vector(types.int32))
        wanted = builder.icmp_signed("<", limit.type(list(range(LANES))), limit)
        address = address_of(context, builder, signature, values, vector)
        arguments = address, _INT32(1), wanted, context.get_value_type(vector)(None)
        return _call(
            builder,
            f"llvm.masked.load.v{LANES}f{array.dtype.bitwidth}.p0",
            arguments[3].type,
            arguments,
        )

    return vector(array, index, count), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Ask for `count` values from `array[index]` on, without waiting. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = address_of(context, builder, signature, values, Vector(array.dtype))
        first = builder.bitcast(address, cgutils.voidptr_t)
        size = builder.mul(values[2], values[2].type(array.dtype.bitwidth // 8))
        last = builder.sub(size, size.type(1))

        def ask(offset: Any) -> None:
            # For reading, into every cache, as data.
            arguments = builder.gep(first, [offset]), _INT32(0), _INT32(3), _INT32(1)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

        with cgutils.for_range_slice(builder, size.type(0), last, size.type(64)) as (offset, _):
            ask(offset)
        ask(last)  # The start may lie anywhere within its line.

    return types.void(array, index, types.intp), generate


def _call(builder: Any, symbol: str, result: Any, arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, symbol), arguments
    )


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], address_of(context, builder, signature, values, vector), align=1)

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


def _filler(lanes: int) -> Any:
    def full(typing: Any, array: Any, value: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _broadcast(context, builder, values[1], value, vector)

        return vector(array, value), generate

    full.__name__ = full.__qualname__ = f"full_{lanes}"
    return intrinsic(full)


# `full(array, value)` has `value` in every lane, in the element type of `array`.
full = _filler(LANES)
full_wide = _filler(WIDE)


@intrinsic
def zero_like(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return values[0].type(None)

    return vector(vector), generate


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose the 4 x 4 matrix in each half of four vectors. No value crosses the halves."""
    low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
    for _ in range(2):
        pairs = (vectors[0], vectors[2]), (vectors[1], vectors[3])
        vectors = [shuffle(builder, *pair, lanes) for pair in pairs for lanes in (low, high)]
    return vectors


@intrinsic
def store_records(typing: Any, table: Any, first: Any, fields: Any) -> Any:
    """Write four vectors as eight records of a flat table, from record `first` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        records = builder.gep(_records(context, builder, table, values[0]), [values[1]])
        for k, both in enumerate(_transpose(builder, cgutils.unpack_tuple(builder, values[2]))):
            for half in (0, RECORD):
                record = shuffle(builder, both, both, range(half, half + RECORD))
                builder.store(record, builder.gep(records, [_INT32(k + half)]), align=1)

    return types.void(table, types.intp, fields), generate


@intrinsic
def gather_records(typing: Any, table: Any, numbers: Any, first: Any) -> Any:
    """The four fields, as vectors, of the eight records `numbers[first:]` of a flat table."""
    fields = types.UniTuple(Vector(table.dtype), RECORD)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        records = _records(context, builder, table, values[0])
        chosen = builder.gep(
            context.make_array(numbers)(context, builder, values[1]).data, [values[2]]
        )
        picks = [builder.load(builder.gep(chosen, [_INT32(lane)])) for lane in range(LANES)]
        loaded = [builder.load(builder.gep(records, [pick]), align=1) for pick in picks]
        joined = [
            shuffle(builder, loaded[k], loaded[k + RECORD], range(LANES)) for k in range(RECORD)
        ]
        return context.make_tuple(builder, fields, _transpose(builder, joined))

    return fields(table, numbers, types.intp), generate


def _records(context: Any, builder: Any, table: Any, value: Any) -> Any:
    record = context.get_value_type(Vector(table.dtype, RECORD))
    return builder.bitcast(
        context.make_array(table)(context, builder, value).data, record.as_pointer()
    )


def _digits(vector: Vector) -> int:
    return 23 if vector.dtype.bitwidth == 32 else 52


def _in_lowest_bits(builder: Any, value: Any, vector: Vector, offset: float) -> Any:
    """Return integers that end in `value + offset`, rounded. Unlike a cast, it is safe on NaN."""
    beside = value.type([2.0 ** _digits(vector) + offset] * vector.lanes)
    integers = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lanes)
    return builder.bitcast(builder.fadd(value, beside), integers)


@intrinsic
def convert(typing: Any, array: Any, source: Any) -> Any:
    """The lanes in the element type of `array`.

    True becomes 1. Floats are rounded, and only to integers of at most half their size.
    """
    vector = Vector(array.dtype, source.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = context.get_value_type(vector)
        if isinstance(array.dtype, types.Float):
            return builder.sitofp(values[1], target)
        if source.dtype == types.boolean:
            return builder.zext(values[1], target)
        whole = values[1]
        if isinstance(source.dtype, types.Float):
            whole = _in_lowest_bits(builder, whole, source, 2.0 ** (_digits(source) - 1))
        widens = source.dtype.bitwidth < array.dtype.bitwidth
        return builder.sext(whole, target) if widens else builder.trunc(whole, target)

    return vector(array, source), generate


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else otherwise

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _broadcast(context, builder, values[1], chosen, vector)
        second = _broadcast(context, builder, values[2], otherwise, vector)
        return builder.select(values[0], first, second)

    return vector(condition, chosen, otherwise), generate


def sum_of_lanes(builder: Any, value: Any) -> Any:
    while lanes := value.type.count // 2:
        low = shuffle(builder, value, value, range(lanes))
        value = builder.fadd(low, shuffle(builder, value, value, range(lanes, 2 * lanes)))
    return builder.extract_element(value, _INT32(0))


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, added in halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return sum_of_lanes(builder, values[0])

    return vector.dtype(vector), generate


def _llvm_function(name: str) -> Any:
    def apply(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            symbol = f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}"
            return _call(builder, symbol, values[0].type, values)

        return vector(vector), generate

    apply.__name__ = apply.__qualname__ = name
    return intrinsic(apply)


sqrt = _llvm_function("sqrt")
absolute = _llvm_function("fabs")
rounded = _llvm_function("rint")


@intrinsic
def power_of_two(typing: Any, exponent: Any) -> Any:
    """2 to the power of whole numbers, which must lie within the element type's range."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bias = 127 if exponent.dtype.bitwidth == 32 else 1023
        low = _in_lowest_bits(builder, values[0], exponent, bias)
        high = builder.shl(low, low.type([_digits(exponent)] * exponent.lanes))
        return builder.bitcast(high, values[0].type)

    return exponent(exponent), generate


def _define(function: Callable[..., Any], on_floats: str | None, on_integers: str | None) -> None:
    """Give vectors a binary operator: the name of an LLVM instruction, or a comparison."""

    def instruction(left: Any, right: Any) -> tuple[Any, str | None]:
        vector = left if isinstance(left, Vector) else right
        others = (each for each in (left, right) if each != vector)
        if not isinstance(vector, Vector) or not all(isinstance(e, types.Number) for e in others):
            return vector, None
        return vector, on_floats if isinstance(vector.dtype, types.Float) else on_integers

    def result(left: Any, right: Any) -> Any:
        vector, name = instruction(left, right)
        return Vector(types.boolean, vector.lanes) if name in ("<", ">") else name and vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, name = instruction(*signature.args)
        is_float = isinstance(vector.dtype, types.Float)
        typed = zip(values, signature.args, strict=True)
        operands = [_broadcast(context, builder, *each, vector) for each in typed]
        if name in ("<", ">"):
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(name, *operands)
        return getattr(builder, str(name))(*operands, flags=_FUSE if is_float else ())

    # Lowered in place. As overloads, each pair of types would be compiled as a function of its own.
    in_place = getattr(operator, f"i{function.__name__.rstrip('_')}", None)
    for each in filter(None, (function, in_place)):
        type_callable(each)(lambda typing: result)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(each, *operands)(generate)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.xor, None, "xor")
_define(operator.rshift, None, "lshr")
_define(operator.lt, "<", "<")
_define(operator.gt, ">", ">")
