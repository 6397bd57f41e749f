"""`dropsde.measure`: taking further measurements of stored results, from their stored weights.

Nothing is trained. Each path is put back into the state that it had at a snapshot, and is measured
by the same code as during a run. The noise of that moment is drawn again, since it depends only on
the seed. A path's stored losses must come out again, which shows that it is the same problem.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr

from dropsde.data.source import load_data
from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.choice import GENERAL
from dropsde.engines.devices import tf32_allowed
from dropsde.errors import InputError, ScenarioError
from dropsde.objectives.measurements import measurements_of
from dropsde.objectives.model import unpack_buffers
from dropsde.objectives.snapshot import Snapshot
from dropsde.results import NOISY
from dropsde.results.cells import Arrays
from dropsde.results.headline import Headline
from dropsde.results.tree import LATER_FUNCTIONS, LATER_WORDS, positions_in_sweep, scenario_of
from dropsde.runner.baselines.simulated import without_noise
from dropsde.runner.job import Job, Simulation, Task
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.measurements import on_request
from dropsde.scenario.names import refuse_clashing_names
from dropsde.scenario.objects import NamedObject, given_objects, is_object
from dropsde.scenario.record import Record
from dropsde.scenario.runnable import refuse_code_from_files
from dropsde.scenario.settings import explained, leaves
from dropsde.scenario.sweep import Index

# How far a loss may be from the stored one, relatively. Another device rounds otherwise.
_TOLERANCE = {"float32": 1e-3, "float64": 1e-7, "tf32": 3e-2}
_RESTORE = "Restore it as it was, or run the scenario again."


@dataclass(frozen=True)
class _StoredJob:
    """The paths of one job in the results, and each place where the results show them."""

    paths: xr.Dataset  # (replica, snapshot, ...)
    # The variable that has the weights.
    weights: str
    # The role, and the position of the cell in the results.
    places: list[tuple[str, Index]]

    def values(self, name: str, rows: list[int], column: int, size: int) -> np.ndarray:
        """Return a variable for some replicas at one snapshot, as (replica, size).

        The NaN with which a sweep pads its smaller cells is cut off.
        """
        variable = self.paths[name].variable
        values = variable.isel({"replica": rows, "snapshot": column}, missing_dims="ignore").values
        flat = values.reshape(len(rows), -1)
        return flat[:, :size] if values.ndim < 3 else _without_padding(values, size)


def _without_padding(tables: np.ndarray, size: int) -> np.ndarray:
    """Flatten tables (replica, row, column) of `size` numbers, which NaN pads along both axes."""
    columns = int((~np.isnan(tables[:, 0])).sum(-1).max()) or tables.shape[-1]
    return tables[..., :columns].reshape(len(tables), -1)[:, :size]


def measure_stored(
    results: xr.DataTree,
    also: Iterable[str] | str,
    functions: Mapping[str, Callable[..., Any]],
    allow_code: bool,
) -> xr.DataTree:
    """Return a copy of the results with further measurements. See `dropsde.measure`."""
    if not (isinstance(results, xr.DataTree) and "scenario" in results.attrs):
        raise InputError("measure needs what dropsde.run or dropsde.open_results returns.")
    if not {"replica", "snapshot"} <= results.dims.keys():
        remedy = "Select with lists, as in results.sel(replica=[0])."
        raise InputError(f"measure needs the dimensions replica and snapshot. {remedy}")
    scenario, request = scenario_of(results), _request(also, functions)

    def for_measuring(cell: Cell) -> Cell:
        record = request.model_copy(update=cell.record.model_dump(include={"points", "spacing"}))
        device = "cpu" if cell.device == "cpu" else "auto"
        return cell.but(record=record, engine=GENERAL, device=device)

    _refuse_what_cannot_be_measured(results, scenario, allow_code)
    dimensions = {axis.key: axis.name for axis in scenario.coordinates}
    refuse_clashing_names(dimensions, list(map(for_measuring, scenario.cells.values())))
    plan = Plan(scenario, for_measuring)
    names = [*on_request(request.words), *request.functions]
    stored = _stored_jobs(results, plan)
    rows = {number: row for row, number in enumerate(results.dataset["replica"].values.tolist())}
    arrays = {
        role: {name: _blank(results, plan, name) for name in names}
        for role in {role for job in stored.values() for role, _ in job.places}
    }
    for task in plan.batched(dict.fromkeys(stored, tuple(rows))):
        jobs, some = [stored[job] for job in task.jobs], [rows[number] for number in task.replicas]
        with torch.no_grad(), tf32_allowed(task.jobs[0].cell.tf32, task.jobs[0].cell.device):
            by_column = _measured(task, jobs, some, names)
        for column, measured in by_column.items():
            for name, by_job in measured.items():
                for job, values in zip(jobs, by_job, strict=True):
                    region: Any = (some, column, *map(slice, values.shape[1:]))
                    for role, at in job.places:
                        arrays[role][name].values[at][region] = values
    return _with_variables(results, arrays, request)


def _request(also: Iterable[str] | str, functions: Mapping[str, Callable[..., Any]]) -> Record:
    """Read what is asked for as the `record` block that would ask for it in a run."""
    for name, function in functions.items():
        if not callable(function):
            raise ScenarioError("needs a function of (weights) or of (weights, path).", name)
    named = {name: NamedObject.of(function, name) for name, function in functions.items()}
    words = list(also) if isinstance(also, Iterable) and not isinstance(also, str) else also
    with explained():
        request = Record.model_validate({"also": words, "measure": named or None})
    if not (request.words or named):
        example = "measure(results, also=['curvature'], norm=my_function)"
        raise InputError(f"Nothing is asked for. Name some measurements, as in {example}.")
    return request


def _refuse_what_cannot_be_measured(
    results: xr.DataTree, scenario: Scenario, allow_code: bool
) -> None:
    """Raise an error if the weights, the code or the data of the run are not at hand."""
    positions = positions_in_sweep(results).values()
    if not any(_weights_in(results.to_dataset(), scenario.cells[at]) for at in positions):
        raise InputError(
            "These results hold no weights to measure. Run the scenario with record: "
            "{weights: true} for the last snapshot, or {weights: every} for all."
        )
    if "needs_hidden_state" in results and (results["needs_hidden_state"] == 1).any():
        raise InputError(
            "This module keeps state outside its parameters and buffers, so its stored weights are "
            "not all of it. Measure during the run, with record.also and record.measure."
        )
    for block in () if allow_code else ("model.", "criterion."):
        refuse_code_from_files(scenario, block)
    checksums = json.loads(results.attrs.get("data_checksums", "[]"))
    for number, cell in enumerate(scenario.cells.values()):
        settings = cell.model_dump(include={"model", "criterion", "data"}, warnings=False)
        for key, value in leaves(settings).items():
            if isinstance(value, str) and is_object(value) and value not in given_objects():
                raise ScenarioError(
                    "was given from Python and is not stored. Make a dropsde.Scenario with it, "
                    "unchanged, and keep that in a variable while you measure.",
                    key,
                )
        if cell.data and checksums and load_data(cell.data).checksum != checksums[number]:
            raise InputError(f"The data has changed since this run. {_RESTORE}")


def _weights_in(group: xr.Dataset, cell: Cell) -> str | None:
    """Name the variable in which a group of the results has a cell's weights, if it has them."""
    name = cell.model.weights_variable or ("parameters" if cell.record.weights else None)
    # A prediction lacks the noisy loss, and its weights are means that no path has.
    return name if name in group and "noisy_loss" in group else None


