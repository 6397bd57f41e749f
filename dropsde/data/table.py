"""Examples in rows: a table of numbers, an npz file, or arrays from Python."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from dropsde.data import leaks
from dropsde.data.delimited import Delimited, simplified
from dropsde.data.sniffing import MISSING, kinds
from dropsde.data.source import DAMAGE, DataSet, existing, read_text, refuse_if_huge, until_changed
from dropsde.errors import InputError, ScenarioError
from dropsde.files import is_whole_zip
from dropsde.scenario.data import Arrays, Column, RowData, Table
from dropsde.scenario.objects import find_object

Columns = tuple[Column, ...] | None
# An array's name, its shape for one example, and its kind: "float", "int" or "bool".
Keyword = tuple[str, tuple[int, ...], str]
_KINDS = {"f": "float", "i": "int", "u": "int", "b": "bool"}


@dataclass(frozen=True, eq=False)
class Rows(DataSet):
    """Inputs and targets in float64, and what the source says about them."""

    inputs: np.ndarray  # (example, ...)
    targets: np.ndarray  # (example, output)
    # Whether the given arrays held integers. A text table's one target may be whole numbers.
    integer_inputs: bool = field(default=False, compare=False)
    integer_targets: bool = field(default=False, compare=False)
    # The shape of one example's target as it was given: () for a vector or a single column.
    target_shape: tuple[int, ...] = field(default=(), compare=False)
    # Where the targets were text, the name of each class. The targets count them from 0.
    class_names: tuple[str, ...] = field(default=(), compare=False)
    # A text table's columns, and how many it has, used or not.
    input_names: tuple[str, ...] = field(default=(), compare=False)
    target_names: tuple[str, ...] = field(default=(), compare=False)
    width: int = field(default=0, compare=False)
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
        of_values = super().checksum
        if not (self.given_test or self.keywords):
            return of_values
        return hashlib.sha256(
            repr((of_values, self.given_test, self.keywords)).encode()
        ).hexdigest()

    @cached_property
    def copies(self) -> int:
        """The number of rows that repeat an earlier one, if that cannot be chance."""
        return leaks.count_copies(self.inputs, self.targets)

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
        inputs = f"{size} input{'s' * (size != '1')}{_listed(names)}"
        outputs = self.targets.shape[1]
        targets = f"{outputs:,} target{'s' * (outputs > 1)}{_listed(self.target_names)}"
        values = f"from {self.targets.min():g} to {self.targets.max():g}"
        if self.class_names:
            values = f"of {len(self.class_names):,} classes{_listed(self.class_names)}"
        dropped = f", and left out {self.dropped:,} with missing values" if self.dropped else ""
        left_out = f" Left out {self.repeated:,} repeated rows." if self.repeated else ""
        if self.id_names:
            left_out += f" Row numbers or ids{_listed(self.id_names)} are not inputs."
        rows = f"{len(self.inputs):,} rows"
        if self.given_test:
            rows = (
                f"{len(self.inputs) - self.given_test:,} training and {self.given_test:,} test rows"
            )
        return f"Read {rows} with {inputs} and {targets} {values}{dropped}.{left_out}"


def _listed(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= 6 else (*names[:4], "...", names[-1])
    return f" ({', '.join(' '.join(name.split())[:30] for name in shown)})" if names else ""


def load_table(settings: Table) -> Rows:
    paths = {"data.path": settings.path, "data.test_path": settings.test_path}
    files = {key: existing(path, key) for key, path in paths.items() if path}
    for key, path in files.items():
        if path.is_dir():
            raise InputError(f"{path} is a folder. Point {key} at a CSV or npz file.")
    # Cells that only split the rows differently share one reading.
    shared = {"test_fraction": 0, "train_limit": None, "standardize": False, "center": None}
    rows = _read_files(tuple(files.values()), settings.model_copy(update=shared))
    _refuse_leaks(rows, settings, settings.path)
    return rows


def load_arrays(settings: Arrays) -> Rows:
    names = settings.x, settings.y, settings.x_test, settings.y_test
    x, *others = (find_object(name) for name in names if name)
    if settings.standardize and isinstance(x.value, Mapping):
        problem = "a dict of inputs is passed on as it is. Scale its arrays yourself."
        raise ScenarioError(problem, "data.standardize")
    key = (*map(str, others), settings.repeats == "drop")
    if key not in x.derived:
        x.derived[key] = _from_arrays(settings, x.value, *(held.value for held in others))
    _refuse_leaks(x.derived[key], settings, "data.x and data.y")
    return x.derived[key]


def _refuse_leaks(rows: Rows, settings: RowData, source: str) -> None:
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


def _without_repeats(rows: Rows, settings: RowData) -> Rows:
    if settings.repeats != "drop":
        return rows
    kept = leaks.first_occurrences(rows.inputs, rows.targets)
    repeated = len(rows.inputs) - len(kept)
    return replace(rows, inputs=rows.inputs[kept], targets=rows.targets[kept], repeated=repeated)


def _from_arrays(settings: Arrays, x: Any, y: Any, x_test: Any = None, y_test: Any = None) -> Rows:
    rows = _without_repeats(_checked(x, y, "data.x and data.y"), settings)
    if x_test is None:
        return rows
    if isinstance(x, Mapping) and isinstance(x_test, Mapping) and x.keys() == x_test.keys():
        x_test = {name: x_test[name] for name in x}
    source = "data.x_test and data.y_test"
    return _with_test_set(rows, _checked(x_test, y_test, source), source)


@until_changed
def _read_files(files: tuple[Path, ...], settings: Table) -> Rows:
    """Read a table, and the table of its test set if there is a second file."""
    rows = _without_repeats(_read_file(files[0], settings), settings)
    if len(files) == 1:
        return rows
    if _is_npz(files[0]) != _is_npz(files[1]):
        raise InputError(f"{files[1]} is not in the format of {files[0]}. Save both alike.")
    test = _read_file(files[1], settings.model_copy(update=rows.columns), files[0])
    is_by_position = not any(isinstance(name, str) for name in rows.columns.get("target") or ())
    if is_by_position and test.width != rows.width:
        problem = f"has {test.width} columns where {files[0]} has {rows.width}."
        raise InputError(f"{files[1]} {problem} Give both the same columns, or a header.")
    return _with_test_set(rows, test, str(files[1]))


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _read_file(path: Path, settings: Table, training_file: Path | None = None) -> Rows:
    """Read one file. For a test set, `settings` names the columns of its `training_file`."""
    if _is_npz(path):
        return _read_npz(path, settings.inputs, settings.target)
    return _read_text(path, settings, training_file)


def _read_text(path: Path, settings: Table, training_file: Path | None) -> Rows:
    inputs, target = settings.inputs or (), settings.target or ()
    named = {simplified(name) for name in (*inputs, *target) if isinstance(name, str)}
    table = Delimited(
        path, read_text(path), settings, 2, lambda row: named and named <= {*map(simplified, row)}
    )
    if training_file and named and named.isdisjoint(map(simplified, table.header)):
        raise InputError(
            f"{path} lacks the header of {training_file}, by which its columns are found. Put "
            "that line at its top."
        )
    # A column without a name is a row index.
    usable = [k for k in range(table.width) if not table.header or table.header[k]]
    outputs = [table.position(each, "data.target") for each in target] or usable[-1:]
    features = [table.position(each, "data.inputs") for each in inputs]
    features = features or [k for k in usable if k not in outputs]
    seeks_ids = not inputs and settings.row_numbers != "keep"
    ids = [k for k in features if seeks_ids and _holds_text_ids(table, k)]
    features = [k for k in features if k not in ids]
    if not features or len({*features, *outputs}) < len(features) + len(outputs):
        raise InputError(f"{path}: inputs and target need columns of their own. Check data.inputs.")
    letters = kinds(table.column(outputs[0]))
    worded = outputs if len(outputs) == 1 and "t" in letters and "n" not in letters else []
    numeric = [k for k in features + outputs if k not in worded]
    hint = " To leave a column out, list the others in data.inputs."
    frame, dropped = table.read(numeric, worded, MISSING, hint)
    values, classes = frame[numeric].to_numpy(), ()
    # Some collections begin with the numbers of rows and of columns.
    counts = values[0, 0] == len(values) - 1 > 3 and {*values[0, 1:2]} & {
        table.width - 1,
        table.width,
    }
    if counts and settings.header is None and not table.header:
        problem = "this may count the rows below. Pass it with data.skip, or set data.header."
        table.refuse(frame.index[0], problem)
    targets = values[:, len(features) :]
    if worded:
        labels = frame[worded[0]].cat.remove_unused_categories().cat
        targets, classes = labels.codes.to_numpy(float)[:, None], tuple(labels.categories)
        if (code := kinds(list(classes)).find("n")) >= 0:
            problem = ", a number among names of classes. Use only names, or only numbers."
            table.refuse(frame.index[(targets == code).argmax()], problem, worded[0])
    if (
        not target
        and leaks.is_id_name(table.name(outputs[0]))
        and leaks.identifies_rows(targets[:, 0])
    ):
        problem = f"the last column, {table.name(outputs[0])}, only numbers the rows."
        raise InputError(f"{path}: {problem} Name the column to predict in data.target.")
    columns = dict(zip(features, values.T, strict=False))
    numbered, suspects = _row_numbers(table, columns, settings) if seeks_ids else ([], [])
    kept = [place for place, k in enumerate(features) if k not in numbered]
    if not (features := [features[place] for place in kept]):
        raise InputError(f"{path}: its only inputs number the rows. Set data.row_numbers to keep.")
    return Rows(
        np.ascontiguousarray(values.take(kept, axis=1)),
        np.array(targets, order="C"),
        integer_targets=len(outputs) == 1 and not (targets % 1).any(),
        target_shape=(len(outputs),) if len(outputs) > 1 else (),
        class_names=classes,
        input_names=tuple(map(table.name, features)),
        target_names=tuple(map(table.name, outputs)),
        width=table.width,
        columns={
            "inputs": tuple(map(table.reference, features)),
            "target": tuple(map(table.reference, outputs)),
        },
        dropped=dropped,
        id_names=tuple(map(table.name, sorted(ids + numbered))),
        suspect=table.name(suspects[0]) if suspects else "",
    )


def _holds_text_ids(table: Delimited, position: int) -> bool:
    if not leaks.is_id_name(table.name(position)):
        return False
    fields = table.column(position)
    return "t" in kinds(fields) and leaks.mostly_differ(np.array(fields))


def _row_numbers(
    table: Delimited, columns: dict[int, np.ndarray], settings: Table
) -> tuple[list[int], list[int]]:
    """Return the columns that number the rows, and those that may just as well be measured.

    Only a name tells the two apart: a year or a dose can count up as an id does.
    """
    named = [
        k
        for k, column in columns.items()
        if leaks.is_id_name(table.name(k)) and leaks.identifies_rows(column)
    ]
    others = [k for k in columns if k not in named]
    # A table's only input is what the target is to be predicted from.
    suspects = [k for k in others if len(others) > 1 and leaks.looks_like_row_numbers(columns[k])]
    return (named + suspects, []) if settings.row_numbers == "drop" else (named, suspects)


def _classes(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number a vector of class names in sorted order. Other values come back as they are."""
    if values.size != len(values) or pd.api.types.infer_dtype(values.ravel(), False) != "string":
        return values, ()
    names, codes = np.unique(values.ravel(), return_inverse=True)
    if set(kinds([name.strip() for name in names])) != {"t"}:
        return values, ()
    return codes, tuple(map(str, names))


