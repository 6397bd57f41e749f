"""All that knows an older format of the results. They are brought up to date as they are opened.

Format 1 had no checksum, and held absolute paths: in its scenario, and as the labels of a sweep
over files. It labelled a swept boolean with text, and gave some axes names that are now taken.
Its first release, which stored no attribute `source`, did not centre a table's targets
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

# A sweep over data.path or noise.kind has an axis of the former name, which hid the variable.
_NOISE_CHECK_NAMES = {"path": "process_path", "noise_kind": "process_kind"}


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
    for group in results["analysis"].children.values() if "analysis" in results.children else ():
        if "path_step" in group.dims:
            names = _NOISE_CHECK_NAMES.keys() & group.data_vars.keys()
            stored = group.to_dataset(inherit=False)
            group.dataset = stored.rename({name: _NOISE_CHECK_NAMES[name] for name in names})
        # The crossover and the rate had no flags, so every prediction counted as within range.
        if "measured" in group.data_vars and "flagged" not in group.data_vars:
            group["flagged"] = xr.zeros_like(group.dataset["predicted"])
    return _with_axes_of(scenario, results)


def _with_axes_of(scenario: Scenario, results: xr.DataTree) -> xr.DataTree:
    """Give the sweep's dimensions, which stand first and in order, today's names and labels."""
    stored_axes = zip(results.dataset["diverged"].dims, scenario.axes, strict=False)
    outdated = {
        dim: axis
        for dim, axis in stored_axes
        if (dim, results.dataset[dim].values.tolist()) != (axis.name, list(axis.labels))
    }
    if not outdated:
        return results
    groups = results.to_dict()
    for path, group in groups.items():
        axes = {dim: axis for dim, axis in outdated.items() if dim in group.dims}
        relabelled = group.assign_coords({dim: list(axis.labels) for dim, axis in axes.items()})
        groups[path] = relabelled.rename({dim: axis.name for dim, axis in axes.items()})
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
