"""Reading the data files that are not text tables: NumPy's, MATLAB's, ARFF and Parquet.

Each reader returns either a table of typed columns, or `Rows` for a file of named arrays. Sizes are
checked before the values are read, and nothing in a file is ever run as code.
"""

import html
import math
import pickle
import re
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from dropsde.data.columns import TypedTable
from dropsde.data.rows import Rows, dense, rows_of
from dropsde.data.source import read_text, refuse_if_huge
from dropsde.errors import InputError
from dropsde.files import is_whole_zip
from dropsde.scenario.data import Table

# One damaged byte can crash scipy's reader of MATLAB files, so it gets a process of its own. What
# comes back is that process's pickle of the arrays, and no pickle from the file.
_LOAD_MAT = """
import pickle, sys, scipy.io
arrays = scipy.io.loadmat(sys.argv[1], variable_names=sys.argv[2:], squeeze_me=True)
pickle.dump(arrays, sys.stdout.buffer)
"""
# One field of an ARFF row, in single quotation marks, in double ones or in none, and its end.
_ARFF_FIELD = re.compile(r"""(?:'([^']*)'|"([^"]*)"|([^,\t]*))\s*(?:,\s*|(?<=\t)|$)""")


def read_npz(path: Path, settings: Table) -> Rows:
    """Read the arrays that the scenario names, by default x and y."""
    with (
        _unreadable(path, "is damaged, or holds more than numbers. Save it with numpy.savez."),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file, allow_pickle=False) as archive,
    ):
        members = archive.zip.infolist() if archive.zip else []
        refuse_if_huge(path, sum(member.file_size for member in members))
        if not is_whole_zip(file):
            raise BadZipFile
        if {"format", "shape", "data"} <= {*archive.files} and not settings.inputs:
            raise InputError(
                f"{path} holds one sparse matrix. Read it with scipy.sparse.load_npz, and give it "
                "as data.x under kind: arrays."
            )
        sides = _chosen_arrays(path, archive.files, settings)
        inputs, targets = (_side_by_side([archive[name] for name in names]) for names in sides)
    return rows_of(inputs, targets, str(path))


def read_npy(path: Path, settings: Table) -> TypedTable:
    """Read one matrix, or one array of records, as a table."""
    with _unreadable(path, "is damaged, or holds more than numbers. Save it with numpy.save."):
        # A map reads no values yet, and cannot hold pickled objects.
        mapped = np.lib.format.open_memmap(path, "r")
        refuse_if_huge(path, max(mapped.nbytes, 8 * mapped.size))
        if mapped.offset + mapped.nbytes != path.stat().st_size:
            raise ValueError
        array = np.array(mapped, mapped.dtype.newbyteorder("="))
        if array.dtype.names and array.ndim == 1:
            return TypedTable(path, _text_as_categories(pd.DataFrame(array)), settings)
    return _matrix_as_table(path, array, settings)


def read_mat(path: Path, settings: Table) -> TypedTable | Rows:
    """Read the variables that the scenario names, by default x and y, or else the only matrix."""
    from scipy.io import matlab

    with _unreadable(path, "is damaged, or is no MATLAB file. Save it again with save -v7."):
        if matlab.matfile_version(str(path))[0] > 1:
            raise InputError(f"{path} is in MATLAB's format 7.3. Save it again with save -v7.")
        variables = {name: (shape, kind) for name, shape, kind in matlab.whosmat(str(path))}
        is_one_table = len(variables) == 1
        sides = [list(variables)] if is_one_table else _chosen_arrays(path, variables, settings)
        wanted = [name for names in sides for name in names]
        for name in wanted:
            shape, kind = variables[name]
            if kind in ("struct", "object", "function", "opaque", "unknown"):
                problem = f"{name} is a MATLAB {kind}, and no matrix."
                raise InputError(f"{path}: {problem} Save the inputs as x and the targets as y.")
            refuse_if_huge(path, path.stat().st_size if kind == "sparse" else 8 * math.prod(shape))
        command = [sys.executable, "-P", "-c", _LOAD_MAT, str(path), *wanted]
        loaded = pickle.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        arrays = {name: _from_matlab(loaded[name], variables[name][1], path) for name in wanted}
    if is_one_table:
        return _matrix_as_table(path, arrays[wanted[0]], settings)
    for key in ("missing", "row_numbers"):
        if getattr(settings, key) == "drop":
            raise InputError(f"{path} holds whole arrays, and not columns. Remove data.{key}.")
    with _unreadable(path, "has variables of different lengths. Give each a row per example."):
        inputs, targets = (_side_by_side([arrays[name] for name in names]) for names in sides)
    rows = rows_of(inputs, targets, str(path))
    # MATLAB keeps the numbers of classes as doubles too.
    return replace(rows, integer_targets=not (rows.target_shape or (rows.targets % 1).any()))


def read_arff(path: Path, settings: Table) -> TypedTable:
    """Read Weka's format, whose nominal attributes become categories."""
    from scipy.io import arff

    # scipy takes only ASCII names, so other letters pass through it as HTML's entities.
    text = read_text(path).decode().replace("&", "&amp;").encode("ascii", "xmlcharrefreplace")
    lines = _ArffLines(text.decode().splitlines())
    try:
        records, attributes = arff.loadarff(lines)
    except NotImplementedError:
        problem = "has an attribute of the type string. List its values in braces, or remove it."
        raise InputError(f"{path} {problem}") from None
    except Exception as error:  # scipy raises whatever its parsing runs into.
        if not lines.in_data:
            problem = "its header is not that of an ARFF file. Mend it, or save the table as CSV."
        elif lines.current.startswith("{"):
            problem = "this is sparse ARFF. Save it with every value, or as CSV."
        else:
            problem = f"this row does not fit the attributes ({str(error)[:60]}). Mend it."
        raise InputError(f"{path}, line {lines.number or 1}: {problem}") from None
    columns, nominal = {}, set()
    for stored_name in attributes:
        name, (kind, values) = html.unescape(stored_name).strip('"'), attributes[stored_name]
        if kind == "nominal":
            declared = list(dict.fromkeys(values))
            codes = pd.Index(declared).get_indexer(records[stored_name].astype(str))
            columns[name] = pd.Categorical.from_codes(codes, list(map(html.unescape, declared)))
            nominal.add(name)
        else:
            columns[name] = records[stored_name].astype(object if kind == "date" else None)
    return TypedTable(path, pd.DataFrame(columns), settings, nominal=nominal)


