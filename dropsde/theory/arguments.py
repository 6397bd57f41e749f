"""Checks of the public functions' arguments, and the error for a theory that does not apply.

Each check returns its argument in float64, and `name` is what an error calls it. NumPy would
stretch an array of the wrong shape to fit, and the result would look like any other. So only the
axes that count paths may broadcast, and every other shape is checked.
"""

import numpy as np
from numpy.typing import ArrayLike

from dropsde.errors import InputError


class Declined(InputError):  # noqa: N818
    """The error that a theory raises where it does not apply, in place of a wrong number.

    The message is the reason, as a lower-case sentence fragment.
    """


def checked_number(name: str, argument: ArrayLike, *, least: float = 0.0) -> float:
    """Check that a setting is one finite number, and not an array."""
    number = _finite(name, argument)
    if number.ndim:
        raise InputError(f"{name} has the shape {number.shape}. Give one number.")
    if number < least:
        raise InputError(f"{name} is {number:g}. Give at least {least:g}.")
    return float(number)


def checked_array(name: str, argument: ArrayLike, *, axes: int) -> np.ndarray:
    """Check that an argument is a flat list (one axis) or a matrix (two), and is not empty."""
    values = _finite(name, argument)
    if values.ndim != axes or not values.size:
        wanted = "a flat list of numbers" if axes == 1 else "one matrix"
        raise InputError(f"{name} has the shape {values.shape}. Give {wanted}.")
    return values


def checked_weights(name: str, argument: ArrayLike) -> np.ndarray:
    """Check that an argument holds students' weights, as (..., unit, dim)."""
    weights = _finite(name, argument)
    if weights.ndim < 2 or 0 in weights.shape[-2:]:
        raise InputError(
            f"{name} has the shape {weights.shape}. Give one row for each unit: (..., unit, dim)."
        )
    return weights


def checked_teacher(argument: ArrayLike, dim: int) -> np.ndarray:
    """Check that an argument is a teacher's rows, as (teachers, dim)."""
    teacher = _finite("teacher", argument)
    if teacher.ndim != 2 or teacher.shape[1] != dim or not len(teacher):
        raise InputError(
            f"teacher has the shape {teacher.shape}. Give one or more rows as long as the "
            f"student's: (teachers, {dim})."
        )
    return teacher


def checked_beta(argument: float) -> float:
    """Check that the scale of a student's output is one positive number."""
    beta = _finite("beta", argument)
    if beta.ndim or beta <= 0:
        raise InputError(f"beta is {argument}. Give one positive number, such as sqrt(width).")
    return float(beta)


def checked_times(name: str, argument: ArrayLike, *, whole: bool = False) -> np.ndarray:
    """Check that an argument is a rising list of times, or with `whole`, of step counts."""
    times = _finite(name, argument)
    if times.ndim != 1 or not times.size or times[0] < 0 or (np.diff(times) <= 0).any():
        raise InputError(f"Give {name} as an increasing 1-D array that starts at 0 or later.")
    if whole and (times % 1).any():
        raise InputError(f"{name} has a fraction. Give whole numbers, such as [0, 10, 100].")
    return times


def checked_setting(name: str, argument: ArrayLike, *, may_be_zero: bool) -> np.ndarray:
    """Check that a setting, which may differ between paths, is positive or perhaps zero."""
    values = _finite(name, argument)
    if (values < 0 if may_be_zero else values <= 0).any():
        wanted = "of 0 or more" if may_be_zero else "above 0"
        raise InputError(f"{name} has the value {values.min():g}. Give values {wanted}.")
    return values


def shape_of_paths(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape to which the arguments' axes of paths broadcast."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise InputError(
            f"The paths of {listed} do not broadcast against each other. Give one value for each "
            "path, or add axes of length 1, as in values[:, None]."
        ) from None


def broadcast_paths(
    weights: np.ndarray, **settings: np.ndarray
) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """Return the paths' common shape, then the weights and each setting along one path axis."""
    shapes = {name: values.shape for name, values in settings.items()}
    shape = shape_of_paths(initial_weights=weights.shape[:-2], **shapes)
    rows = weights.shape[-2:]
    flat = [np.broadcast_to(values, shape).ravel() for values in settings.values()]
    return shape, [np.broadcast_to(weights, shape + rows).reshape(-1, *rows), *flat]


def _finite(name: str, argument: ArrayLike) -> np.ndarray:
    """Copy an argument into a float64 array, and check that all of it is finite."""
    try:
        values = np.asarray(argument, np.float64).copy()
    except (TypeError, ValueError):
        raise InputError(f"{name} is not numeric. Give a number or an array of numbers.") from None
    if not np.isfinite(values).all():
        raise InputError(f"{name} has a NaN or an infinity. Give finite numbers.")
    return values
