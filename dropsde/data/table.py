"""Reading examples in rows from a file: choosing a table's inputs and targets, and its test set."""

import re
from pathlib import Path

import numpy as np

from dropsde.data import leaks
from dropsde.data.columns import ColumnTable, simplified
from dropsde.data.delimited import Delimited
from dropsde.data.formats import READERS
from dropsde.data.names import LEAVE_OUT, coded_inputs, names_in, numbered_classes
from dropsde.data.rows import NameColumn, Rows, refuse_leaks, with_test_set, without_repeats
from dropsde.data.sniffing import MISSING, kinds
from dropsde.data.source import existing, read_text, until_changed
from dropsde.errors import InputError
from dropsde.scenario.data import Table, format_of

# A row of libsvm's format: a label, and pairs of a column's number and its value.
_LIBSVM_ROW = re.compile(rb"[-+]?[\d.,]+(\s+qid:\d+)?(\s+\d+:[-+\d.eE]+)*")


def load_table(settings: Table) -> Rows:
    """Read the rows of `data.path`, followed by those of `data.test_path` if that is given."""
    paths = {"data.path": settings.path, "data.test_path": settings.test_path}
    files = {key: existing(path, key) for key, path in paths.items() if path}
    for key, path in files.items():
        if path.is_dir():
            raise InputError(f"{path} is a folder. Point {key} at one file.")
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
    if format_of(files[0]) != format_of(files[1]):
        raise InputError(f"{files[1]} is not in the format of {files[0]}. Save both alike.")
    test = _read_file(files[1], settings.model_copy(update=rows.columns), files[0], rows)
    is_by_position = not any(isinstance(name, str) for name in rows.columns.get("target") or ())
    if is_by_position and test.width != rows.width:
        problem = f"has {test.width} columns where {files[0]} has {rows.width}."
        raise InputError(f"{files[1]} {problem} Give both the same columns, or a header.")
    return with_test_set(rows, test, str(files[1]))


def _read_file(
    path: Path, settings: Table, training_file: Path | None = None, training: Rows | None = None
) -> Rows:
    """Read one file. For a test set, `settings` names the columns of the `training` rows."""
    if reader := READERS.get(format_of(path)):
        table: ColumnTable | Rows = reader(path, settings)
    else:
        table = _open_text(path, settings, training_file)
    return table if isinstance(table, Rows) else _rows_in(table, settings, training)


def _rows_in(table: ColumnTable, settings: Table, training: Rows | None) -> Rows:
    """Read a table's inputs and targets, without the columns that only number its rows."""
    path = table.path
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

    names: dict[int, tuple[str, ...]] = {}
    if training:
        names = {features[column.place]: column.names for column in training.name_columns}
    worded = list(names) if training else [k for k in features if table.holds_names(k)]
    has_class_names = len(outputs) == 1 and _holds_classes(table, outputs[0])
    measured = [k for k in features if k not in worded]
    numeric = measured if has_class_names else measured + outputs
    frame, dropped = table.read(numeric, worded + outputs * has_class_names, MISSING, LEAVE_OUT)
    values = frame[numeric].to_numpy()
    is_unclear = isinstance(table, Delimited) and settings.header is None and not table.header
    if is_unclear and _begins_with_sizes(values, table.width):
        problem = "this may count the rows below. Pass it with data.skip, or set data.header."
        table.refuse(frame.index[0], problem)
    names = names or {k: names_in(table, frame, k) for k in worded}
    if has_class_names:
        targets, classes = numbered_classes(table, frame, outputs[0])
    else:
        targets, classes = values[:, len(measured) :], ()
    target_name = table.name(outputs[0])
    if (
        not settings.target
        and leaks.is_id_name(target_name)
        and leaks.identifies_rows(targets[:, 0])
    ):
        problem = f"the last column, {target_name}, only numbers the rows."
        raise InputError(f"{path}: {problem} Name the column to predict in data.target.")

    columns = dict(zip(measured, values.T, strict=False)) if seeks_ids else {}
    numbered, suspects = _row_numbers(table, columns, len(features), settings)
    if not (features := [k for k in features if k not in numbered]):
        raise InputError(f"{path}: its only inputs number the rows. Set data.row_numbers to keep.")
    return Rows(
        coded_inputs(table, frame, features, names),
        np.array(targets, order="C"),
        integer_targets=len(outputs) == 1 and not (targets % 1).any(),
        target_shape=(len(outputs),) if len(outputs) > 1 else (),
        class_names=classes,
        input_names=tuple(map(table.name, features)),
        target_names=tuple(map(table.name, outputs)),
        name_columns=tuple(
            NameColumn(place, names[k]) for place, k in enumerate(features) if k in names
        ),
        width=table.width,
        rounding=table.rounding,
        columns={
            "inputs": tuple(map(table.reference, features)),
            "target": tuple(map(table.reference, outputs)),
        },
        dropped=dropped,
        id_names=tuple(map(table.name, sorted(text_ids + numbered))),
        suspect=table.name(suspects[0]) if suspects else "",
    )


