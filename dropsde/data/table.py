"""Examples in rows: a table of numbers, an npz file, or arrays from Python."""

import re
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd

from dropsde.data.delimited import Delimited, simplified
from dropsde.data.source import DataSet, existing, refuse_if_huge, until_changed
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

    def describe(self) -> str:
        size = " x ".join(f"{length:,}" for length in self.inputs.shape[1:])
        inputs = f"{size} input{'s' * (size != '1')}{_listed(self.input_names)}"
        outputs = self.targets.shape[1]
        targets = f"{outputs:,} target{'s' * (outputs > 1)}{_listed(self.target_names)}"
        values = f"from {self.targets.min():g} to {self.targets.max():g}"
        if self.class_names:
            values = f"of {len(self.class_names):,} classes{_listed(self.class_names)}"
        return f"Read {len(self.inputs):,} rows with {inputs} and {targets} {values}."


def _listed(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= 6 else (*names[:4], "...", names[-1])
    return f" ({', '.join(' '.join(name.split())[:30] for name in shown)})" if names else ""


def load_table(settings: Table) -> Rows:
    path = existing(settings.path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Point data.path at a CSV or npz file.")
    if path.suffix.lower() == ".npz":
        return _read_npz((path,), settings.inputs, settings.target)
    return _read_text((path,), settings.inputs, settings.target, settings.decimal)


def load_arrays(settings: Arrays) -> Rows:
    x, y = held_as(settings.x), held_as(settings.y)
    if str(y) not in x.derived:
        x.derived[str(y)] = _checked(x.value, y.value, "data.x and data.y")
    return x.derived[str(y)]


@until_changed
def _read_text(files: tuple[Path], inputs: Columns, target: Columns, decimal: str) -> Rows:
    refuse_if_huge(files[0], files[0].stat().st_size)
    named = {
        simplified(name) for name in (*(inputs or ()), *(target or ())) if isinstance(name, str)
    }
    table = Delimited(
        files[0].read_bytes(),
        str(files[0]),
        2,
        lambda row: bool(named) and named <= set(map(simplified, row)),
    )
    # A column without a name is a row index, or what a trailing separator leaves.
    usable = [k for k in range(table.filled_width) if not table.header or table.header[k]]
    outputs = [table.position(each, "data.target") for each in target] if target else usable[-1:]
    features = [table.position(each, "data.inputs") for each in inputs or ()]
    features = features or [k for k in usable if k not in outputs]
    if not features or len({*features, *outputs}) < len(features) + len(outputs):
        raise InputError(
            f"{files[0]}: inputs and target need columns of their own. Check data.inputs."
        )
    try:
        texts = table.read(features + outputs)
        codes, classes = _classes(texts[-1].to_numpy(str)) if len(outputs) == 1 else (None, ())
        columns = table.numbers(texts[: -1 if classes else None], decimal)
        columns += [np.asarray(codes, float)] if classes else []
    except InputError as error:
        hint = (
            ""
            if inputs or "data.decimal" in str(error)
            else " To leave a column out, list the others in data.inputs."
        )
        raise InputError(f"{error}{hint}") from None
    if (
        len(columns[0]) > 3
        and all(np.isclose(each[-1], each[:-1].sum()) for each in columns)
        and any(each[-1] for each in columns)
    ):
        table.refuse(texts[0].index[-1], "this row is the total of those above. Remove it.")
    return Rows(
        np.stack(columns[: len(features)], 1),
        np.stack(columns[len(features) :], 1),
        integer_targets=len(outputs) == 1 and not (columns[-1] % 1).any(),
        target_shape=(len(outputs),) if len(outputs) > 1 else (),
        class_names=classes,
        input_names=tuple(map(table.name, features)),
        target_names=tuple(map(table.name, outputs)),
    )


def _classes(values: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number a vector of class names in sorted order. Other values come back as they are."""
    if values.size != len(values) or pd.api.types.infer_dtype(values.ravel(), False) != "string":
        return values, ()
    names, codes = np.unique(values.ravel(), return_inverse=True)
    if any(re.fullmatch(r"[-+\d.,eE ]*\d[.,]?|nan|", name, re.I) for name in names):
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
            sides = []
            for key, names in {"inputs": inputs or ("x",), "target": target or ("y",)}.items():
                if missing := [name for name in names if str(name).lower() not in stored]:
                    problem = f"has no array '{missing[0]}', only {', '.join(archive.files)}."
                    raise InputError(f"{path} {problem} Name one in data.{key}.")
                arrays = [archive[stored[str(name).lower()]] for name in names]
                sides.append(arrays[0] if len(arrays) == 1 else np.column_stack(arrays))
    except InputError:
        raise
    except (
        ValueError,
        EOFError,
        OSError,
        TokenError,
        SyntaxError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ):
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
    given = x.dtype.kind in "iu", y.dtype.kind in "iu", y.shape[1:]
    x, y = (x[:, None] if x.ndim == 1 else x).astype(float), y.reshape(len(y), -1).astype(float)
    finite = np.isfinite(x).reshape(len(x), -1).all(1) & np.isfinite(y).all(1)
    if not finite.all():
        raise InputError(
            f"{source}: the example at index {finite.argmin()} has NaN or infinity. Remove it."
        )
    return Rows(x, y, *given, classes)