def read_parquet(path: Path, settings: Table) -> TypedTable:
    """Read a Parquet file with pyarrow. An index that pandas stored in it is no column."""
    try:
        from pyarrow import parquet, types
    except ImportError:
        raise InputError(f"{path} is a Parquet file. To read it: pip install pyarrow") from None

    with _unreadable(path, "is damaged, or is no Parquet file. Get it again."):
        about = parquet.read_metadata(path)
        groups = [about.row_group(k) for k in range(about.num_row_groups)]
        chunks = [group.column(k) for group in groups for k in range(group.num_columns)]
        sizes = (max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        refuse_if_huge(path, sum(sizes))
        fields = about.schema.to_arrow_schema()
        # As categories, a text that many rows share is held in memory once.
        texts = [field.name for field in fields if "string" in str(field.type).partition("<")[0]]
        frame = pd.read_parquet(
            path, "pyarrow", read_dictionary=texts, page_checksum_verification=True
        )
        frame = _text_as_categories(frame)
    nominal = {field.name for field in fields if types.is_dictionary(field.type)}
    return TypedTable(path, frame, settings, nominal=nominal)


# By the names in `scenario.data.FORMATS`.
READERS: dict[str, Callable[[Path, Table], TypedTable | Rows]] = {
    "npz": read_npz,
    "npy": read_npy,
    "mat": read_mat,
    "arff": read_arff,
    "parquet": read_parquet,
}


class _ArffLines(Iterator[str]):
    """An ARFF file for scipy to read, which knows the line that it has reached.

    scipy expects each row to be quoted and spaced as the first is, so all rows are written alike. A
    row with too many fields is refused, since scipy would drop the last ones in silence.
    """

    # scipy takes anything without this attribute for the name of a file.
    read = None

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines, self._width = iter(lines), 0
        self.number, self.current, self.in_data = 0, "", False

    def __next__(self) -> str:
        self.current = line = next(self._lines).strip()
        self.number += 1
        if not self.in_data:
            self._width += line.lower().startswith("@attribute")
            self.in_data = line.lower().startswith("@data")
        elif line and not line.startswith("%"):
            fields = ["".join(forms).strip() for forms in _ARFF_FIELD.findall(line)]
            if any(fields[self._width :]):
                raise ValueError(f"it has more than {self._width} fields")
            line = ",".join('"' + field.replace('"', '""') + '"' for field in fields)
        return line + "\n"


@contextmanager
def _unreadable(path: Path, problem: str) -> Iterator[None]:
    """Turn whatever a library raises for a damaged file into one short error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception:
        raise InputError(f"{path} {problem}") from None


def _chosen_arrays(path: Path, stored: Iterable[str], settings: Table) -> list[list[str]]:
    """Return the file's names of the inputs' arrays and of the targets', in any letter case."""
    stored = list(stored)
    spellings = {name.lower(): name for name in stored} | {name: name for name in stored}
    sides = []
    for key, default in {"inputs": "x", "target": "y"}.items():
        names = [str(name) for name in getattr(settings, key) or [default]]
        if missing := [name for name in names if name.lower() not in spellings]:
            problem = f"has no array '{missing[0]}', only {', '.join(stored)[:200] or 'none'}."
            raise InputError(f"{path} {problem} Name one in data.{key}.")
        sides.append([spellings.get(name) or spellings[name.lower()] for name in names])
    return sides


def _side_by_side(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.column_stack(arrays)


def _from_matlab(value: Any, kind: str, path: Path) -> np.ndarray:
    """Return a variable as an array of its MATLAB class, which the file may store more tightly."""
    if hasattr(value, "check_format"):
        value.check_format()  # Damaged indices would be written outside the dense matrix.
        matrix = dense(value, str(path))
        return matrix.ravel() if 1 in matrix.shape else matrix
    array = np.asarray(value, order="C")
    if kind == "char":
        return np.strings.strip(array)
    if array.dtype.kind in "iu" and kind in ("double", "single", "logical"):
        return array.astype(bool if kind == "logical" else kind)
    return array


def _matrix_as_table(path: Path, array: np.ndarray, settings: Table) -> TypedTable:
    if array.ndim != 2 or array.dtype.kind not in "biufU":
        raise InputError(
            f"{path} holds one array of {array.dtype} with the shape {array.shape}. Give a matrix "
            "of numbers with a row for each example, or a file with the two arrays x and y."
        )
    return TypedTable(path, _text_as_categories(pd.DataFrame(array)), settings, has_header=False)


def _text_as_categories(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each column of text the type in which a `TypedTable` looks for names."""
    for name, dtype in frame.dtypes.items():
        if dtype.kind in "OS":
            holds = pd.api.types.infer_dtype(frame[name])
            if holds in ("string", "bytes"):
                texts = frame[name] if holds == "string" else frame[name].map(bytes.decode)
                frame[name] = texts.astype("category")
    return frame
