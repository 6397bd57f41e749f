"""`trained_module`: rebuilding a trained network, as a torch module, from stored results."""

import itertools
import json
import os
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from dropsde.data.source import load_data
from dropsde.errors import InputError, suggest
from dropsde.migrate.keys import format_1_keys
from dropsde.migrate.results import is_usable_scaling, scaling_as_trained
from dropsde.objectives.base import Objective, build_objective, measured_tensors, unabsorbed_sites
from dropsde.objectives.datasets import split_rows
from dropsde.objectives.model import Exportable, unpack_buffers
from dropsde.objectives.sample import Examples, Sample, Shape
from dropsde.results.cells import Arrays
from dropsde.results.headline import NOISELESS
from dropsde.results.statistics import final
from dropsde.results.tree import scenario_of
from dropsde.runner.job import Job, normalised
from dropsde.runtime.torch_settings import usual_settings
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.objects import LiveObjects, given_objects, is_object
from dropsde.scenario.runnable import refuse_code_from_files

# The code behind the networks in each results folder that this process has written.
_code_by_folder: dict[Path, LiveObjects] = {}


@usual_settings()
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
    in eval mode. It takes the raw inputs and predicts the raw targets.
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
    if baseline == NOISELESS and not settings.is_rescaled:
        # It never had a mask, and so has no factor 1 - p either.
        settings = settings.but(noise=settings.noise.silenced(), extra_noise=None)
    if not settings.record.weights or "parameters" not in runs:
        raise InputError("These results hold no network. Run one with record: {weights: true}.")
    labels = {axis.name: axis.labels[k] for axis, k in zip(scenario.axes, at, strict=True)}
    path = runs.to_dataset().sel(
        {name: label for name, label in labels.items() if name in runs.dims} | {"replica": replica}
    )

    def last(name: str) -> np.ndarray:
        return (final(path[name]) if "snapshot" in path[name].dims else path[name]).values.copy()

    if path["diverged"]:
        raise InputError(f"Replica {replica} diverged, so it has no network. Choose another.")
    if path.get("needs_hidden_state") == 1:
        raise InputError(
            "This module keeps state outside its trained parameters and buffers of fixed shape, "
            "and its outputs depend on that. Keep it in such a buffer, under kind: module."
        )
    settings = _with_given_code(settings, replica, last)
    shape = _stored_shape(results, list(scenario.cells).index(at))
    stored = {name: last(name) for name in ("input_scaling", "target_mean") if name in path}
    # A cell that lacks what others of its sweep have is padded with NaN.
    stored = {name: values for name, values in stored.items() if not np.isnan(values.flat[0])}
    if settings.data and not (shape and _describes_the_data(stored, shape)):
        objective = _on_the_same_data(results, settings, replica)
        stored = _moments_of(objective, stored.get("input_scaling"))
    else:
        sample = _stand_in_for(shape, settings) if settings.data and shape else None
        objective = build_objective(settings, [replica], sample=sample)
    model, tensor = objective.model, objective.replicas.tensor
    tensors = measured_tensors(objective, tensor(last("parameters")[: model.size]))
    if model.initial_buffers():
        buffers = unpack_buffers(model, tensor(last("buffers"))[None])
        tensors |= {name: buffer[0] for name, buffer in buffers.items()}
    if not isinstance(model, Exportable):
        raise InputError("These results hold no network. Run one with record: {weights: true}.")
    network = model.module({name: values.clone() for name, values in tensors.items()})
    for site in unabsorbed_sites(objective):
        hooks = ScalingHooks(site.mean_scale)
        if site.place.role == "inputs":
            network.register_forward_pre_hook(hooks.on_inputs)
        else:
            network.get_submodule(site.place.name).register_forward_hook(hooks.on_outputs)
    return _for_raw_data(network, objective, stored).eval()


def _for_raw_data(network: nn.Module, objective: Objective, moments: Arrays) -> nn.Module:
    """Add the layers that standardize a network's inputs and give its outputs their mean back."""
    model, tensor = objective.model, objective.replicas.tensor
    assert isinstance(model, Exportable)
    before: dict[str, nn.Module] = {}
    after: dict[str, nn.Module] = {}
    shape = objective.sample.shape if objective.sample else None
    # A sweep pads its cells to the largest.
    if shape and shape.standardized:
        scaling = tensor(moments["input_scaling"])[:, : np.prod(shape.inputs)]
        before["standardize"] = Standardize(*scaling.reshape(2, 1, *shape.inputs))
    if shape and shape.centered:
        after["add_mean"] = AddMean(tensor(moments["target_mean"])[: shape.outputs])
    if before or after:
        layers = dict(network.named_children()) if model.is_sequence else {"module": network}
        chain = WithKeywords if shape and shape.keywords else nn.Sequential
        network = chain(OrderedDict(before | layers | after))
    return network


