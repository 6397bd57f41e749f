"""Explicit SIMD vectors for numba.

An auto-vectorizer may or may not keep a loop's accumulators in registers, and it reorders sums
only under `fastmath`, which also discards NaN. With explicit vectors a kernel says what it means,
and LLVM maps it onto whatever registers the processor has.

Vectors take Python's arithmetic and comparison operators. A scalar operand is converted to the
vector's element type, so a literal never promotes float32 arithmetic to float64.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 8
_INT32 = ir.IntType(32)
# Multiplies and adds may fuse; nothing else is rearranged.
_FUSE = ("contract",)


def padded(count: int) -> int:
    """`count` rounded up to whole vectors."""
    return -(-count // LANES) * LANES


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


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Vector) -> Any:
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
            return builder.load(_address(context, builder, signature, values, vector), align=1)

        return vector(array, index), generate

    load.__name__ = load.__qualname__ = f"load_{lanes}"
    return intrinsic(load)


# `load(array, index)` reads along the last axis from `array[index]` on, with no bounds check.
load = _loader(LANES)
load_four = _loader(4)


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector), align=1)

    return (types.void(array, index, vector), generate) if array.dtype == vector.dtype else None


@intrinsic
def full(typing: Any, array: Any, value: Any) -> Any:
    """`value` in every lane, in the element type of `array`."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[1], value, vector)

    return vector(array, value), generate


@intrinsic
def pack(typing: Any, scalars: Any) -> Any:
    """A vector with one lane for each number of a tuple."""
    vector = Vector(scalars.dtype, len(scalars))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = context.get_value_type(vector)(ir.Undefined)
        for lane, scalar in enumerate(cgutils.unpack_tuple(builder, values[0])):
            result = builder.insert_element(result, scalar, _INT32(lane))
        return result

    return vector(scalars), generate


@intrinsic
def gather(typing: Any, table: Any, rows: Any, first: Any, column: Any) -> Any:
    """`table[rows[first + lane], column]` in each lane."""
    vector = Vector(table.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def item(array_type: Any, value: Any, indices: list[Any]) -> Any:
            array = context.make_array(array_type)(context, builder, value)
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
            return builder.load(pointer)

        result = context.get_value_type(vector)(ir.Undefined)
        for lane in range(LANES):
            row = item(rows, values[1], [builder.add(values[2], values[2].type(lane))])
            row = context.cast(builder, row, rows.dtype, types.intp)
            scalar = item(table, values[0], [row, values[3]])
            result = builder.insert_element(result, scalar, _INT32(lane))
        return result

    return vector(table, rows, types.intp, types.intp), generate


@intrinsic
def convert(typing: Any, array: Any, source: Any) -> Any:
    """Signed integer or boolean lanes in the element type of `array`. True becomes 1."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = context.get_value_type(vector)
        if isinstance(array.dtype, types.Float):
            return builder.sitofp(values[1], target)
        widens = source.dtype == types.boolean
        return builder.zext(values[1], target) if widens else builder.trunc(values[1], target)

    return vector(array, source), generate


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else otherwise

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _broadcast(context, builder, values[1], chosen, vector)
        second = _broadcast(context, builder, values[2], otherwise, vector)
        return builder.select(values[0], first, second)

    return vector(condition, chosen, otherwise), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, added in halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, lanes = values[0], vector.lanes
        while lanes := lanes // 2:
            low, high = (
                builder.shuffle_vector(value, value, ir.VectorType(_INT32, lanes)(list(half)))
                for half in (range(lanes), range(lanes, 2 * lanes))
            )
            value = builder.fadd(low, high)
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate


def _llvm_function(name: str) -> Any:
    def apply(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            function_type = ir.FunctionType(values[0].type, [values[0].type])
            symbol = f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}"
            function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
            return builder.call(function, values)

        return vector(vector), generate

    apply.__name__ = apply.__qualname__ = name
    return intrinsic(apply)


sqrt = _llvm_function("sqrt")
absolute = _llvm_function("fabs")


def _define(function: Callable[..., Any], on_floats: str | None, on_integers: str | None) -> None:
    """Give vectors a binary operator: the name of an LLVM instruction, or a comparison."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right
        is_float = isinstance(vector.dtype, types.Float)
        name = on_floats if is_float else on_integers
        if name is None or (isinstance(right, Vector) and right != vector):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first = _broadcast(context, builder, values[0], left, vector)
            second = _broadcast(context, builder, values[1], right, vector)
            if name in ("<", ">"):
                compare = builder.fcmp_ordered if is_float else builder.icmp_signed
                return compare(name, first, second)
            return getattr(builder, name)(first, second, flags=_FUSE if is_float else ())

        result = Vector(types.boolean, vector.lanes) if name in ("<", ">") else vector
        return result(left, right), generate

    def implement(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)
        return None

    overload(function, strict=False)(implement)
    if in_place := getattr(operator, f"i{function.__name__.rstrip('_')}", None):
        overload(in_place, strict=False)(implement)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.xor, None, "xor")
_define(operator.rshift, None, "lshr")
_define(operator.lt, "<", "<")
_define(operator.gt, ">", ">")
