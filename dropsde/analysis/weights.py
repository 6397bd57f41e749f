"""The weights that the results hold."""

import numpy as np
import xarray as xr

from dropsde.models.base import Model
from dropsde.results.statistics import final
from dropsde.scenario.grid import Index


def positions(runs: xr.Dataset) -> xr.DataArray | None:
    """Flat weights, or their sketch, along `coordinate`. Padding counts as zero."""
    if "weights" in runs:
        flat = runs["weights"].stack(coordinate=("unit", "dim"), create_index=False)
        flat = flat.drop_vars(["unit", "dim"])
    elif "position" in runs:
        flat = runs["position"].drop_vars("coordinate")
    else:
        return None
    return flat.fillna(0).where(runs["loss"].notnull() & ~runs["diverged"])


def final_positions(runs: xr.Dataset) -> xr.DataArray | None:
    # The last snapshot is picked first: all of them may be most of the memory in use.
    return positions(runs.isel(snapshot=runs["time"].count("snapshot") - 1))


def length(vectors: xr.DataArray) -> xr.DataArray:
    return (vectors**2).sum("coordinate", skipna=False) ** 0.5


def final_weights(runs: xr.Dataset, at: Index, model: Model) -> np.ndarray | None:
    """One cell's last weights as (replica, parameter), if the results hold them whole."""
    cell = runs.isel(dict(zip(runs["diverged"].dims, at, strict=False)))
    if "dim" in model.extents and "weights" in cell:
        units = final(cell["weights"]).values[:, : model.width, : model.extents["dim"]]
        return units.reshape(len(units), -1)
    if "parameter" in model.extents and "parameters" in cell:
        return cell["parameters"].values[:, : model.size]
    if model.extents.get("coordinate") == model.size and "position" in cell:
        return final(cell["position"]).values[:, : model.size]
    return None
