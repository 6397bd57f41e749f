"""The closing table and the verdicts."""

import math

import pandas as pd
import xarray as xr

from dropsde.results.summary import summary
from dropsde.results.tree import headline_of, scenario_of, verdicts_of

MAX_ROWS = 40


def closing_text(results: xr.DataTree) -> str:
    table = summary(results)
    columns = {axis.name: table[axis.name].map(_label) for axis in scenario_of(results).axes}
    for name in headline_of(results)[:4]:
        estimates = table[[f"{name}_mean", f"{name}_low", f"{name}_high"]]
        columns[name] = pd.Series([_with_error(*row) for row in estimates.to_numpy()])
    if table["diverged"].any():
        columns["diverged"] = table["diverged"]
    lines = [
        "Final values: the mean over replicas +- half its 95% interval",
        pd.DataFrame(columns).head(MAX_ROWS).to_string(index=False, col_space=7),
    ]
    if len(table) > MAX_ROWS:
        lines.append(f"... and {len(table) - MAX_ROWS} more cells")
    verdicts = [f"{each.mark:<9}{each.title}: {each.text}" for each in verdicts_of(results)]
    return "\n".join([*lines, "", *verdicts] if verdicts else lines)


def _label(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _with_error(mean: float, low: float, high: float) -> str:
    if math.isnan(mean):
        return "-"
    return f"{mean:.4g}" if math.isnan(low) else f"  {mean:.4g} +- {(high - low) / 2:<7.2g}"
