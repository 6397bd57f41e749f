"""The weights that the results hold."""

import math

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dropsde.engines.batch import stored_name
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors, initial_buffers
from dropsde.results import NOISY
from dropsde.results.cells import EXAMINED_REPLICAS, Arrays, CellStore, is_model_state
from dropsde.results.statistics import final
from dropsde.runner.job import Footprint
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.sweep import Index


def positions(runs: xr.Dataset, scenario: Scenario) -> xr.DataArray | None:
    """Return flat weights, or their sketch, along `coordinate`. Padding counts as zero."""
    names = [cell.model.path_variable for cell in scenario.cells.values()]
    if (name := next(filter(runs.__contains__, names), None)) is None:
        return None
    own = [dim for dim in runs[name].dims if dim not in runs["loss"].dims]
    flat = runs[name].drop_vars(own).stack(flat=own, create_index=False).rename(flat="coordinate")
    return flat.fillna(0).where(runs["loss"].notnull() & ~runs["diverged"])


def final_positions(runs: xr.Dataset, scenario: Scenario) -> xr.DataArray | None:
    # The last snapshot is picked first: all of them may be most of the memory in use.
    return positions(runs.isel(snapshot=runs["time"].count("snapshot") - 1), scenario)


def length(vectors: xr.DataArray) -> xr.DataArray:
    return (vectors**2).sum("coordinate", skipna=False) ** 0.5


def _stored(runs: xr.Dataset, at: Index, name: str, footprint: Footprint) -> np.ndarray | None:
    """Return one cell's last values of a variable, flat and without padding, by replica."""
    dims = footprint.measurements[name].dims if name in footprint.measurements else ("",)
    if name not in runs or not footprint.extents.keys() >= set(dims):
        return None
    values = runs[name].isel(dict(zip(runs["diverged"].dims, at, strict=False)))
    values = final(values) if "snapshot" in values.dims else values
    return values.isel({dim: slice(footprint.extents[dim]) for dim in dims}).values.reshape(
        values.sizes["replica"], math.prod(footprint.extents[dim] for dim in dims)
    )


def final_weights(
    runs: xr.Dataset, at: Index, cell: Cell, footprint: Footprint
) -> np.ndarray | None:
    """Return one cell's last weights as (replica, parameter), if the results hold them whole."""
    for name in (cell.model.path_variable, "parameters"):
        values = _stored(runs, at, name, footprint)
        if values is not None and values.shape[1] == footprint.parameters:
            return values
    return None


def last_state(runs: xr.Dataset, plan: Plan, store: CellStore, at: Index) -> Arrays:
    """Return the last weights and buffers of a run's first few replicas, if they are known.

    Cells of format 1 may lack them, and then the results may still hold the weights.
    """
    job = plan.jobs[NOISY][at]
    state = store.gathered(job.key, plan.replicas_of(job)[:EXAMINED_REPLICAS], is_model_state)
    if "_weights" in state:
        return state
    weights = final_weights(runs, at, job.cell, plan.footprints[job])
    return {} if weights is None else {"_weights": weights[:EXAMINED_REPLICAS]}


def as_path(state: Arrays, replica: int, objective: Objective) -> tuple[Tensor, Tensors]:
    """Turn one replica of `last_state` into the weights and buffers of an objective's one path."""
    buffers = {
        name: torch.as_tensor(state[stored_name("buffer", name)][replica]).to(each).view_as(each)
        for name, each in initial_buffers(objective.model, 1).items()
    }
    return objective.replicas.tensor(state["_weights"][replica])[None, None], buffers
