"""Reading examples in rows from a file: a text table, or the arrays of an npz file."""

from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from dropsde.data import leaks
from dropsde.data.delimited import Delimited, simplified
from dropsde.data.rows import Columns, Rows, refuse_leaks, rows_of, with_test_set, without_repeats
from dropsde.data.sniffing import MISSING, kinds
from dropsde.data.source import DAMAGE, existing, read_text, refuse_if_huge, until_changed
from dropsde.errors import InputError
from dropsde.files import is_whole_zip
from dropsde.scenario.data import Table


def load_table(settings: Table) -> Rows:
    """Read the rows of `data.path`, followed by those of `data.test_path` if that is given."""
    paths = {"data.path": settings.path, "data.test_path": settings.test_path}
    files = {key: existing(path, key) for key, path in paths.items() if path}
    for key, path in files.items():
        if path.is_dir():
            raise InputError(f"{path} is a folder. Point {key} at a CSV or npz file.")
    # Cells that only split the rows differently share one reading.
    shared = {"test_fraction": 0, "train_limit": None, "standardize": False, "center": None}
    rows = _read_files(tuple(files.values()), settings.model_copy(update=shared))
    refuse_leaks(rows, settings, settings.path)
    return rows


@until_changed
def _read_files(files: tuple[Path, ...], settings: Table) -> Rows:
    """Read a table, and the table of its test set if there is a second file."""
    rows = without_repeats(_read_file(files[0], settings), settings)
    if len(files) == 1:
        return rows
    if _is_npz(files[0]) != _is_npz(files[1]):
        raise InputError(f"{files[1]} is not in the format of {files[0]}. Save both alike.")
    test = _read_file(files[1], settings.model_copy(update=rows.columns), files[0])
    is_by_position = not any(isinstance(name, str) for name in rows.columns.get("target") or ())
    if is_by_position and test.width != rows.width:
        problem = f"has {test.width} columns where {files[0]} has {rows.width}."
        raise InputError(f"{files[1]} {problem} Give both the same columns, or a header.")
    return with_test_set(rows, test, str(files[1]))


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _read_file(path: Path, settings: Table, training_file: Path | None = None) -> Rows:
    """Read one file. For a test set, `settings` names the columns of its `training_file`."""
    if _is_npz(path):
        return _read_npz(path, settings.inputs, settings.target)
    return _read_text(path, settings, training_file)


def _read_text(path: Path, settings: Table, training_file: Path | None) -> Rows:
    """Read a text table's inputs and targets, without the columns that only number its rows."""
    table = _open_table(path, settings, training_file)
    # These are lists of positions. A column without a name is a row index.
    usable = [k for k in range(table.width) if not table.header or table.header[k]]
    outputs = [table.position(name, "data.target") for name in settings.target or ()] or usable[-1:]
    features = [table.position(name, "data.inputs") for name in settings.inputs or ()]
    features = features or [k for k in usable if k not in outputs]
    seeks_ids = not settings.inputs and settings.row_numbers != "keep"
    text_ids = [k for k in features if seeks_ids and _holds_text_ids(table, k)]
    features = [k for k in features if k not in text_ids]
    if not features or len({*features, *outputs}) < len(features) + len(outputs):
        raise InputError(f"{path}: inputs and target need columns of their own. Check data.inputs.")

    letters = kinds(table.column(outputs[0]))
    has_class_names = len(outputs) == 1 and "t" in letters and "n" not in letters
    numeric, textual = (features, outputs) if has_class_names else (features + outputs, [])
    hint = " To leave a column out, list the others in data.inputs."
    frame, dropped = table.read(numeric, textual, MISSING, hint)
    values = frame[numeric].to_numpy()
    if settings.header is None and not table.header and _begins_with_sizes(values, table.width):
        problem = "this may count the rows below. Pass it with data.skip, or set data.header."
        table.refuse(frame.index[0], problem)
    if has_class_names:
        targets, classes = _numbered_classes(table, frame, outputs[0])
    else:
        targets, classes = values[:, len(features) :], ()
    target_name = table.name(outputs[0])
    if (
        not settings.target
        and leaks.is_id_name(target_name)
        and leaks.identifies_rows(targets[:, 0])
    ):
        problem = f"the last column, {target_name}, only numbers the rows."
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
        id_names=tuple(map(table.name, sorted(text_ids + numbered))),
        suspect=table.name(suspects[0]) if suspects else "",
    )


def _open_table(path: Path, settings: Table, training_file: Path | None) -> Delimited:
    """Find a file's separator and header. The names in `settings` help to recognize the header."""
    columns = *(settings.inputs or ()), *(settings.target or ())
    names = {simplified(name) for name in columns if isinstance(name, str)}

    def is_header(row: list[str]) -> bool:
        return bool(names) and names <= set(map(simplified, row))

    table = Delimited(path, read_text(path), settings, 2, is_header)
    if training_file and names and names.isdisjoint(map(simplified, table.header)):
        raise InputError(
            f"{path} lacks the header of {training_file}, by which its columns are found. Put "
            "that line at its top."
        )
    return table


def _begins_with_sizes(values: np.ndarray, width: int) -> bool:
    """Tell whether the first row holds the numbers of rows and columns, as in some collections."""
    return bool(values[0, 0] == len(values) - 1 > 3 and {*values[0, 1:2]} & {width - 1, width})


def _numbered_classes(
    table: Delimited, frame: pd.DataFrame, position: int
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a column of class names as their numbers, (example, 1), and the sorted names."""
    labels = frame[position].cat.remove_unused_categories().cat
    numbers, names = labels.codes.to_numpy(float)[:, None], tuple(labels.categories)
    if (stray := kinds(list(names)).find("n")) >= 0:
        problem = ", a number among names of classes. Use only names, or only numbers."
        table.refuse(frame.index[(numbers == stray).argmax()], problem, position)
    return numbers, names


def _holds_text_ids(table: Delimited, position: int) -> bool:
    """Tell whether a column is named as an id, and holds texts that mostly differ."""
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


def _read_npz(path: Path, inputs: Columns, target: Columns) -> Rows:
    """Read the arrays with these names, by default x and y. Several are put side by side."""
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
    return rows_of(sides[0], sides[1], str(path))
