"""The key `start`: going on from where the paths of an earlier run ended.

Each stored cell holds its paths' last state. That is too large for results.nc, which only says
which stored cell belongs to which labels.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from dropsde.engines.batch import Batch, State, stored_name
from dropsde.errors import InputError, ScenarioError
from dropsde.objectives.base import Objective
from dropsde.objectives.model import Model, initial_buffers
from dropsde.objectives.optional import RunsModules, frozen_tensors, hidden_state
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, FolderStore, is_model_state, is_recording
from dropsde.results.netcdf import RESULTS_FILE, opened
from dropsde.runner.seen_data import DataHistory, data_note
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.contents import digest_of_arrays
from dropsde.scenario.loading import parse
from dropsde.scenario.paths import names_file
from dropsde.scenario.sweep import Axis, Index, value_at

_REBUILD = "Run that scenario again into the same folder, which computes only what is lost."


@dataclass(frozen=True)
class StartingPoint:
    """The end of a job of an earlier run, from which a job of this run goes on."""

    # It goes into the keys of the jobs that start here, so it stays even if the folder is migrated.
    key: str
    # The clock at that end.
    step: int
    time: float
    # The folder cells/ that has the last states, and the key under which it has them.
    cells: Path = field(compare=False)
    stored_key: str = field(compare=False)
    # The sizes of the model's tensors, in words.
    shapes: str = field(compare=False)
    # Digests of a module's frozen tensors, and of the tensors that are its plain attributes. The
    # second is None if it is not known.
    frozen: str = field(compare=False)
    constants: str | None = field(compare=False)
    # What that run, and those before it, trained on.
    seen: DataHistory = field(compare=False)
    # If the stored cell has no note of its data: its settings, and the last loss of its replica 0.
    unnoted: tuple[Cell, float] | None = field(compare=False)


def end_of(batch: Batch, state: State, origins: Sequence[StartingPoint | None]) -> Arrays:
    """Return the arrays from which a later run can go on, each (cell, replica, ...).

    They are the state's tensors, and in `_end` a note in JSON on how each path ended. `origins` are
    the starting points of the batch's own cells.
    """
    timeline, objective = batch.timeline, batch.objective
    last_step = timeline.first_step + timeline.steps
    # The digests are of the batch's first replica, and only the note of replica 0 is read for them.
    shared = {
        "step": last_step,
        "time": timeline.times[-1],
        "shapes": _shapes(batch.model),
        "frozen": _frozen(objective),
        "constants": _constants(objective),
        "hidden": hidden_state(objective),
        "seen": data_note(batch.cell),
    }
    processes = {site.name: batch.processes(site.key) for site in objective.sites}
    notes = [
        {
            "laws": {
                name: [by_cell[position].name, by_cell[position].drawn_variance(float(last_step))]
                for name, by_cell in processes.items()
            },
            "seen_before": origin.seen.notes if origin else [],
        }
        for position, origin in enumerate(origins)
    ]
    texts = np.array([json.dumps(shared | note).encode() for note in notes])
    arrays = {name: tensor.cpu().numpy() for name, tensor in state.tensors().items()}
    return arrays | {"_end": np.broadcast_to(texts[:, None], batch.shape)}


def hidden_state_in(cell: Arrays) -> str:
    """Name some state that a stored cell's modules had and that the cell lacks, if any."""
    states = (json.loads(note)["hidden"] for note in cell.get("_end", ()))
    return next(filter(None, states), "")


def go_on(origin: StartingPoint, batch: Batch, state: State, position: int) -> None:
    """Put the origin's last state into the cell at `position` of a fresh state.

    Noise and optimizer state that the earlier run did not have stay as they are at a start.
    """
    ends = FolderStore(origin.cells).gathered(origin.stored_key, batch.replicas.numbers, _is_state)
    if "_end" not in ends:
        raise ScenarioError(f"{origin.cells} has lost cells during this run. {_REBUILD}", "start")
    laws = json.loads(ends["_end"][0])["laws"]
    for site in batch.objective.sites:
        process = batch.cells[position].noises[site.key].process_along(batch.timeline.in_steps)
        process, name = process.held_at(origin.step), stored_name("eta", site.name)
        law, variance = laws.get(site.name, (None, 0))
        if name in ends and (factor := process.factor_from(law, variance)) is not None:
            ends[name] = ends[name] * factor
        else:
            ends.pop(name, None)
    for name, tensor in state.tensors().items():
        if name in ends and ends[name].shape == tensor.shape[1:]:
            tensor[position] = torch.as_tensor(ends[name]).to(tensor)
    state.weights[position, torch.as_tensor(ends["diverged"])] = torch.nan


