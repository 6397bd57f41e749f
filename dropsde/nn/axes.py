"""Finding the axis of a tensor that holds its units.

A convolution makes channels, and a linear map or an embedding makes features. Their axis is
followed through what comes after: activations, norms, sums, pooling, slices, reshapes and
transposes. A tensor's history is read from autograd's graph. Under `no_grad` and after frozen
layers there is no graph, so an `Interception` notes the axis of such tensors as they are made.
"""

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# The names of torch's functions, and of their nodes in autograd's graph, in lower case.
_CONVOLUTION = re.compile(r"conv(olution|(_transpose)?\dd)")
_LINEAR = re.compile(r"linear|addmm|mm|embedding")
_TRANSPOSE = re.compile(r"permute|transpose|t|move(dim|axis)|swap(dims|axes)|__get__")
# These mix positions, as attention does, so their results have other units than their inputs.
_MIXING = re.compile(r"matmul|einsum|.*(bmm|softmax|attention).*")
_MOST_NODES_BACK = 64

# In this file an axis is counted from the end, as in broadcasting, and 0 stands for none.
_noted: Any = WeakIdKeyDictionary()


def axis_of(tensor: Tensor) -> int:
    """Return the axis along which a layer made the tensor's units, or 0 if none is known."""
    if torch.compiler.is_compiling():
        return -len(torch.ops.dropsde.axis_as_length(tensor))
    return _axis_of(tensor)


def note_axes(name: str, arguments: Sequence[Any], results: Any) -> None:
    """Follow the units through one call of a torch function, where autograd cannot."""
    note = torch.ops.dropsde.note_axis if torch.compiler.is_compiling() else _note
    for result in results if isinstance(results, tuple | list) else [results]:
        if _has_axes(result) and (not result.requires_grad or (note is _note and _noted)):
            groups = [value if isinstance(value, tuple | list) else [value] for value in arguments]
            note(name, [value for group in groups for value in group if _has_axes(value)], result)


def _has_axes(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 1 and not value.is_nested


def _note(name: str, operands: list[Tensor], result: Tensor) -> None:
    """Record the axis of the units of `result`, which the function `name` made from `operands`."""
    if result.requires_grad and not any(operand in _noted for operand in operands):
        return
    if name == "matmul" and operands and operands[-1].dim() == 2:
        name = "linear"
    axis = _axis_made_by(name, result.shape)
    for operand in () if _MIXING.fullmatch(name) else operands:
        if axis or not (source := _axis_of(operand)):
            continue
        if _TRANSPOSE.fullmatch(name):
            size_and_stride = operand.shape[source], operand.stride(source)
            axes = range(-result.dim(), 0)
            axis = next(
                (k for k in axes if (result.shape[k], result.stride(k)) == size_and_stride), 0
            )
        else:
            axis = _axis_after_reshape(source, operand.shape, result.shape)
        axis = 0 if _is_among_examples(source, axis, operand.shape, result.shape) else axis
    if axis:
        _noted[result] = axis


def _axis_of(tensor: Tensor) -> int:
    """Return the noted axis, or else search autograd's graph backwards for a layer."""

    @cache
    def of_output(node: Any, number: int, depth: int) -> int:
        if node is None or depth > _MOST_NODES_BACK:
            return 0
        name, shape = node.name().partition("Backward")[0].lower(), _shape(node, number)
        if (axis := _axis_made_by(name, shape)) or _MIXING.fullmatch(name):
            return axis
        for edge in node.next_functions:
            if source := of_output(*edge, depth + 1):
                if _TRANSPOSE.fullmatch(name):
                    axis = _axis_after_transpose(source, node, len(shape))
                else:
                    axis = _axis_after_reshape(source, _shape(*edge), shape)
                if axis and not _is_among_examples(source, axis, _shape(*edge), shape):
                    return axis
        return 0

    return _noted.get(tensor) or of_output(tensor.grad_fn, tensor.output_nr, 0)


def _shape(node: Any, number: int) -> list[int]:
    """Return the shape of the output with this number of a node in autograd's graph."""
    return node._input_metadata[number].shape


def _axis_made_by(name: str, shape: Sequence[int]) -> int:
    """Return the axis of the units that a function makes, if it is a layer's."""
    if _CONVOLUTION.fullmatch(name):
        # A function has the number of its axes of positions in its name. A node has a batch.
        return -1 - int(name[-2]) if name[-2].isdigit() else 1 - len(shape)
    return -1 if _LINEAR.fullmatch(name) else 0


def _axis_after_transpose(axis: int, node: Any, rank: int) -> int:
    """Return the place to which a node that permutes axes has moved one."""
    swapped = getattr(node, "_saved_dim0", 0), getattr(node, "_saved_dim1", 1)
    # torch hands negative axes out as unsigned numbers.
    axes = [ctypes.c_int64(k).value % rank - rank for k in getattr(node, "_saved_dims", swapped)]
    if hasattr(node, "_saved_dims"):
        return axes.index(axis) - rank
    return sum(axes) - axis if axis in axes else axis


def _axis_after_reshape(axis: int, before: Sequence[int], after: Sequence[int]) -> int:
    """Return the place of an axis after a function that has turned one shape into another."""
    before, after = tuple(before), tuple(after)
    if before[axis:] == after[axis:]:
        return axis
    if math.prod(before) == math.prod(after):
        # After a reshape, one unit is followed by as many entries as before.
        stride = math.prod(before[axis:][1:])
        axes = [k for k in range(-len(after), 0) if math.prod(after[k:][1:]) == stride]
        return axes[0 if before[axis] > 1 else -1] if axes else 0
    leading = len(before) + axis + 1
    if before[:leading] == after[:leading]:  # Only positions have changed, as in pooling.
        return leading - len(after) - 1
    if len(before) == len(after) and before[axis] > 1:  # A broadcast, or units were cut or joined.
        others_stay = before[:axis] + before[axis:][1:] == after[:axis] + after[axis:][1:]
        return axis if before[axis] == after[axis] or others_stay else 0
    return 0


def _is_among_examples(source: int, axis: int, before: Sequence[int], after: Sequence[int]) -> bool:
    """Tell whether units have come to the first axis, which holds them only without a batch."""
    return axis == -len(after) and math.prod(before[:source]) > 1


# `torch.compile` cannot read autograd's graph. But it calls these two operators on stand-in tensors
# that have one, takes a length for a constant, and then drops the calls as unused.
_library = torch.library.Library("dropsde", "FRAGMENT")
_library.define("axis_as_length(Tensor tensor) -> Tensor")
_library.define("note_axis(str name, Tensor[] operands, Tensor result) -> ()")
_library.impl("axis_as_length", lambda x: torch.empty(-_axis_of(x)), "CompositeImplicitAutograd")
_library.impl("note_axis", _note, "CompositeImplicitAutograd")
