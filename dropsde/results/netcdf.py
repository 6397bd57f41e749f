"""Reading and writing results.nc, a netCDF-4 file that holds a checksum of its own bytes."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import h5netcdf
import h5py
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore

from dropsde.errors import InputError
from dropsde.files import CHECKSUM_LENGTH, checksum_of, uninterrupted
from dropsde.migrate.results import from_format_1, has_whole_heaps
from dropsde.results import FORMAT_VERSION
from dropsde.scenario.paths import anchored_at, relative_to

RESULTS_FILE = "results.nc"
_LARGE_BYTES, _CHUNK_BYTES = 2**25, 2**20
# The first attribute is this mark and a checksum of all other bytes of the file. HDF5 checks no
# values itself, and can hang on a damaged structure, so the file is checked before HDF5 reads it.
_CHECKSUM, _MARK = "checksum", "dropsde-sha256:"


class DamagedResultsError(InputError):
    """A results.nc that is not as it was written."""


def open_results(folder: str | os.PathLike[str]) -> xr.DataTree:
    """Return the results that are stored in a folder, or in a file results.nc.

    They are read into memory, so no file stays open. The root of the tree holds the noisy runs, and
    each baseline is a child.
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder) / RESULTS_FILE
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder that `dropsde run` has finished.")
    with opened(path, "Run the scenario again, which rebuilds it.") as results:
        # DataTree.load would skip a variable that is named like a group, as `predicted` is.
        return xr.DataTree.from_dict(
            {name: group.load() for name, group in results.to_dict().items()}
        )


def as_results(results: xr.DataTree | str | os.PathLike[str]) -> xr.DataTree:
    """Return the whole tree of results, given that tree or the folder that holds it."""
    if not isinstance(results, xr.DataTree):
        return open_results(results)
    if "scenario" not in results.attrs:
        raise InputError("Give the whole tree that `run` returned, and not one of its groups.")
    return results


def stored_attributes(path: Path, remedy: str) -> dict[str, str]:
    """Return the attributes that tell which run a file holds, without reading its arrays.

    `scenario` has absolute paths and today's keys. `as_written` is its text as it is stored.
    """
    with opened(path, remedy) as results:
        names = "scenario", "cell_keys", "source"
        as_written = results.encoding["scenario"]
        return {name: results.attrs[name] for name in names} | {"as_written": as_written}


@contextmanager
def opened(path: Path, remedy: str) -> Iterator[xr.DataTree]:
    """Check a file, and open it lazily: in today's format, and with absolute paths.

    `remedy` ends the error for a damaged file. HDF5 gets a file object, on which it takes no lock,
    because some file systems have none to give.
    """
    with path.open("rb") as file, uninterrupted():
        checksum = _checksum_in(file)
        if checksum and not checksum.matches:
            _refuse(path, remedy)
        try:
            # The attribute's name lies apart from its value, and may have outlasted it.
            if not checksum and (_CHECKSUM in attribute_names(file) or not has_whole_heaps(file)):
                _refuse(path, remedy)
            file.seek(0)
            with xr.open_datatree(file, engine="h5netcdf") as results:
                results.attrs.pop(_CHECKSUM, None)
                yield _up_to_date(results, path)
        except InputError:
            raise
        # In a file without a checksum, damage can make the libraries raise anything.
        except Exception as error:
            if checksum or isinstance(error, MemoryError):
                raise
            _refuse(path, remedy)


def _up_to_date(results: xr.DataTree, path: Path) -> xr.DataTree:
    """Upgrade freshly opened results to today's format, and make their paths absolute."""
    version, as_written = results.attrs["format_version"], results.attrs["scenario"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this dropsde reads up to "
            f"{FORMAT_VERSION}. Upgrade dropsde."
        )
    try:
        if version == 1:
            results = from_format_1(results)
        else:
            results.attrs["scenario"] = anchored_at(path.resolve().parent, as_written)
    except InputError as error:
        raise DamagedResultsError(f"{path} is damaged. In {error}") from None
    results.attrs["format_version"] = FORMAT_VERSION
    results.encoding["scenario"] = as_written
    return results