class ScalingHooks(NamedTuple):
    """Hooks that multiply by the mean of a mask, where none of a module's weights can take it."""

    factor: float

    def on_inputs(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return self.factor * inputs[0]

    def on_outputs(self, module: nn.Module, inputs: Any, outputs: Tensor) -> Tensor:
        return self.factor * outputs


class WithKeywords(nn.Sequential):
    """A module and one layer after it. Unlike `nn.Sequential`, it passes keyword inputs on."""

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        return self[1](self[0](*inputs, **keywords))


class Standardize(nn.Module):
    """Subtracts the training inputs' mean, and divides by their standard deviation."""

    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("spread", spread)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread


class AddMean(nn.Module):
    """Gives the outputs back the mean that was subtracted from the targets."""

    mean: Tensor

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)

    def forward(self, outputs: Any) -> Tensor:
        outputs = getattr(outputs, "logits", outputs)
        return (outputs.reshape(-1, len(self.mean)) + self.mean).view(outputs.shape)


def keep_code(scenario: Scenario, results: xr.DataTree, out: str | os.PathLike[str] | None) -> None:
    """Keep what was given from Python, for `trained_module` and `measure`.

    Arrays may be large, so they last only as long as `results`.
    """
    if any(cell.record.weights for cell in scenario.cells.values()):
        results.encoding["code"] = objects = LiveObjects(scenario.given_objects())
        if out is not None:
            code = (named for named in objects if not named.is_data)
            _code_by_folder[Path(out).resolve()] = LiveObjects(code)


def _stored_shape(results: xr.DataTree, position: int) -> Shape | None:
    """Return the sizes of the data of the cell at this position, if the results have them."""
    if not (shapes := json.loads(results.attrs["shapes"])) or not shapes[position]:
        return None
    stored = shapes[position].items()
    values: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in stored}
    return Shape(**values)


def _describes_the_data(moments: Arrays, shape: Shape) -> bool:
    """Tell whether the stored means and deviations are all that the network needs."""
    if shape.centered and "target_mean" not in moments:
        return False
    if not shape.standardized:
        return True
    return "input_scaling" in moments and is_usable_scaling(moments["input_scaling"])


def _moments_of(objective: Objective, stored_scaling: np.ndarray | None) -> Arrays:
    """Compute the means and deviations of a replica's data, as its network was trained with."""
    assert objective.sample
    assert objective.cell.data
    shape, train = objective.sample.shape, objective.sample.train
    moments = {} if train.target_mean is None else {"target_mean": train.target_mean[0].numpy()}
    if train.scaling is None:
        return moments
    if stored_scaling is None and shape.centered:
        return moments | {"input_scaling": train.scaling[0].flatten(1).numpy()}
    rows = load_data(objective.cell.data)
    inputs = rows.inputs[split_rows(rows, shape, objective.replicas)[0][0]]
    scaling = scaling_as_trained(inputs.reshape(len(inputs), -1), stored_scaling)
    return moments | {"input_scaling": scaling}


def _on_the_same_data(results: xr.DataTree, cell: Cell, replica: int) -> Objective:
    """Read the data again, for older results that do not say enough about it. It must be unchanged.

    The keys of the stored jobs hold the data's checksum, so they tell.
    """
    job = Job.noisy(normalised(cell).but(engine="auto", device="cpu"))
    placements = itertools.product(results.attrs["engine"].split(", "), ("cpu", "cuda"))
    if {job.key, *format_1_keys(job, placements)}.isdisjoint(results.attrs["cell_keys"].split()):
        raise InputError(
            "The data or the model's file has changed since this run, whose results do not hold "
            "the scale of its inputs. Restore the file, or run the scenario again."
        )
    return build_objective(cell, [replica])


def _stand_in_for(shape: Shape, cell: Cell) -> Sample:
    """Return a sample of one example of ones, from which a lazy layer can learn its shape."""
    dtype = torch.int64 if shape.integer_inputs else getattr(torch, cell.precision)
    ones = torch.ones((1, 1, *shape.inputs), dtype=dtype)
    return Sample(shape, lambda: [Examples(ones, ones)])


def _with_given_code(cell: Cell, replica: int, last: Callable[[str], np.ndarray]) -> Cell:
    """Return the cell with its model's code taken from the objects that this process was given.

    The stored name of such code is a digest, which may change with the version of dropsde or of
    Python. So code under another name is taken if the stored weights give the stored loss with it.
    `last` returns the path's last values of a variable.
    """
    candidates = [held for held in given_objects() if callable(held.value)]
    for key, name in cell.model.code.items():
        for held in candidates if is_object(name) and name not in candidates else ():
            other = cell.but(model=cell.model.model_copy(update={key: held}))
            with suppress(InputError), torch.no_grad():
                objective = build_objective(other, [replica])
                model, tensor = objective.model, objective.replicas.tensor
                weights = last("parameters")
                if np.isfinite(weights).sum() == model.size:
                    stored = (
                        tensor(last("buffers"))[None, None] if model.initial_buffers() else None
                    )
                    buffers = None if stored is None else unpack_buffers(model, stored)
                    loss = objective.evaluate(
                        tensor(weights[None, None, : model.size]), (), None, buffers
                    )
                    if np.isclose(float(loss["loss"]), last("loss"), 1e-4, 0):
                        return other
    return cell