def _read_npz(path: Path, inputs: Columns, target: Columns) -> Rows:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            members = archive.zip.infolist() if archive.zip else []
            refuse_if_huge(path, sum(member.file_size for member in members))
            if not is_whole_zip(file):
                raise BadZipFile
            stored = {name.lower(): name for name in archive.files}
            stored |= {name: name for name in archive.files}
            sides = []
            for key, names in {"inputs": inputs or ("x",), "target": target or ("y",)}.items():
                if missing := [name for name in names if str(name).lower() not in stored]:
                    problem = f"has no array '{missing[0]}', only {', '.join(archive.files)}."
                    raise InputError(f"{path} {problem} Name one in data.{key}.")
                arrays = [
                    archive[stored.get(str(name)) or stored[str(name).lower()]] for name in names
                ]
                sides.append(arrays[0] if len(arrays) == 1 else np.column_stack(arrays))
    except InputError:
        raise
    except (*DAMAGE, TokenError, SyntaxError, MemoryError):
        raise InputError(
            f"{path} is damaged, or holds more than numbers. Save it with numpy.savez."
        ) from None
    return _checked(sides[0], sides[1], str(path))


def _checked(inputs: Any, targets: Any, source: str) -> Rows:
    """Return arrays from Python or from an npz file as rows. The inputs may be a dict of arrays."""
    x, keywords = _side_by_side(inputs, source) if isinstance(inputs, Mapping) else (inputs, ())
    x, y = _as_array(x, source), _as_array(targets, source)
    y, classes = _classes(y) if y.ndim else (y, ())
    if not {x.dtype.kind, y.dtype.kind} <= set("biuf") or min(x.ndim, y.ndim, x.size, y.size) == 0:
        raise InputError(f"{source}: needs arrays of real numbers, with a row per example.")
    if len(x) != len(y):
        raise InputError(
            f"{source}: there are {len(x):,} inputs but {len(y):,} targets. Match them."
        )
    rounding = 2.0**-23 if x.dtype.kind == "f" and x.itemsize < 8 else Rows.rounding
    given = x.dtype.kind in "iu", y.dtype.kind in "iu", y.shape[1:]
    x, y = (x[:, None] if x.ndim == 1 else x).astype(float), y.reshape(len(y), -1).astype(float)
    finite = np.isfinite(x).reshape(len(x), -1).all(1) & np.isfinite(y).all(1)
    if not finite.all():
        raise InputError(
            f"{source}: the example at index {finite.argmin()} has NaN or infinity. Remove it."
        )
    return Rows(x, y, *given, classes, rounding=rounding, keywords=keywords)


def _as_array(values: Any, source: str) -> np.ndarray:
    try:
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except ValueError:
        raise InputError(f"{source}: the examples differ in length. Pad them to one.") from None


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
    keywords = tuple((name, a.shape[1:], _KINDS[a.dtype.kind]) for name, a in arrays.items())
    return np.concatenate(columns, axis=1, dtype=float), keywords


def _with_test_set(train: Rows, test: Rows, source: str) -> Rows:
    """Append the test rows to the training rows, if they are of the same form and are others."""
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
    leaks.refuse_tested_copies(rows.inputs, rows.targets, rows.given_test, source)
    return rows
