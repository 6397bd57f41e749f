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
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

# Arrays are padded to vectors of these lengths, on every processor.
LANES, WIDE, RECORD = 8, 16, 4
# The float32 lanes of one register of the processor that numba compiles for, and the bytes in all
# its registers. Code that keeps many vectors at once uses native ones, so that none is spilled.
_HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
NATIVE, REGISTER_BYTES = (WIDE, 32 * 64) if _HAS_AVX512 else (LANES, 16 * 32)
_INT32 = ir.IntType(32)
# Multiplies and adds may fuse; nothing else is rearranged.
FUSE = ("contract",)


def padded(count: int, lanes: int = LANES) -> int:
    """Round `count` up to whole vectors."""
    return -(-count // lanes) * lanes


class Vector(types.Type):
    """numba's type of a vector with so many `lanes` of one element type."""

    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(name=f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    """Return a scalar converted into every lane of `vector`. A vector is returned as it is."""
    if isinstance(value_type, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, vector.lanes)(None))


def address_of(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
    """Return the address of `array[index]`, which are an intrinsic's first two arguments."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    if isinstance(index_type, types.BaseTuple):
        typed = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
        indices = [
            context.cast(builder, value, value_type, types.intp) for value, value_type in typed
        ]
    else:
        indices = [context.cast(builder, values[1], index_type, types.intp)]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _loader(lanes: int) -> Any:
    """Make the intrinsic that loads so many lanes."""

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
load_native = load_wide if NATIVE == WIDE else load


@intrinsic
def as_matrix(typing: Any, flat: Any, rows: Any, columns: Any) -> Any:
    """View the start of a flat array as a matrix. numba's `reshape` would call into C."""
    matrix = flat.copy(ndim=2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(flat)(context, builder, values[0])
        view, size = context.make_array(matrix)(context, builder), source.itemsize
        strides = builder.mul(values[2], size), size
        return populate_array(view, source.data, values[1:], strides, size, None)._getvalue()

    return matrix(flat, types.intp, types.intp), generate


@intrinsic
def load_partial(typing: Any, array: Any, index: Any, count: Any) -> Any:
    """Load a native vector whose lanes from `count` on are zero. Their memory is not touched."""
    vector = Vector(array.dtype, NATIVE)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        limit = broadcast(context, builder, values[2], count, Vector(types.int32, NATIVE))
        wanted = builder.icmp_signed("<", limit.type(list(range(NATIVE))), limit)
        address = address_of(context, builder, signature, values, vector)
        arguments = address, _INT32(1), wanted, context.get_value_type(vector)(None)
        return _call(
            builder,
            f"llvm.masked.load.v{NATIVE}f{array.dtype.bitwidth}.p0",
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
    """Call the LLVM function of this name."""
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, symbol), arguments
    )


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector along the last axis from `array[index]` on, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], address_of(context, builder, signature, values, vector), align=1)

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


