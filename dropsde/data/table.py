"""Examples in rows: a table of numbers, an npz file, or arrays from Python."""

from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd

from dropsde.data.delimited import Delimited, simplified
from dropsde.data.layout import MISSING, kinds
from dropsde.data.source import DataSet, existing, refuse_if_huge, until_changed
from dropsde.data.text import DAMAGE, read_text
from dropsde.errors import InputError
from dropsde.scenario.data import Arrays, Column, Table
from dropsde.scenario.objects import held_as

Columns = tuple[Column, ...] | None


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
    # A text table's columns.
    input_names: tuple[str, ...] = field(default=(), compare=False)
    target_names: tuple[str, ...] = field(default=(), compare=False)
    # The number of rows that were left out for a missing value.
    dropped: int = field(default=0, compare=False)
    # The relative rounding error of the inputs, in the precision that they were given in.
    rounding: float = field(default=2.0**-52, compare=False)

    def describe(self) -> str:
        size = " x ".join(f"{length:,}" for length in self.inputs.shape[1:])
        inputs = f"{size} input{'s' * (size != '1')}{_listed(self.input_names)}"
        outputs = self.targets.shape[1]
        targets = f"{outputs:,} target{'s' * (outputs > 1)}{_listed(self.target_names)}"
        values = f"from {self.targets.min():g} to {self.targets.max():g}"
        if self.class_names:
            values = f"of {len(self.class_names):,} classes{_listed(self.class_names)}"
        dropped = f", and left out {self.dropped:,} with missing values" if self.dropped else ""
        return f"Read {len(self.inputs):,} rows with {inputs} and {targets} {values}{dropped}."


def _listed(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= 6 else (*names[:4], "...", names[-1])
    return f" ({', '.join(' '.join(name.split())[:30] for name in shown)})" if names else ""


def load_table(settings: Table) -> Rows:
    path = existing(settings.path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Point data.path at a CSV or npz file.")
    if path.suffix.lower() == ".npz":
        return _read_npz((path,), settings.inputs, settings.target)
    # Cells that only split the rows differently share one reading.
    shared = {"test_fraction": 0, "train_limit": None, "standardize": False, "center": None}
    return _read_text((path,), settings.model_copy(update=shared))


def load_arrays(settings: Arrays) -> Rows:
    x, y = held_as(settings.x), held_as(settings.y)
    if str(y) not in x.derived:
        x.derived[str(y)] = _checked(x.value, y.value, "data.x and data.y")
    return x.derived[str(y)]


@until_changed
def _read_text(files: tuple[Path], settings: Table) -> Rows:
    path, inputs, target = files[0], settings.inputs or (), settings.target or ()
    named = {simplified(name) for name in (*inputs, *target) if isinstance(name, str)}
    table = Delimited(
        path, read_text(path), settings, 2, lambda row: named and named <= {*map(simplified, row)}
    )
    # A column without a name is a row index.
    usable = [k for k in range(table.width) if not table.header or table.header[k]]
    outputs = [table.position(each, "data.target") for each in target] or usable[-1:]
    features = [table.position(each, "data.inputs") for each in inputs]
    features = features or [k for k in usable if k not in outputs]
    if not features or len({*features, *outputs}) < len(features) + len(outputs):
        raise InputError(f"{path}: inputs and target need columns of their own. Check data.inputs.")
    letters = kinds([row[outputs[0]] for row in table.sample])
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
    return Rows(
        np.array(values[:, : len(features)], order="C"),
        np.array(targets, order="C"),
        integer_targets=len(outputs) == 1 and not (targets % 1).any(),
        target_shape=(len(outputs),) if len(outputs) > 1 else (),
        class_names=classes,
        input_names=tuple(map(table.name, features)),
        target_names=tuple(map(table.name, outputs)),
        dropped=dropped,
    )


def _classes(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number a vector of class names in sorted order. Other values come back as they are."""
    if values.size != len(values) or pd.api.types.infer_dtype(values.ravel(), False) != "string":
        return values, ()
    names, codes = np.unique(values.ravel(), return_inverse=True)
    if set(kinds([name.strip() for name in names])) != {"t"}:
        return values, ()
    return codes, tuple(map(str, names))


@until_changed
def _read_npz(files: tuple[Path], inputs: Columns, target: Columns) -> Rows:
    path = files[0]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            members = archive.zip.infolist() if archive.zip else []
            refuse_if_huge(path, sum(member.file_size for member in members))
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
    x, y = (
        np.asarray(each.detach().cpu() if hasattr(each, "detach") else each)
        for each in (inputs, targets)
    )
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
    return Rows(x, y, *given, classes, rounding=rounding)
