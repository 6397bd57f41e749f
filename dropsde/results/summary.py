"""One row per cell: final values, as means over replicas with their intervals."""

import pandas as pd
import xarray as xr

from dropsde.results.statistics import final, healthy, interval
from dropsde.results.tree import baselines_of


def summary(results: xr.DataTree) -> pd.DataFrame:
    """Columns are `loss_mean`, `loss_low`, `loss_high`, and `averaged_loss_mean` for a baseline."""
    runs = results.to_dataset()
    axes = [str(dim) for dim in runs["diverged"].dims[:-1]]
    columns = {"time": runs["time"].max("snapshot")}
    for prefix, group in {
        "": runs,
        **{f"{k}_": v for k, v in baselines_of(results).items()},
    }.items():
        columns[f"{prefix}replicas"] = final(healthy(group, "loss")).count("replica")
        columns[f"{prefix}diverged"] = group["diverged"].sum("replica")
        for name, variable in group.data_vars.items():
            if variable.dims[-1] == "snapshot":
                estimates = interval(final(healthy(group, str(name))))
                columns |= {f"{prefix}{name}_{part}": each for part, each in estimates.items()}
    table = xr.Dataset(
        {name: each.drop_vars("time", errors="ignore") for name, each in columns.items()}
    )
    if not axes:
        return table.expand_dims("cell").to_dataframe().reset_index(drop=True)
    return table.to_dataframe(dim_order=axes).reset_index()


def as_csv(table: pd.DataFrame) -> str:
    """A spreadsheet would run a label that begins like a formula, so those get an apostrophe."""
    table = table.copy()
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].str.replace(r"^(?=\s*[=+\-@])", "'", regex=True)
    return table.to_csv(index=False, float_format="%.8g", lineterminator="\n")