def check_fit(origin: StartingPoint, objective: Objective) -> None:
    """Raise an error unless the objective, of replica 0, can rightly go on from the origin."""
    model = objective.model
    if origin.constants not in (None, _constants(objective)):
        remedy = "Keep the seed and the builder as they were."
        raise ScenarioError(f"that run's module had other tensors as attributes. {remedy}", "start")
    if origin.frozen != _frozen(objective):
        raise ScenarioError(
            "that run had other frozen tensors, or other values in them. Keep them as they were, "
            "or give dropsde.trained_module of that run as model.module.",
            "start",
        )
    if origin.shapes != (shapes := _shapes(model)):
        problem = f"that run's tensors have the shapes {origin.shapes}, and this one's {shapes}."
        raise ScenarioError(f"{problem} Give the model the same sizes.", "start")
    origin.seen.check(objective.cell)
    if origin.unnoted:
        _refuse_changed_file(origin, objective, *origin.unnoted)


@torch.no_grad()
def _refuse_changed_file(
    origin: StartingPoint, objective: Objective, earlier: Cell, loss: float
) -> None:
    """Refuse data on which the earlier run's last weights no longer give its last `loss`.

    Without a note of the data, nothing else can show that a file has changed.
    """
    cell = objective.cell
    if not cell.is_rescaled or any(
        getattr(cell, k) != getattr(earlier, k) for k in ("data", "criterion", "model", "seed")
    ):
        return
    ends = FolderStore(origin.cells).gathered(origin.stored_key, [0], is_model_state)
    buffers = {
        name: torch.as_tensor(ends[stored_name("buffer", name)]).to(tensor).view_as(tensor)
        for name, tensor in initial_buffers(objective.model, 1).items()
    }
    weights = objective.replicas.tensor(ends["_weights"])[None]
    loss_now = float(objective.evaluate(weights, (), None, buffers)["loss"])
    if abs(loss_now - loss) > 1e-3 * loss + 1e-7:
        problem = "the weights of that run no longer give its loss, so the data has changed."
        raise ScenarioError(f"{problem} Give it as it was.", "start")


def origins_of(scenario: Scenario, roles: Sequence[str]) -> dict[tuple[str, Index], StartingPoint]:
    """Find where each cell's run and baselines go on from, by their role and the cell's position.

    A baseline goes on from the same baseline. If the earlier run lacks it, or it is a theory with
    no state, it goes on from the noisy run.
    """
    origins = {}
    starts = {at: Path(cell.start) for at, cell in scenario.cells.items() if cell.start}
    for folder in dict.fromkeys(starts.values()):
        earlier, keys = _read(folder)
        _check_sweep(scenario, earlier, folder)
        by_key: dict[str, StartingPoint | None] = {}
        for at in (at for at in starts if starts[at] == folder):
            there = tuple(_position(axis, earlier, scenario, at, folder) for axis in earlier.axes)
            for role in roles:
                for key in (keys[name][there] for name in (role, NOISY) if name in keys):
                    if key not in by_key:
                        by_key[key] = _origin(folder, key, scenario.replicas, earlier.cells[there])
                    if origin := by_key[key]:
                        origins[role, at] = origin
                        break
                else:
                    remedy = "Run that scenario again into a new folder, and start from there."
                    raise ScenarioError(f"{_lacks_states(folder)} {remedy}", "start")
    return origins


def _lacks_states(folder: Path) -> str:
    return f"{folder} does not hold the last state of its paths, in cells/."


def _check_sweep(scenario: Scenario, earlier: Scenario, folder: Path) -> None:
    """Refuse more replicas than the earlier run had, and an axis that means nothing in either."""
    if earlier.replicas < scenario.replicas:
        problem = f"{folder} holds only {earlier.replicas} replicas. Use at most as many."
        raise ScenarioError(problem, "replicas")
    earlier_keys = {"cases", *(axis.key for axis in earlier.coordinates)}
    for axis in scenario.coordinates:
        is_idle = all(value_at(cell, axis.key) is None for cell in scenario.cells.values())
        if is_idle and axis.key not in earlier_keys:
            problem = f"no cell has this setting, and {folder} does not sweep it. Remove it."
            raise ScenarioError(problem, f"sweep.{axis.key}")


