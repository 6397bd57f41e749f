"""Upgrading a results.nc of format 1 in memory. The file itself is left as it is.

Format 1 had no checksum, and held absolute paths: in its scenario, and as the labels of a sweep
over files. It labelled a swept boolean with text, gave some axes names that are now taken, and did
not flag the predictions of analyses. Its releases also read tables differently; see
`upgraded_scenario` and `scaling_as_trained`.
"""

import copy
import mmap
import re
import struct
from typing import BinaryIO

import numpy as np
import xarray as xr

from dropsde.scenario import Scenario, yaml_text
from dropsde.scenario.loading import parse

# A sweep over data.path or noise.kind has an axis of the old name, which hid the variable.
_NOISE_CHECK_NAMES = {"path": "process_path", "noise_kind": "process_kind"}
# The attributes that 2cfe619 did not store, with values that say nothing.
_LATER_ATTRIBUTES = {"source": "", "jobs": "{}", "shapes": "[]"}


def has_whole_heaps(file: BinaryIO) -> bool:
    """Check the global heaps of a file that has no checksum. HDF5 hangs on zeros in them.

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
    # The first release is known by its lack of the attribute `source`.
    text = upgraded_scenario(results.attrs["scenario"], could_center="source" in results.attrs)
    results.attrs = _LATER_ATTRIBUTES | results.attrs | {"scenario": text}
    if "analysis" in results.children:
        for group in results["analysis"].children.values():
            group.dataset = _upgraded_finding(group.to_dataset(inherit=False))
    return _with_axes_of(parse(text, "the stored scenario", {}), results)


def upgraded_scenario(text: str, could_center: bool = True) -> str:
    """Return the text of a stored scenario with what its release did spelled out in today's keys.

    Those releases kept repeated rows, and took a column of row numbers as an input. The first did
    not centre the targets. This works on plain YAML, because today's schema need only read the
    outcome.
    """
    rows: dict[str, object] = {"repeats": "keep"}
    if not could_center:
        rows["center"] = False
    stored = yaml_text.Document(text, "the stored scenario").value
    upgraded = copy.deepcopy(stored)
    _add_data_keys(upgraded, {"arrays": rows, "table": rows | {"row_numbers": "keep"}})
    return text if upgraded == stored else yaml_text.write(upgraded)


def _add_data_keys(node: object, keys_by_kind: dict[str, dict[str, object]]) -> None:
    """Add missing keys wherever a kind of data is named: at the top, in a case or in a sweep."""
    if isinstance(node, list):
        for item in node:
            _add_data_keys(item, keys_by_kind)
    elif isinstance(node, dict):
        for item in node.values():
            _add_data_keys(item, keys_by_kind)
        for prefix in ("", "data."):
            for key, value in keys_by_kind.get(str(node.get(f"{prefix}kind")).lower(), {}).items():
                node.setdefault(prefix + key, value)


def _upgraded_finding(finding: xr.Dataset) -> xr.Dataset:
    if "path_step" in finding.dims:
        names = _NOISE_CHECK_NAMES.keys() & finding.data_vars.keys()
        finding = finding.rename({name: _NOISE_CHECK_NAMES[name] for name in names})
    # The crossover and the rate had no flags, so every prediction counted as within range.
    if "measured" in finding.data_vars and "flagged" not in finding.data_vars:
        finding = finding.assign(flagged=xr.zeros_like(finding["predicted"]))
    return finding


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


def is_usable_scaling(scaling: np.ndarray) -> bool:
    """Tell whether a stored `input_scaling`, (mean or deviation, column), serves as it is."""
    return not _is_rounding_error(scaling).any()


def scaling_as_trained(inputs: np.ndarray, stored: np.ndarray | None) -> np.ndarray:
    """Return the means and deviations that give a network the inputs on which it was trained.

    `inputs` are the raw training rows, (example, column). `stored` is the `input_scaling` of the
    results, if they have one. Like the result, it is (mean or deviation, column).

    The first release divided a constant column by the rounding error of its mean, and so trained on
    +1 or -1 there. That value is given back, without the division.
    """
    first, mean, spread = inputs[0], inputs.mean(0), inputs.std(0)
    if stored is None:
        stored = np.stack([mean, np.where(spread == 0, 1, spread)])
    scaling = stored[:, : len(first)]
    is_constant = _is_rounding_error(scaling) & (np.ptp(inputs, axis=0) == 0)
    unit = np.maximum(1, abs(first))
    return np.where(is_constant, [first - np.sign(first - mean) * unit, unit], scaling)


def _is_rounding_error(scaling: np.ndarray) -> np.ndarray:
    mean, spread = scaling
    return (spread < 1e-10 * abs(mean)) & (spread != 1)