def _stored_jobs(results: xr.DataTree, plan: Plan) -> dict[Job, _StoredJob]:
    """Find the paths of each job that has weights. A baseline that cells share is found once."""
    cells, positions = plan.scenario.cells, positions_in_sweep(results)
    axes = results.dataset["diverged"].dims[:-1]
    by_key: dict[str, _StoredJob] = {}
    stored: dict[Job, _StoredJob] = {}
    for role, keys in json.loads(results.attrs["jobs"]).items():
        if role != NOISY and role not in results.children:
            continue
        group = (results if role == NOISY else results.children[role]).to_dataset()
        key_at = dict(zip(cells, keys, strict=True))
        for at, in_sweep in positions.items():
            if not (name := _weights_in(group, cells[in_sweep])):
                continue
            if (key := key_at[in_sweep]) not in by_key:
                by_key[key] = _StoredJob(group.isel(dict(zip(axes, at, strict=True))), name, [])
                # Jobs that differed only in their engines have become equal, but their paths not.
                stored[replace(plan.jobs[role][in_sweep], variant=len(stored))] = by_key[key]
            by_key[key].places.append((role, at))
    return stored


def _blank(results: xr.DataTree, plan: Plan, name: str) -> xr.Variable:
    """Return a variable of NaN for one measurement of one group."""
    loss, measurement = results.dataset["loss"], plan.measurements[name]
    shape = *loss.shape, *(plan.extents[dim] for dim in measurement.dims)
    values = np.full(shape, np.nan, loss.dtype)
    return xr.Variable((*loss.dims, *measurement.dims), values, {"long_name": measurement.label})


class _NoiseAlone(Engine):
    """Moves a state's noise on as training would, and leaves its weights as they are."""

    def advance_block(self, state: State, count: int) -> None:
        self.batch.take(state, count)