def _is_state(name: str) -> bool:
    return name == "diverged" or not is_recording(name)


def _read(folder: Path) -> tuple[Scenario, dict[str, dict[Index, str]]]:
    """Return the stored scenario, and the key of each role's job at each position."""
    if not (folder / RESULTS_FILE).is_file():
        problem = f"{folder} holds no results. Give a folder that `dropsde run` has finished."
        raise ScenarioError(problem, "start")
    try:
        with opened(folder / RESULTS_FILE, _REBUILD) as stored:
            scenario = parse(stored.attrs["scenario"], "the stored scenario", {})
            jobs = json.loads(stored.attrs["jobs"])
    except InputError as error:
        raise ScenarioError(str(error), "start") from None
    keys = {role: dict(zip(scenario.cells, jobs[role], strict=True)) for role in jobs}
    return scenario, keys


def _position(axis: Axis, earlier: Scenario, scenario: Scenario, at: Index, folder: Path) -> int:
    """Find a cell's place along an axis of the earlier run."""
    value = value_at(scenario.cells[at], axis.key)
    # A file's label is only as much of its path as tells it from the others in its own sweep.
    if names_file(axis.key, value) and value in earlier.sweep[axis.key]:
        return list(earlier.sweep[axis.key]).index(value)
    labels = {swept.key: label for swept, label in scenario.labels_at(at).items()}
    label = labels.get(axis.key, value)
    for spelling in (label, value):
        if spelling is not None and (position := axis.position_of(spelling)) is not None:
            return position
    if len(axis.labels) == 1:
        return 0
    if label is None:
        remedy = "Repeat that axis here, with the values to go on from."
        raise ScenarioError(f"{folder} sweeps {axis.key}. {remedy}", "start")
    problem = f"{folder} has no path with {axis.name} = {label}."
    raise ScenarioError(f"{problem} Use one of {', '.join(map(str, axis.labels))}.", "start")


def _origin(folder: Path, key: str, replicas: int, cell: Cell) -> StartingPoint | None:
    """Read how a stored job of the earlier `cell` ended. Return None if it keeps no last state."""
    store = FolderStore(folder / "cells")
    ends = store.gathered(key, range(replicas), "_end".__eq__)
    if "replica" not in ends:
        raise ScenarioError(f"{_lacks_states(folder)} {_REBUILD}", "start")
    if "_end" not in ends:
        return None
    if hidden := hidden_state_in(ends):
        raise ScenarioError(
            f"that run's module kept state in {hidden}, which is not stored. Keep it in a buffer "
            "of fixed shape, or train from the beginning in one run.",
            "start",
        )
    note = json.loads(ends["_end"][0])
    seen, unnoted = note["seen"] or {}, None
    if note["seen"] is None and cell.data:
        unnoted = cell, float(store.gathered(key, [0], "loss".__eq__)["loss"][0, -1])
        with suppress(InputError):  # Its data is gone, so this run has other data.
            seen = data_note(cell)
    return StartingPoint(
        key=note.get("first_key", key),
        step=note["step"],
        time=note["time"],
        cells=store.folder,
        stored_key=key,
        shapes=note["shapes"],
        frozen=note["frozen"],
        constants=note["constants"],
        seen=DataHistory.read([*note["seen_before"], seen], store.folder, cell),
        unnoted=unnoted,
    )


def _constants(objective: Objective) -> str:
    return _digest(objective.constants() if isinstance(objective, RunsModules) else {})


def _frozen(objective: Objective) -> str:
    return _digest(frozen_tensors(objective, 0))


def _digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return a digest of the values in float32, so that a run may go on in another precision."""
    return digest_of_arrays({name: tensor.float() for name, tensor in tensors.items()})


def _shapes(model: Model) -> str:
    """Describe the sizes of a model's weights and buffers, as in "10 x 2, 10"."""
    shapes = [
        *model.layout.values(),
        *(buffer.shape[1:] for buffer in model.initial_buffers().values()),
    ]
    return ", ".join(" x ".join(map(str, shape)) or "1" for shape in shapes)
