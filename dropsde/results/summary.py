"""One row per cell: means over the replicas with their intervals."""

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.results.statistics import final, healthy, interval, student_interval
from dropsde.results.tails import tail_mean
from dropsde.results.tree import baselines_of, headline_of, measurement_of


def summary(results: xr.DataTree) -> pd.DataFrame:
    """Return a table with a row for each cell, and three columns for each estimate.

    `loss_mean`, `loss_low` and `loss_high` are of the last snapshot, and `averaged_loss_mean` is a
    baseline's. The headline quantities also have `tail_loss_mean`, over the last half of the run,
    and `tail_loss_minus_averaged_mean`, a paired difference.
    """
    runs, baselines = results.to_dataset(), baselines_of(results)
    cells = runs["diverged"].isel(replica=0, drop=True)
    labels = np.meshgrid(*(cells[dim].values for dim in cells.dims), indexing="ij")
    columns = {str(dim): each.ravel() for dim, each in zip(cells.dims, labels, strict=True)}

    def add(name: str, values: xr.DataArray) -> None:
        columns.setdefault(name, values.variable.set_dims(dict(cells.sizes)).values.ravel())

    def add_interval(name: str, estimates: xr.Dataset) -> None:
        for part, values in estimates.items():
            add(f"{name}_{part}", values)

    add("time", runs["time"].max("snapshot"))
    for prefix, group in {"": runs, **{f"{k}_": v for k, v in baselines.items()}}.items():
        scalars = [str(name) for name, each in group.items() if each.dims[-1] == "snapshot"]
        ends = final(group[[*scalars, "diverged"]])
        add(f"{prefix}replicas", healthy(ends, "loss").count("replica"))
        add(f"{prefix}diverged", group["diverged"].sum("replica"))
        for name in scalars:
            add_interval(prefix + name, interval(healthy(ends, name)))
    for name in headline_of(results):
        tail = tail_mean(runs, name)
        add_interval(f"tail_{name}", interval(tail, measurement_of(results, name).log_scale))
    for name, estimates in paired_differences(results).items():
        add_interval(f"tail_{name}", estimates)
    return pd.DataFrame(columns)


def paired_differences(results: xr.DataTree) -> dict[str, xr.Dataset]:
    """Return the headline quantities less each baseline's, by names like loss_minus_averaged."""
    runs, baselines = results.to_dataset(), baselines_of(results)
    return {
        f"{name}_minus_{role}": student_interval(tail_mean(runs, name) - tail_mean(baseline, name))
        for name in headline_of(results)
        for role, baseline in baselines.items()
        if name in baseline
    }


def as_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a label that begins like a formula, so those get an apostrophe."""
    table = table.copy()
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].str.replace(r"^(?=\s*[=+\-@])", "'", regex=True)
    return table.to_csv(index=False, float_format="%.8g", lineterminator="\n")
