"""Reading the finished runs: their weights, and which of their replicas count."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from dropsde.engines.batch import stored_name
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Tensors, initial_buffers
from dropsde.results import NOISY
from dropsde.results.cells import EXAMINED_REPLICAS, Arrays, CellStore, is_model_state
from dropsde.results.statistics import final, mostly_diverged
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Scenario
from dropsde.scenario.sweep import Index


@dataclass(frozen=True)
class FinishedRuns:
    """A plan whose runs and baselines are done, from which an analysis plans its experiments.

    A `role` is `NOISY` for the runs themselves, or the name of a baseline.
    """

    plan: Plan
    results: xr.DataTree
    store: CellStore

    @property
    def jobs(self) -> dict[Index, Job]:
        """The job of each cell's run."""
        return self.plan.jobs[NOISY]

    def last_state(
        self, at: Index, role: str = NOISY, most_replicas: int = EXAMINED_REPLICAS
    ) -> Arrays:
        """Return the last weights and buffers of a cell's first replicas, or {} if none are kept.

        `_weights` is (replica, parameter). It is NaN for a replica that diverged: its weights may
        still be finite, but are so large that nothing measured at them means anything.
        """
        job = self.plan.jobs[role][at]
        replicas = self.plan.replicas_of(job)[:most_replicas]
        state = self.store.gathered(job.key, replicas, is_model_state)
        weights = state["_weights"] if "_weights" in state else self.final_weights(at, role)
        if weights is None:
            return {}
        diverged = self._group(role)["diverged"].values[at][: len(replicas), None]
        return state | {"_weights": np.where(diverged, np.nan, weights[: len(replicas)])}

    def final_weights(self, at: Index, role: str = NOISY) -> np.ndarray | None:
        """Return a cell's last weights as (replica, parameter), if the results hold them whole."""
        job, group = self.plan.jobs[role][at], self._group(role)
        footprint = self.plan.footprints[job]
        for name in (job.cell.model.path_variable, "parameters"):
            if name not in group or name not in footprint.measurements:
                continue
            sizes = {
                dim: footprint.extents.get(dim, 0) for dim in footprint.measurements[name].dims
            }
            # A large model records only a sketch of its weights.
            if math.prod(sizes.values()) != footprint.parameters:
                continue
            values = group[name].isel(dict(zip(group["diverged"].dims, at, strict=False)))
            values = final(values) if "snapshot" in values.dims else values
            unpadded = values.isel({dim: slice(size) for dim, size in sizes.items()})
            return unpadded.values.reshape(values.sizes["replica"], footprint.parameters)
        return None

    def _group(self, role: str) -> xr.Dataset:
        return (self.results if role == NOISY else self.results.children[role]).to_dataset()


def restored(state: Arrays, replica: int, objective: Objective) -> tuple[Tensor, Tensors]:
    """Turn one replica of a `last_state` into weights (1, 1, parameter) and buffers."""
    buffers = {}
    for name, initial in initial_buffers(objective.model, 1).items():
        stored = torch.as_tensor(state[stored_name("buffer", name)][replica])
        buffers[name] = stored.to(initial).view_as(initial)
    return objective.replicas.tensor(state["_weights"][replica])[None, None], buffers


def is_sound(runs: xr.Dataset) -> xr.DataArray:
    """Tell which paths count, as (*axes, replica).

    One that diverged does not. Nor do the survivors of a cell in which most replicas diverged,
    since they are the lucky ones and would flatter it.
    """
    return ~(runs["diverged"] | mostly_diverged(runs))


def positions(runs: xr.Dataset, scenario: Scenario) -> xr.DataArray | None:
    """Return the flat weights, or their sketch, as (*axes, replica, snapshot, coordinate).

    Padding counts as zero, and a path that diverged is NaN. It is None if no weights are recorded.
    """
    names = [cell.model.path_variable for cell in scenario.cells.values()]
    if (name := next(filter(runs.__contains__, names), None)) is None:
        return None
    dims = [dim for dim in runs[name].dims if dim not in runs["loss"].dims]
    flat = runs[name].drop_vars(dims).stack(flat=dims, create_index=False).rename(flat="coordinate")
    return flat.fillna(0).where(runs["loss"].notnull() & ~runs["diverged"])


def final_positions(runs: xr.Dataset, scenario: Scenario) -> xr.DataArray | None:
    """Return the `positions` of the sound paths at each cell's last snapshot."""
    # The last snapshot is picked first, since all of them may be most of the memory in use.
    ends = positions(runs.isel(snapshot=runs["time"].count("snapshot") - 1), scenario)
    return None if ends is None else ends.where(is_sound(runs))


def length(vectors: xr.DataArray) -> xr.DataArray:
    """Return the Euclidean norm along `coordinate`."""
    return (vectors**2).sum("coordinate", skipna=False) ** 0.5