def _measured(
    task: Task, jobs: list[_StoredJob], rows: list[int], names: list[str]
) -> dict[int, Arrays]:
    """Measure a batch at each snapshot that has weights. `rows` are its replicas in the results.

    Return the variables (job, replica, ...) by the position of their snapshot in the results.
    """
    # A theory's path is measured as one without noise.
    is_trained = isinstance(task.jobs[0].method, Simulation)
    batch = task.batch(change=None if is_trained else without_noise)
    state, measurements = task.start(batch), measurements_of(batch.measured)[0]
    timeline, record, times = batch.timeline, batch.cell.record, batch.timeline.times
    needs_noise = bool(state.eta) and ("masked" in record.words or bool(record.functions))
    stored_times = jobs[0].paths["time"].values
    by_column: dict[int, Arrays] = {}
    for column in np.argsort(stored_times)[: np.isfinite(stored_times).sum()].tolist():
        index = int(abs(np.array(times) - stored_times[column]).argmin())
        if "snapshot" not in jobs[0].paths[jobs[0].weights].dims and index < len(times) - 1:
            continue
        step = timeline.first_step + timeline.snapshots[index]
        if needs_noise:
            _NoiseAlone(batch).advance(state, step - state.step)
        state.step = step
        snapshot = _snapshot(batch, state, jobs, rows, column)
        snapshot.time, healthy = times[index], np.asarray(snapshot.healthy)
        _refuse_other_losses(snapshot, jobs, rows, column)
        by_column[column] = measured = {}
        for name in names:
            values: Any = measurements[name].compute(snapshot)
            measured[name] = np.where(healthy.T, values.cpu().numpy().T, np.nan).T
    return by_column


def _snapshot(
    batch: Batch, state: State, jobs: list[_StoredJob], rows: list[int], column: int
) -> Snapshot:
    """Return the batch with the stored weights and buffers of one snapshot, and a state's noise."""

    def stored(name: str, size: int) -> np.ndarray:
        return np.stack([job.values(name, rows, column, size) for job in jobs])

    model, tensor = batch.model, batch.replicas.tensor
    weights, buffers = stored(jobs[0].weights, model.size), {}
    # A path that has diverged, or whose theory has stopped, is NaN.
    healthy = np.isfinite(weights).all(-1) & np.isfinite(stored("loss", 1)[..., 0])
    if weights.shape[-1] != model.size:
        raise InputError(f"The model has changed its size since this run. {_RESTORE}")
    if initial := model.initial_buffers():
        packed = stored("buffers", sum(buffer[0].numel() for buffer in initial.values()))
        buffers = unpack_buffers(model, tensor(np.where(healthy[..., None], packed, 0)))
    usable = tensor(np.where(healthy[..., None], weights, 0))
    eta, draws = batch.noise_at(state), batch.fresh_draws(state)
    return Snapshot(batch.measured, usable, eta, buffers, healthy, draws=draws)


def _refuse_other_losses(
    snapshot: Snapshot, jobs: list[_StoredJob], rows: list[int], column: int
) -> None:
    """Raise an error unless the stored weights still give the stored training and test loss."""
    cell, is_single = snapshot.objective.cell, jobs[0].paths["loss"].dtype == np.float32
    precision = "float32" if is_single else cell.precision
    tolerance = _TOLERANCE["tf32" if cell.tf32 else precision]
    for name, scores in {"loss": snapshot.training, "test_loss": snapshot.held_out}.items():
        if not scores or name not in jobs[0].paths:
            continue
        stored = np.stack([job.values(name, rows, column, 1)[:, 0] for job in jobs])
        # Near 0, a loss is mostly rounding, which grows with the size of the targets.
        scale = max(float(job.paths[name].fillna(0).max()) for job in jobs)
        floor = 100 * np.finfo(precision).eps * max(1, scale)
        agrees = np.isclose(scores["loss"].cpu().numpy(), stored, tolerance, floor, equal_nan=True)
        if not agrees[snapshot.healthy].all():
            raise InputError(
                f"The stored weights no longer give the stored {name}, so the data or the model's "
                f"code has changed since this run. {_RESTORE}"
            )


def _with_variables(
    results: xr.DataTree, arrays: dict[str, dict[str, xr.Variable]], request: Record
) -> xr.DataTree:
    """Return a tree with these variables added to each role's group, in place of any namesakes."""
    groups = {node.path: node.to_dataset(inherit=False) for node in results.subtree}
    for role, variables in arrays.items():
        path = "/" if role == NOISY else f"/{role}"
        axes = tuple(f"{name}_axis" for name in variables)
        group = groups[path]
        group = group.drop_dims([dim for dim in group.dims if str(dim).startswith(axes)])
        group = group.assign(variables)
        own_dims = [dim for dim in group.dims if str(dim).startswith(axes)]
        groups[path] = group.assign_coords({dim: np.arange(group.sizes[dim]) for dim in own_dims})
    measured = xr.DataTree.from_dict(groups)
    added = {LATER_WORDS: request.words, LATER_FUNCTIONS: request.functions}
    measured.attrs = results.attrs | {
        key: " ".join(dict.fromkeys([*results.attrs.get(key, "").split(), *names]))
        for key, names in added.items()
    }
    measured.attrs.update(Headline(measured).as_attributes().items())
    return measured
