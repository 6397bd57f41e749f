"""Paired differences between the noisy runs and a baseline.

A replica has the same initial weights and data in both. Subtracting replica by replica removes
what these contribute, so the difference is known far better than either mean.
"""

from collections.abc import Iterable

import xarray as xr

from dropsde.errors import InputError, suggest
from dropsde.results.tree import baselines_of, scenario_of


def baseline_with(results: xr.DataTree, role: str, names: Iterable[str]) -> xr.Dataset:
    """Return the baseline that a user named, or raise an error if it lacks one of the variables."""
    baselines = baselines_of(results)
    if role not in baselines:
        if role in scenario_of(results).baselines:
            raise InputError(f"The baseline {role} has no values. The run's verdicts say why.")
        remedy = (
            suggest(role, baselines) if baselines else "List one under baselines, and run again."
        )
        raise InputError(f"The results have no baseline '{role}'. {remedy}")
    for name in names:
        if name not in baselines[role] or baselines[role][name].isnull().all():
            others = [other for other in baselines if other != role and name in baselines[other]]
            remedy = f"Choose from: {', '.join(others)}." if others else "Choose another variable."
            raise InputError(f"The baseline {role} has no {name}. {remedy}")
    return baselines[role]


def difference(values: xr.DataArray, baseline: xr.DataArray) -> xr.DataArray:
    """Subtract a baseline's values path by path. A path that either side lacks becomes NaN."""
    return 1.0 * values - baseline.variable  # NumPy subtracts no truth values.
