"""Examples in rows of inputs and targets, and how arrays from Python become such rows."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dropsde.data import leaks
from dropsde.data.sniffing import kinds
from dropsde.data.source import DataSet
from dropsde.errors import InputError, ScenarioError
from dropsde.runtime.memory import refuse_over_half_the_memory
from dropsde.scenario.contents import is_sparse
from dropsde.scenario.data import Arrays, Column, RowData
from dropsde.scenario.objects import find_object

Columns = tuple[Column, ...] | None
# An array's name, its shape for one example, and its kind: "float", "int" or "bool".
Keyword = tuple[str, tuple[int, ...], str]
_KINDS = {"f": "float", "i": "int", "u": "int", "b": "bool"}


class NameColumn(NamedTuple):
    """An input column of a table that held names, and became a column of 0 and 1 for each."""

    # Its position among the table's input columns.
    place: int
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Rows(DataSet):
    """Examples as inputs and targets in float64, with what their source says about them."""

    inputs: np.ndarray  # (example, ...)
    targets: np.ndarray  # (example, output)
    # Whether the given arrays held integers. A table's one target may be whole numbers.
    integer_inputs: bool = field(default=False, compare=False)
    integer_targets: bool = field(default=False, compare=False)
    # The shape of one example's target as it was given: () for a vector or a single column.
    target_shape: tuple[int, ...] = field(default=(), compare=False)
    # Where the targets were text, the name of each class. The targets count them from 0.
    class_names: tuple[str, ...] = field(default=(), compare=False)
    # A table's columns, and how many it has, used or not.
    input_names: tuple[str, ...] = field(default=(), compare=False)
    target_names: tuple[str, ...] = field(default=(), compare=False)
    width: int = field(default=0, compare=False)
    name_columns: tuple[NameColumn, ...] = field(default=(), compare=False)
    # The values of `inputs` and `target` that pick the same columns from a file of test rows.
    columns: dict[str, Columns] = field(default_factory=dict, compare=False)
    # The number of rows that were left out for a missing value.
    dropped: int = field(default=0, compare=False)
    # The columns that were left out because they number the rows, and the rows that were repeats.
    id_names: tuple[str, ...] = field(default=(), compare=False)
    repeated: int = field(default=0, compare=False)
    # An input that may be row numbers, which only the user can tell.
    suspect: str = field(default="", compare=False)
    # The relative rounding error of the inputs, in the precision that they were given in.
    rounding: float = field(default=2.0**-52, compare=False)
    # How many rows at the end were given as a test set.
    given_test: int = field(default=0, compare=False)
    # Where the inputs were a dict, its arrays, which lie flattened and side by side in `inputs`.
    keywords: tuple[Keyword, ...] = field(default=(), compare=False)

    @cached_property
    def checksum(self) -> str:
        """A SHA-256 of the values, the given test set's size, and the names of keyword inputs."""
        of_values = super().checksum
        if not (self.given_test or self.keywords):
            return of_values
        return hashlib.sha256(
            repr((of_values, self.given_test, self.keywords)).encode()
        ).hexdigest()

    @cached_property
    def copies(self) -> int:
        """The number of rows that repeat an earlier one, if that cannot be chance."""
        return leaks.count_copies(self.compact_inputs, self.targets)

    @property
    def compact_inputs(self) -> np.ndarray:
        """The inputs with each name as one number, in place of its columns of 0 and 1.

        The checks for copies look at some columns only, and so many of these would crowd out the
        columns that tell rows apart.
        """
        if not self.name_columns:
            return self.inputs
        widths = np.ones(len(self.input_names), int)
        for place, names in self.name_columns:
            widths[place] = len(names)
        blocks = np.split(self.inputs, widths.cumsum()[:-1], axis=1)
        return np.column_stack([part.argmax(1) if part.shape[1] > 1 else part for part in blocks])

    @property
    def inputs_by_name(self) -> np.ndarray:
        """The inputs, with the arrays of a dict in the order of their names, and not as given."""
        if not self.keywords:
            return self.inputs
        ends = np.cumsum([math.prod(shape) for _, shape, _ in self.keywords])
        arrays = dict(zip(self.keywords, np.split(self.inputs, ends[:-1], axis=1), strict=True))
        return np.hstack([arrays[keyword] for keyword in sorted(arrays)])

    def describe(self) -> str:
        size = " x ".join(f"{length:,}" for length in self.inputs.shape[1:])
        names = self.input_names or tuple(name for name, _, _ in self.keywords)
        inputs = f"{size} {'input' if size == '1' else 'inputs'}{_listed(names)}"
        outputs = self.targets.shape[1]
        targets = (
            f"{outputs:,} {'target' if outputs == 1 else 'targets'}{_listed(self.target_names)}"
        )
        values = f"from {self.targets.min():g} to {self.targets.max():g}"
        if self.class_names:
            values = f"of {len(self.class_names):,} classes{_listed(self.class_names)}"
        dropped = f", and left out {self.dropped:,} with missing values" if self.dropped else ""
        left_out = f" Left out {self.repeated:,} repeated rows." if self.repeated else ""
        if self.id_names:
            left_out += f" Row numbers or ids{_listed(self.id_names)} are not inputs."
        if self.name_columns:
            coded = tuple(
                f"{len(names)} for {self.input_names[place]}" for place, names in self.name_columns
            )
            left_out += f" Names became columns of 0 and 1, in sorted order{_listed(coded)}."
        rows = f"{len(self.inputs):,} rows"
        if self.given_test:
            rows = (
                f"{len(self.inputs) - self.given_test:,} training and {self.given_test:,} test rows"
            )
        return f"Read {rows} with {inputs} and {targets} {values}{dropped}.{left_out}"


