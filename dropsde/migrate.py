"""All that knows an older format of the results. They are brought up to date as they are opened.

Format 1 had no checksum, and held absolute paths: in its scenario, and as the labels of a sweep
over files. Its first release, which stored no attribute `source`, did not centre a table's targets
and took a column of row numbers as an input.
"""

import mmap
import re
import struct
from typing import BinaryIO

import xarray as xr

from dropsde.scenario import Scenario
from dropsde.scenario.data import RowData, Table
from dropsde.scenario.loading import parse
from dropsde.scenario.paths import names_file


def has_whole_heaps(file: BinaryIO) -> bool:
    """Check the one part of a file without a checksum on which HDF5 hangs if it holds zeros.

    A global heap holds the file's texts. It is a chain of objects, each with its number and size,
    and only the free space at its end has the number 0.
    """
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for start in [match.start() for match in re.finditer(rb"GCOL\x01\0\0\0", content)]:
            at, end = start + 16, start + struct.unpack_from("<Q", content, start + 8)[0]
            while at + 16 <= end:
                number, size = struct.unpack_from("<H6xQ", content, at)
                if not number and at + size != end:
                    return False
                at += 16 + -(-size // 8) * 8 if number else size
    return True


def from_format_1(results: xr.DataTree) -> xr.DataTree:
    """Return results of format 1 as format 2 has them in memory."""
    scenario = parse(results.attrs["scenario"], "the stored scenario", {})
    if "source" not in results.attrs and (changes := _first_defaults(scenario)):
        results.attrs["scenario"] = scenario.override(changes).to_yaml()
    labels = {
        axis.name: list(axis.labels)
        for axis in scenario.axes
        if names_file(axis.key, axis.labels[0])
    }
    if not labels:
        return results
    groups = {
        path: group.assign_coords({name: labels[name] for name in labels.keys() & group.dims})
        for path, group in results.to_dict().items()
    }
    return xr.DataTree.from_dict(groups)


def _first_defaults(scenario: Scenario) -> dict[str, object]:
    """Return the overrides that spell out what the first release did with tables and arrays."""
    changes: dict[str, object] = {}
    for at, cell in scenario.cells.items():
        labels = {axis.key: axis.labels[k] for axis, k in zip(scenario.axes, at, strict=True)}
        block = f"cases.{labels['cases']}.data" if "cases" in labels else "data"
        if isinstance(cell.data, RowData):
            changes[f"{block}.repeats"] = "keep"
            if cell.data.center:
                changes[f"{block}.center"] = False
        if isinstance(cell.data, Table):
            changes[f"{block}.row_numbers"] = "keep"
    return changes