def _open_text(path: Path, settings: Table, training_file: Path | None) -> Delimited:
    """Find a file's separator and header. The names in `settings` help to recognize the header."""
    columns = *(settings.inputs or ()), *(settings.target or ())
    names = {simplified(name) for name in columns if isinstance(name, str)}

    def is_header(row: list[str]) -> bool:
        return bool(names) and names <= set(map(simplified, row))

    text = read_text(path)
    _refuse_other_text(path, text)
    table = Delimited(path, text, settings, 2, is_header)
    if training_file and names and names.isdisjoint(map(simplified, table.header)):
        raise InputError(
            f"{path} lacks the header of {training_file}, by which its columns are found. Put "
            "that line at its top."
        )
    return table


def _refuse_other_text(path: Path, text: bytes) -> None:
    """Name a format that is text but no table, for which the parser's remedies would mislead."""
    lines = (re.split(rb"[#%]", line)[0].strip() for line in text[: 2**16].split(b"\n"))
    first = [line for line in lines if line][:20]
    if first and first[0].lower().startswith(b"@relation"):
        raise InputError(f"{path} is an ARFF file. End its name with .arff.")
    # The last line may have been cut.
    rows = [line.rpartition(b" ")[0] or line for line in first]
    if b":" in b"".join(rows) and all(map(_LIBSVM_ROW.fullmatch, rows)):
        raise InputError(
            f"{path} is in the sparse format of libsvm. Read it with scikit-learn's "
            "load_svmlight_file, and give its arrays as data.x and data.y under kind: arrays."
        )


def _holds_classes(table: ColumnTable, position: int) -> bool:
    """Tell whether a target holds names. Declared classes such as 0 and 1 stay these numbers."""
    return table.holds_names(position) and {*kinds(list(table.declared_names(position)))} != {"n"}


def _begins_with_sizes(values: np.ndarray, width: int) -> bool:
    """Tell whether the first row holds the numbers of rows and columns, as in some collections."""
    return bool({*values[0, 1:2]} & {width - 1, width} and values[0, 0] == len(values) - 1 > 3)


def _holds_text_ids(table: ColumnTable, position: int) -> bool:
    """Tell whether a column is named as an id, and holds texts that mostly differ."""
    if not leaks.is_id_name(table.name(position)):
        return False
    fields = table.column(position)
    return "t" in kinds(fields) and leaks.mostly_differ(np.array(fields))


def _row_numbers(
    table: ColumnTable, columns: dict[int, np.ndarray], inputs: int, settings: Table
) -> tuple[list[int], list[int]]:
    """Return the columns that number the rows, and those that may just as well be measured.

    Only a name tells the two apart: a year or a dose can count up as an id does. `columns` are
    those of the table's `inputs` that hold numbers.
    """
    named = [
        k
        for k, column in columns.items()
        if leaks.is_id_name(table.name(k)) and leaks.identifies_rows(column)
    ]
    others = [k for k in columns if k not in named]
    # A table's only input is what the target is to be predicted from.
    has_several = inputs - len(named) > 1
    suspects = [k for k in others if has_several and leaks.looks_like_row_numbers(columns[k])]
    return (named + suspects, []) if settings.row_numbers == "drop" else (named, suspects)