def _refuse(path: Path, remedy: str) -> NoReturn:
    """Raise the error for a file that fails its checks."""
    if _is_being_written(path):
        raise InputError(f"{path} is open for writing in another program. Close it there.")
    problem = "is damaged, or was written or changed by another program."
    raise DamagedResultsError(f"{path} {problem} {remedy}") from None


def _is_being_written(path: Path) -> bool:
    """Tell whether another program holds HDF5's lock, which is the first thing that HDF5 tries."""
    try:
        h5py.File(path, "r").close()
    except Exception as error:
        return isinstance(error, BlockingIOError)
    return False


def attribute_names(file: BinaryIO) -> list[str]:
    """Return the names of an HDF5 file's attributes, without reading their values."""
    with uninterrupted(), h5py.File(file, "r") as root:
        return list(root.attrs)


def has_checksum(path: Path) -> bool:
    """Tell whether a file has dropsde's checksum in it, be that right or wrong."""
    with path.open("rb") as file:
        return _MARK.encode() in file.read(_CHUNK_BYTES)


class _Checksum(NamedTuple):
    """Where a file holds its checksum, what should stand there, and whether it does."""

    position: int
    computed: bytes
    matches: bool


def _checksum_in(file: BinaryIO) -> _Checksum | None:
    """Compute a file's checksum, or return None if the file does not hold one."""
    head = file.read(_CHUNK_BYTES)
    if (start := head.find(_MARK.encode())) < 0:
        return None
    start, end = start + len(_MARK), start + len(_MARK) + CHECKSUM_LENGTH
    rest = iter(partial(file.read, _CHUNK_BYTES), b"")
    computed = checksum_of(chain([head[:start], head[end:]], rest)).encode()
    return _Checksum(start, computed, computed == head[start:end])


@uninterrupted()
def write_netcdf(results: xr.DataTree, path: Path) -> None:
    """Write results with their checksum, and with paths that are relative to the file's folder."""
    with _LateFailingFile(path, "w+") as file, h5netcdf.File(file, "w") as root:
        for node in results.subtree:
            # Each group carries its coordinates, so that it also opens alone.
            group = node.to_dataset()
            if node.is_root:
                scenario = relative_to(path.parent, group.attrs["scenario"])
                blank = {_CHECKSUM: _MARK + "0" * CHECKSUM_LENGTH}
                group.attrs = blank | group.attrs | {"scenario": scenario}
            # xarray would copy a baseline's repeats out in full, so large ones go slab by slab.
            large = [key for key, array in group.data_vars.items() if array.nbytes > _LARGE_BYTES]
            # Beside a Dask client, xarray's own lock would send the open file to the scheduler.
            store = H5NetCDFStore(root, node.path, "w", lock=threading.Lock())
            group.drop_vars(large).dump_to_store(store)
            for key in large:
                _write_in_slabs(store.ds, group[key])
    with path.open("r+b") as written:
        checksum = _checksum_in(written)
        assert checksum
        written.seek(checksum.position)
        written.write(checksum.computed)


def _write_in_slabs(group: h5netcdf.Group, variable: xr.DataArray) -> None:
    """Write a variable one cell of the sweep at a time, so that it is never copied whole."""
    target = group.create_variable(variable.name, variable.dims, variable.dtype, fillvalue=np.nan)
    further = " ".join(str(name) for name in variable.coords if name not in variable.dims)
    target.attrs.update(variable.attrs | ({"coordinates": further} if further else {}))
    for at in np.ndindex(variable.shape[: variable.get_axis_num("replica")]):
        target[(*at, ...)] = variable.values[at]


class _LateFailingFile(io.FileIO):
    """A file that raises the error of a failed write only when it is closed.

    HDF5 crashes Python if it is told of a full disk in the middle of a write.
    """

    _failure: OSError | None = None

    def write(self, content: Any) -> int:
        remaining = memoryview(content).cast("B")
        size = len(remaining)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = error
            return size or 0

    def __exit__(self, *raised: Any) -> None:
        self.close()
        if self._failure:
            raise self._failure