def _filler(lanes: int) -> Any:
    """Make the intrinsic that fills so many lanes with one value."""

    def full(typing: Any, array: Any, value: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return broadcast(context, builder, values[1], value, vector)

        return vector(array, value), generate

    full.__name__ = full.__qualname__ = f"full_{lanes}"
    return intrinsic(full)


# `full(array, value)` has `value` in every lane, in the element type of `array`.
full = _filler(LANES)
full_wide = _filler(WIDE)
full_native = full_wide if NATIVE == WIDE else full


@intrinsic
def zero_like(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return values[0].type(None)

    return vector(vector), generate


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Pick `lanes` from two vectors, counted through the first and on into the second."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


@intrinsic
def reverse(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return shuffle(builder, values[0], values[0], reversed(range(vector.lanes)))

    return vector(vector), generate


@intrinsic
def transpose_records(typing: Any, fields: Any) -> Any:
    """Turn four vectors of fields into four of records, or back.

    The record of lane 4 a + b becomes part a of vector b, so that no value has far to go.
    """
    lanes = fields.dtype.lanes
    picks = [
        [k // RECORD * RECORD + half + k % RECORD // 2 + k % 2 * lanes for k in range(lanes)]
        for half in (0, 2)
    ]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, values[0])
        for _ in range(2):
            pairs = (vectors[0], vectors[2]), (vectors[1], vectors[3])
            vectors = [shuffle(builder, *pair, pick) for pair in pairs for pick in picks]
        return context.make_tuple(builder, fields, vectors)

    return fields(fields), generate


@intrinsic
def convert(typing: Any, array: Any, source: Any) -> Any:
    """Convert the lanes to the element type of `array`.

    Integers become floats or smaller integers. Floats become integers, and must fit in them.
    """
    vector = Vector(array.dtype, source.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cast = builder.fptosi if isinstance(source.dtype, types.Float) else builder.trunc
        cast = builder.sitofp if isinstance(array.dtype, types.Float) else cast
        return cast(values[1], context.get_value_type(vector))

    return vector(array, source), generate


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Choose lane by lane, as `numpy.where` does. One of the two choices may be a scalar."""
    vector = chosen if isinstance(chosen, Vector) else otherwise

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = broadcast(context, builder, values[1], chosen, vector)
        second = broadcast(context, builder, values[2], otherwise, vector)
        return builder.select(values[0], first, second)

    return vector(condition, chosen, otherwise), generate


def sum_of_lanes(builder: Any, value: Any) -> Any:
    while lanes := value.type.count // 2:
        low = shuffle(builder, value, value, range(lanes))
        value = builder.fadd(low, shuffle(builder, value, value, range(lanes, 2 * lanes)))
    return builder.extract_element(value, _INT32(0))


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return sum_of_lanes(builder, values[0])

    return vector.dtype(vector), generate


def _llvm_function(name: str) -> Any:
    """Make the intrinsic that applies one of LLVM's functions to each lane."""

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
    """Return 2 to the power of whole numbers, which must lie within the element type's range."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits, lanes = exponent.dtype.bitwidth, exponent.lanes
        digits, bias = (23, 127) if bits == 32 else (52, 1023)
        # This sum ends in the biased exponent. Unlike a cast, it is safe on NaN.
        beside = builder.fadd(values[0], values[0].type([2.0**digits + bias] * lanes))
        low = builder.bitcast(beside, ir.VectorType(ir.IntType(bits), lanes))
        return builder.bitcast(builder.shl(low, low.type([digits] * lanes)), values[0].type)

    return exponent(exponent), generate


def _define(function: Callable[..., Any], on_floats: str | None, on_integers: str | None) -> None:
    """Give vectors a binary operator: the name of an LLVM instruction, or a comparison."""

    def instruction(left: Any, right: Any) -> tuple[Any, str | None]:
        vector = left if isinstance(left, Vector) else right
        others = (side for side in (left, right) if side != vector)
        if not isinstance(vector, Vector) or not all(
            isinstance(side, types.Number) for side in others
        ):
            return vector, None
        return vector, on_floats if isinstance(vector.dtype, types.Float) else on_integers

    def result(left: Any, right: Any) -> Any:
        vector, name = instruction(left, right)
        return Vector(types.boolean, vector.lanes) if name in ("<", ">") else name and vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, name = instruction(*signature.args)
        is_float = isinstance(vector.dtype, types.Float)
        typed = zip(values, signature.args, strict=True)
        operands = [broadcast(context, builder, *operand, vector) for operand in typed]
        if name in ("<", ">"):
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(name, *operands)
        return getattr(builder, str(name))(*operands, flags=FUSE if is_float else ())

    # Lowered in place. As overloads, each pair of types would be compiled as a function of its own.
    in_place = getattr(operator, f"i{function.__name__.rstrip('_')}", None)
    for variant in filter(None, (function, in_place)):
        type_callable(variant)(lambda typing: result)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(variant, *operands)(generate)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.xor, None, "xor")
_define(operator.rshift, None, "lshr")
_define(operator.lt, "<", "<")
_define(operator.gt, ">", ">")