def _listed(names: tuple[str, ...]) -> str:
    """Return a few names in brackets, for the end of a phrase."""
    shown = names if len(names) <= 6 else (*names[:4], "...", names[-1])
    return f" ({', '.join(' '.join(name.split())[:30] for name in shown)})" if names else ""


def load_arrays(settings: Arrays) -> Rows:
    """Turn the arrays that were given from Python into rows. That is done once for each array."""
    names = settings.x, settings.y, settings.x_test, settings.y_test
    x, *others = (find_object(name) for name in names if name)
    if settings.standardize and isinstance(x.value, Mapping):
        problem = "a dict of inputs is passed on as it is. Scale its arrays yourself."
        raise ScenarioError(problem, "data.standardize")
    key = (*map(str, others), settings.repeats == "drop")
    if key not in x.derived:
        x.derived[key] = _from_arrays(settings, x.value, *(array.value for array in others))
    refuse_leaks(x.derived[key], settings, "data.x and data.y")
    return x.derived[key]


def _from_arrays(settings: Arrays, x: Any, y: Any, x_test: Any = None, y_test: Any = None) -> Rows:
    """Return the training rows, followed by those of the test set if there is one."""
    rows = without_repeats(rows_of(x, y, "data.x and data.y"), settings)
    if x_test is None:
        return rows
    if isinstance(x, Mapping) and isinstance(x_test, Mapping) and x.keys() == x_test.keys():
        x_test = {name: x_test[name] for name in x}
    source = "data.x_test and data.y_test"
    return with_test_set(rows, rows_of(x_test, y_test, source), source)


def rows_of(inputs: Any, targets: Any, source: str) -> Rows:
    """Check arrays with a row for each example, and return them as `Rows`.

    The inputs may be a dict of arrays. `source` names the file or the keys in errors.
    """
    x, keywords = _side_by_side(inputs, source) if isinstance(inputs, Mapping) else (inputs, ())
    x, y = _as_array(x, source), _as_array(targets, source)
    y, classes = _numbered_classes(y) if y.ndim else (y, ())
    if not {x.dtype.kind, y.dtype.kind} <= set("biuf") or min(x.ndim, y.ndim, x.size, y.size) == 0:
        raise InputError(f"{source}: needs arrays of real numbers, with a row per example.")
    if len(x) != len(y):
        raise InputError(
            f"{source}: there are {len(x):,} inputs but {len(y):,} targets. Match them."
        )
    rounding = 2.0**-23 if x.dtype.kind == "f" and x.itemsize < 8 else Rows.rounding
    types_and_shape = x.dtype.kind in "iu", y.dtype.kind in "iu", y.shape[1:]
    x, y = (x[:, None] if x.ndim == 1 else x).astype(float), y.reshape(len(y), -1).astype(float)
    finite = np.isfinite(x).reshape(len(x), -1).all(1) & np.isfinite(y).all(1)
    if not finite.all():
        raise InputError(
            f"{source}: the example at index {finite.argmin()} has NaN or infinity. Remove it."
        )
    return Rows(x, y, *types_and_shape, classes, rounding=rounding, keywords=keywords)


def _as_array(values: Any, source: str) -> np.ndarray:
    """Return a tensor, a sparse matrix or nested lists as a NumPy array."""
    if is_sparse(values):
        return dense(values, source)
    try:
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError:
        raise InputError(f"{source}: the examples differ in length. Pad them to one.") from None


def dense(matrix: Any, source: str) -> np.ndarray:
    """Return a scipy sparse matrix as an array, if the memory has room for it."""
    sizes = " x ".join(f"{size:,}" for size in matrix.shape)
    subject = f"the sparse matrix of {sizes} in {source} is made dense, which needs"
    # There is the array, and then its copy in float64.
    size = (matrix.dtype.itemsize + 8) * math.prod(matrix.shape)
    refuse_over_half_the_memory(size, subject, "Give fewer rows or columns.", "data")
    return matrix.toarray(order="C")


