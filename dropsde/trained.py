"""A trained network, as a torch module, from stored results."""

import json
import os
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import xarray as xr
from torch import Tensor, nn

from dropsde.errors import InputError, ScenarioError, suggest
from dropsde.objectives.base import Objective, build_objective
from dropsde.objectives.sample import Sample, Shape
from dropsde.results.statistics import final
from dropsde.results.tree import scenario_of
from dropsde.runner.job import Job, normalised
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.objects import Keepsake

# The code behind the networks in each results folder that this process has written.
_code_by_folder: dict[Path, Keepsake] = {}


def trained_module(
    results: xr.DataTree,
    *,
    replica: int = 0,
    baseline: str | None = None,
    allow_code: bool = False,
    **cell: Any,
) -> nn.Module:
    """Return a network with its final weights, from a run with `record: {weights: true}`.

    Name the cell by its labels, as in `trained_module(results, p=0.5, width=128)`. The network is
    in eval mode, and takes the raw inputs.
    """
    scenario = scenario_of(results)
    if not allow_code:
        refuse_code_from_files(scenario, "model.")
    at = scenario.index_of(cell)
    if baseline and baseline not in scenario.baselines:
        raise InputError(
            f"There is no baseline '{baseline}'. {suggest(baseline, scenario.baselines)}"
        )
    if replica not in range(scenario.replicas):
        raise InputError(f"There is no replica {replica}. Use 0 to {scenario.replicas - 1}.")
    settings, runs = scenario.cells[at], (results.children[baseline] if baseline else results)
    if not settings.record.weights or "parameters" not in runs:
        raise InputError("These results hold no network. Run one with record: {weights: true}.")
    labels = {axis.name: axis.labels[k] for axis, k in zip(scenario.axes, at, strict=True)}
    path = runs.to_dataset().sel(
        {name: label for name, label in labels.items() if name in runs.dims} | {"replica": replica}
    )

    def last(name: str) -> np.ndarray:
        return (final(path[name]) if "snapshot" in path[name].dims else path[name]).values.copy()

    shape = _stored_shape(results, list(scenario.cells).index(at))
    scaling = last("input_scaling") if "input_scaling" in path else np.array([[np.nan]])
    if settings.data and (shape is None or (shape.standardized and np.isnan(scaling[0, 0]))):
        objective = _on_the_same_data(results, settings, replica)
        found = objective.sample.train.scaling if objective.sample else None
        scaling = scaling if found is None else found[0].numpy()
    else:
        sample = Sample(shape, _not_needed) if settings.data and shape else None
        objective = build_objective(settings, [replica], sample=sample)
    model, tensor = objective.model, objective.replicas.tensor
    tensors = model.unpack(tensor(last("parameters")[: model.size]))
    if model.initial_buffers():
        buffers = model.unpack_buffers(tensor(last("buffers"))[None])
        tensors |= {name: each[0] for name, each in buffers.items()}
    network = model.module({name: each.clone() for name, each in tensors.items()})
    if objective.sample and objective.sample.shape.standardized:
        inputs = objective.sample.shape.inputs
        mean, spread = tensor(scaling).flatten(1)[:, : np.prod(inputs)].reshape(2, 1, *inputs)
        layers = network.named_children() if model.is_sequence else [("module", network)]
        network = nn.Sequential(OrderedDict([("standardize", Standardize(mean, spread)), *layers]))
    return network.eval()


class Standardize(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread


def keep_code(scenario: Scenario, results: xr.DataTree, out: str | os.PathLike[str] | None) -> None:
    """Keep the modules and functions that were given from Python, for `trained_module`."""
    if any(cell.record.weights for cell in scenario.cells.values()):
        results.encoding["code"] = code = Keepsake(scenario.given_code())
        if out is not None:
            _code_by_folder[Path(out).resolve()] = code


def refuse_code_from_files(scenario: Scenario, under: str = "") -> None:
    """Raise an error if a key that begins with `under` would run a file."""
    with scenario.locating_errors():
        for cell in scenario.cells.values():
            for key, file in cell.code_files.items():
                if key.startswith(under):
                    remedy = "If you trust it, add --allow-code (from Python, allow_code=True)."
                    raise ScenarioError(f"this runs the code in {file}. {remedy}", key)


def _stored_shape(results: xr.DataTree, position: int) -> Shape | None:
    if not (shapes := json.loads(results.attrs.get("shapes", "[]"))) or not shapes[position]:
        return None
    stored = shapes[position].items()
    values: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in stored}
    return Shape(**values)


def _on_the_same_data(results: xr.DataTree, cell: Cell, replica: int) -> Objective:
    """Read the data again, for results that do not say enough about it. It must be unchanged."""
    job = Job.noisy(normalised(cell).but(engine="auto", device="cpu"))
    placings = (
        replace(job, cell=job.cell.but(engine=engine, device=device))
        for engine in results.attrs["engine"].split(", ")
        for device in results.attrs["device"].split(", ")
    )
    if {each.key for each in placings}.isdisjoint(results.attrs["cell_keys"].split()):
        raise InputError(
            "The data or the model's file has changed since this run, whose results do not hold "
            "the scale of its inputs. Restore the file, or run the scenario again."
        )
    return build_objective(cell, [replica])


def _not_needed() -> NoReturn:
    raise InputError("A stored network is rebuilt without its examples.")
