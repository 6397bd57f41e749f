"""The table of summary.csv: one row for each cell, with means over the replicas and intervals."""

import pandas as pd
import xarray as xr

from dropsde.results.statistics import final, healthy, interval, student_interval
from dropsde.results.tails import run_ends, tail_mean, tail_start
from dropsde.results.tree import (
    baselines_of,
    flagged,
    headline_of,
    label_columns,
    mean_of,
    measurement_of,
)


def summary(results: xr.DataTree) -> pd.DataFrame:
    """Return a table with a row for each cell, and three columns for each estimate.

    `loss_mean`, `loss_low` and `loss_high` are of the last snapshot, and `averaged_loss_mean` is a
    baseline's. The headline quantities also have `tail_loss_mean`, over the end of the run from
    the time `tail_from`, and `tail_loss_minus_averaged_mean`, a paired difference. `replicas`
    counts those in the means, and `predicted_flagged` is 1 outside the range of that theory.
    """
    runs, baselines = results.to_dataset(), baselines_of(results)
    cells = runs["diverged"].isel(replica=0, drop=True)
    columns = label_columns(results)

    def add(name: str, values: xr.DataArray | xr.Variable) -> None:
        on_cells = xr.DataArray(values).variable.set_dims(dict(cells.sizes))
        columns.setdefault(name, on_cells.values.ravel())

    def add_interval(name: str, estimates: xr.Dataset) -> None:
        for part, values in estimates.items():
            add(f"{name}_{part}", values)

    add("time", runs["time"].max("snapshot"))
    groups = {"": runs} | {f"{role}_": baseline for role, baseline in baselines.items()}
    for prefix, group in groups.items():
        scalars = [str(name) for name, array in group.items() if array.dims[-1] == "snapshot"]
        ends = final(group[[*scalars, "diverged"]])
        add(f"{prefix}replicas", healthy(ends, "loss").count("replica"))
        add(f"{prefix}diverged", group["diverged"].sum("replica"))
        if "flagged" in group:
            add(f"{prefix}flagged", flagged(group).astype(int))
        for name in scalars:
            limits = measurement_of(results, name).limits
            add_interval(prefix + name, interval(healthy(ends, name), limits=limits))
    start, (first, last) = tail_start(results), run_ends(runs)
    add("tail_from", first + start * (last - first))
    for name in headline_of(results):
        add_interval(f"tail_{name}", mean_of(results, name, tail_mean(runs, name, start)))
    for name in headline_of(results):
        for role, baseline in baselines.items():
            if name in baseline:
                paired = tail_mean(runs, name, start) - tail_mean(baseline, name, start)
                add_interval(f"tail_{name}_minus_{role}", student_interval(paired))
    return pd.DataFrame(columns)


def as_csv(table: pd.DataFrame) -> str:
    """Return a table as CSV text.

    A spreadsheet would run a label that begins like a formula, so those get an apostrophe.
    """
    table = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].str.replace(r"^(?=\s*[=+\-@])", "'", regex=True)
    return table.to_csv(index=False, float_format="%.8g", lineterminator="\n")