def _numbered_classes(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number a vector of class names in sorted order. Other values come back as they are."""
    if values.size != len(values) or pd.api.types.infer_dtype(values.ravel(), False) != "string":
        return values, ()
    names, codes = np.unique(values.ravel(), return_inverse=True)
    if set(kinds([name.strip() for name in names])) != {"t"}:
        return values, ()
    return codes, tuple(map(str, names))


def _side_by_side(inputs: Mapping[Any, Any], source: str) -> tuple[np.ndarray, tuple[Keyword, ...]]:
    """Flatten a dict of arrays into one row for each example, and say how to take it apart."""
    if not inputs or not all(isinstance(name, str) and name for name in inputs):
        raise InputError(f"{source}: a dict of inputs needs the names of the module's arguments.")
    arrays = {name: _as_array(values, source) for name, values in inputs.items()}
    first = next(iter(arrays))
    for name, array in arrays.items():
        if array.dtype.kind not in _KINDS or not (array.ndim and array.size):
            raise InputError(f"{source}: '{name}' needs real numbers, with a row per example.")
        if len(array) != len(arrays[first]):
            problem = f"'{first}' has {len(arrays[first]):,} rows but '{name}' has {len(array):,}."
            raise InputError(f"{source}: {problem} Match them.")
        if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53:
            raise InputError(f"{source}: '{name}' has integers beyond 2^53. Number them from 0.")
    columns = [array.reshape(len(array), -1) for array in arrays.values()]
    keywords = tuple(
        (name, array.shape[1:], _KINDS[array.dtype.kind]) for name, array in arrays.items()
    )
    return np.concatenate(columns, axis=1, dtype=float), keywords


def with_test_set(train: Rows, test: Rows, source: str) -> Rows:
    """Append the test rows to the training rows, with the training rows' class numbers.

    It is an error if they have another form, or are copies of training rows.
    """
    forms = {
        "inputs": [rows.keywords or rows.inputs.shape[1:] for rows in (train, test)],
        "targets": [rows.targets.shape[1:] for rows in (train, test)],
    }
    for side, (trained, tested) in forms.items():
        if trained != tested:
            problem = f"one example's {side} are {tested} here, but {trained} in the training set."
            raise InputError(f"{source}: {problem} Match them.")
    if bool(train.class_names) != bool(test.class_names):
        problem = (
            "the targets are names in one of the training and test sets, and numbers in the other."
        )
        raise InputError(f"{source}: {problem} Match them.")
    test_targets = test.targets
    if test.class_names:
        numbers = pd.Index(train.class_names).get_indexer(list(test.class_names))
        if numbers.min() < 0:
            problem = (
                f"the class '{test.class_names[numbers.argmin()]}' is not in the training set."
            )
            raise InputError(f"{source}: {problem} Spell it as there, or remove its rows.")
        test_targets = numbers[test.targets.astype(int)]
    rows = replace(
        train,
        inputs=np.concatenate([train.inputs, test.inputs]),
        targets=np.concatenate([train.targets, test_targets]),
        integer_inputs=train.integer_inputs and test.integer_inputs,
        integer_targets=train.integer_targets and test.integer_targets,
        dropped=train.dropped + test.dropped,
        rounding=max(train.rounding, test.rounding),
        given_test=len(test.inputs),
    )
    leaks.refuse_tested_copies(rows.compact_inputs, rows.targets, rows.given_test, source)
    return rows


def without_repeats(rows: Rows, settings: RowData) -> Rows:
    """Leave out the rows that repeat an earlier one, if the scenario says `repeats: drop`."""
    if settings.repeats != "drop":
        return rows
    kept = leaks.first_occurrences(rows.inputs, rows.targets)
    repeated = len(rows.inputs) - len(kept)
    return replace(rows, inputs=rows.inputs[kept], targets=rows.targets[kept], repeated=repeated)


def refuse_leaks(rows: Rows, settings: RowData, source: str) -> None:
    """Refuse what may give the test rows away, unless the scenario says what to do with it."""
    if rows.suspect and (settings.test_fraction or rows.given_test):
        raise InputError(
            f"{source}: {rows.suspect} may only number the rows, and would then give away the "
            "target of a sorted table. Set data.row_numbers to drop, or to keep if it is measured."
        )
    if settings.test_fraction and not (rows.given_test or settings.repeats) and rows.copies:
        raise InputError(
            f"{source}: {rows.copies:,} of the {len(rows.inputs):,} rows repeat an earlier one, so "
            "the test set would hold training rows. Set data.repeats to drop, or to keep if they "
            "are independent examples."
        )
