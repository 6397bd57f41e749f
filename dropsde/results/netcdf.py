"""Reading and writing results.nc."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray as xr

from dropsde.errors import InputError
from dropsde.files import uninterrupted
from dropsde.results import FORMAT_VERSION
from dropsde.results.notebook import Results

RESULTS_FILE = "results.nc"
_LARGE_BYTES = 2**25


def open_results(folder: str | os.PathLike[str]) -> xr.DataTree:
    """The results stored in `folder`, read into memory so that no file stays open."""
    path = Path(folder) if Path(folder).is_file() else Path(folder) / RESULTS_FILE
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder that `dropsde run` has finished.")
    with opened(path, "Run the scenario again with --overwrite.") as results:
        return Results.from_dict(results.load().to_dict())


def as_results(given: xr.DataTree | str | os.PathLike[str]) -> xr.DataTree:
    if not isinstance(given, xr.DataTree):
        return open_results(given)
    if "scenario" not in given.attrs:
        raise InputError("Give the whole tree that `run` returned, and not one of its groups.")
    return given


def stored_attributes(path: Path, remedy: str) -> dict[str, str]:
    """Return what the file says of its run, without reading any values."""
    with opened(path, remedy) as results:
        names = ("scenario", "cell_keys", *{"source"} & results.attrs.keys())
        return {name: results.attrs[name] for name in names}


@contextmanager
def opened(path: Path, remedy: str) -> Iterator[xr.DataTree]:
    try:
        with xr.open_datatree(path, engine="h5netcdf") as results:
            if (found := results.attrs["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {found}, and this dropsde reads up to "
                    f"{FORMAT_VERSION}. Upgrade dropsde."
                )
            yield results
    except InputError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError):
        raise InputError(f"{path} is damaged, or is not dropsde's. {remedy}") from None


@uninterrupted()
def write_netcdf(results: xr.DataTree, path: Path) -> None:
    # Each group carries its coordinates, so that it also opens alone.
    for node in results.subtree:
        group = node.to_dataset()
        # xarray would copy a baseline's repeats out in full, so large ones go slab by slab.
        large = [key for key, each in group.data_vars.items() if each.nbytes > _LARGE_BYTES]
        with _LateFailingFile(path, "w+" if node.is_root else "r+") as file:
            mode: Any = "w" if node.is_root else "a"
            group.drop_vars(large).to_netcdf(file, mode, group=node.path, engine="h5netcdf")
        for key in large:
            with _LateFailingFile(path, "r+") as file, h5netcdf.File(file, "a") as root:
                _write_in_slabs(root if node.is_root else root[node.path], group[key])


def _write_in_slabs(group: h5netcdf.Group, variable: xr.DataArray) -> None:
    target = group.create_variable(variable.name, variable.dims, variable.dtype, fillvalue=np.nan)
    target.attrs.update(
        variable.attrs | ({"coordinates": "time"} if "time" in variable.coords else {})
    )
    for at in np.ndindex(variable.shape[: variable.get_axis_num("replica")]):
        target[(*at, ...)] = variable.values[at]


class _LateFailingFile(io.FileIO):
    """Holds a failed write back until it is closed. Told of a full disk, HDF5 crashes Python."""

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
