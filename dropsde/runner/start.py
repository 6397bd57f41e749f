"""Going on from where the paths of an earlier run ended.

Each stored cell holds its paths' last state. That is too large for results.nc, which only says
which stored cell belongs to which labels.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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

_RERUN = "Run that scenario again into a new folder, and start from there."


@dataclass(frozen=True)
class Origin:
    """A job of an earlier run, and the clock and the shapes with which it ended.

    The results list it as `listed_key`, which changes when another engine reuses its cells. `key`
    is the one under which they were saved, and stays.
    """

    key: str
    step: int
    time: float
    cells: Path = field(compare=False)
    listed_key: str = field(compare=False)
    shapes: str = field(compare=False)
    frozen: str = field(compare=False)
    # Of what the run trained on, and of its module's random attributes, if it has any.
    seen: DataHistory = field(compare=False)
    constants: str | None = field(compare=False)
    # For a run that stored no note of its data: its cell, and the last loss of its replica 0.
    unnoted: tuple[Cell, float] | None = field(compare=False)


def end_of(batch: Batch, state: State, origins: Sequence[Origin | None]) -> Arrays:
    """Return the arrays from which a later run can go on."""
    timeline, sites = batch.timeline, batch.objective.sites
    arrays = {name: each.cpu().numpy() for name, each in state.tensors().items()}
    notes = [
        {
            "step": timeline.first_step + timeline.steps,
            "time": timeline.times[-1],
            "shapes": _shapes(batch.model),
            "laws": {
                s.name: [cell.noises[s.key].process.name, cell.noises[s.key].variance]
                for s in sites
            },
            "seen_before": origin.seen.notes if origin else [],
        }
        for cell, origin in zip(batch.cells, origins, strict=True)
    ]
    # Only the first replica's note is read for the frozen tensors, and it is first in its batch.
    frozen: dict[str, Any] = {
        "frozen": _frozen(batch.objective),
        "hidden": hidden_state(batch.objective),
    }
    frozen |= {"seen": data_note(batch.cell), "constants": _constants(batch.objective)}
    texts = np.array([json.dumps(each | frozen).encode() for each in notes])
    return arrays | {"_end": np.broadcast_to(texts[:, None], batch.shape)}


def hidden_state_in(cell: Arrays) -> str:
    """Name some state that a stored cell's modules had and that the cell lacks, if any."""
    states = (json.loads(note).get("hidden", "") for note in cell.get("_end", ()))
    return next(filter(None, states), "")


def go_on(origin: Origin, batch: Batch, state: State, position: int) -> None:
    """Put the origin's last state into the cell at `position` of a fresh state.

    Noise and optimizer state that the earlier run did not have stay as they are at a start.
    """
    ends = FolderStore(origin.cells).gathered(origin.listed_key, batch.replicas.numbers, _is_state)
    if "_end" not in ends:
        raise ScenarioError(f"{origin.cells} has lost cells during this run. {_RERUN}", "start")
    laws = json.loads(ends["_end"][0])["laws"]
    for site in batch.objective.sites:
        noise, name = batch.cells[position].noises[site.key], stored_name("eta", site.name)
        law, variance = laws.get(site.name, (None, 0))
        if name in ends and (factor := noise.process.factor_from(law, variance)) is not None:
            ends[name] = ends[name] * factor
        else:
            ends.pop(name, None)
    for name, tensor in state.tensors().items():
        if name in ends and ends[name].shape == tensor.shape[1:]:
            tensor[position] = torch.as_tensor(ends[name]).to(tensor)
    state.weights[position, torch.as_tensor(ends["diverged"])] = torch.nan


def check_fit(origin: Origin, objective: Objective) -> None:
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
def _refuse_changed_file(origin: Origin, objective: Objective, earlier: Cell, loss: float) -> None:
    """Without a note of the data, only the loss can show that a file is no longer the same."""
    cell = objective.cell
    ends = FolderStore(origin.cells).gathered(origin.listed_key, [0], is_model_state)
    if (cell.data, cell.criterion, cell.model, cell.seed) != (
        earlier.data,
        earlier.criterion,
        earlier.model,
        earlier.seed,
    ):
        return
    buffers = {
        name: torch.as_tensor(ends[stored_name("buffer", name)]).to(tensor).view_as(tensor)
        for name, tensor in initial_buffers(objective.model, 1).items()
    }
    weights = objective.replicas.tensor(ends["_weights"])[None]
    if (
        abs(float(objective.evaluate(weights, (), None, buffers)["loss"]) - loss)
        > 1e-3 * loss + 1e-7
    ):
        problem = "the weights of that run no longer give its loss, so the data has changed."
        raise ScenarioError(f"{problem} Give it as it was.", "start")


def origins_of(scenario: Scenario, roles: Sequence[str]) -> dict[tuple[str, Index], Origin]:
    """Find where each cell's run and baselines go on from.

    A baseline goes on from the same baseline, or from the noisy run if the folder lacks it.
    """
    origins = {}
    starts = {at: Path(cell.start) for at, cell in scenario.cells.items() if cell.start}
    for folder in dict.fromkeys(starts.values()):
        earlier, keys = _read(folder)
        if earlier.replicas < scenario.replicas:
            problem = f"{folder} holds only {earlier.replicas} replicas. Use at most as many."
            raise ScenarioError(problem, "replicas")
        for axis in scenario.axes:
            is_idle = all(value_at(cell, axis.key) is None for cell in scenario.cells.values())
            if is_idle and axis.key not in ("cases", *(each.key for each in earlier.axes)):
                problem = f"no cell has this setting, and {folder} does not sweep it. Remove it."
                raise ScenarioError(problem, f"sweep.{axis.key}")
        found: dict[str, Origin | None] = {}
        for at in (at for at in starts if starts[at] == folder):
            there = tuple(_position(axis, earlier, scenario, at, folder) for axis in earlier.axes)
            for role in roles:
                candidates = [keys[name][there] for name in (role, NOISY) if name in keys]
                # Only a baseline that is there and has no state, as a theory, may fall back.
                store, replicas = FolderStore(folder / "cells"), set(range(scenario.replicas))
                if candidates and not store.finished(candidates[0]) >= replicas:
                    candidates = candidates[:1]
                for key in candidates:
                    if key not in found:
                        found[key] = _origin(
                            folder / "cells", key, scenario.replicas, earlier.cells[there]
                        )
                if not (origin := next(filter(None, map(found.get, candidates)), None)):
                    problem = f"{folder} does not hold the last state of its paths, in cells/."
                    raise ScenarioError(f"{problem} {_RERUN}", "start")
                origins[role, at] = origin
    return origins


def _is_state(name: str) -> bool:
    return name == "diverged" or not is_recording(name)


def _read(folder: Path) -> tuple[Scenario, dict[str, dict[Index, str]]]:
    """Return the stored scenario, and the key of each role's job at each position."""
    if not (folder / RESULTS_FILE).is_file():
        problem = f"{folder} holds no results. Give a folder that `dropsde run` has finished."
        raise ScenarioError(problem, "start")
    try:
        with opened(folder / RESULTS_FILE, _RERUN) as stored:
            scenario = parse(stored.attrs["scenario"], "the stored scenario", {})
            jobs = json.loads(stored.attrs.get("jobs", "{}"))
    except InputError as error:
        raise ScenarioError(str(error), "start") from None
    keys = {role: dict(zip(scenario.cells, each, strict=True)) for role, each in jobs.items()}
    return scenario, keys


def _position(axis: Axis, earlier: Scenario, scenario: Scenario, at: Index, folder: Path) -> int:
    """Find a cell's place along an axis of the earlier run."""
    value = value_at(scenario.cells[at], axis.key)
    # A file's label is only as much of its path as tells it from the others in its own sweep.
    if names_file(axis.key, value) and value in earlier.sweep[axis.key]:
        return earlier.sweep[axis.key].index(value)
    labels = {mine.key: mine.labels[k] for mine, k in zip(scenario.axes, at, strict=True)}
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


def _origin(cells: Path, key: str, replicas: int, cell: Cell) -> Origin | None:
    store, is_end = FolderStore(cells), "_end".__eq__
    ends = store.gathered(key, range(replicas), is_end)
    if "_end" not in ends:
        return None
    if hidden := hidden_state_in(ends):
        raise ScenarioError(
            f"that run's module kept state in {hidden}, which is not stored. Keep it in a buffer "
            "of fixed shape, or train from the beginning in one run.",
            "start",
        )
    note = json.loads(ends["_end"][0])
    saved = next(own for own, piece in store.sourced_pieces(key, is_end) if 0 in piece["replica"])
    seen, unnoted = note.get("seen", {}), None
    if "seen" not in note and cell.data:
        unnoted = cell, float(store.gathered(key, [0], "loss".__eq__)["loss"][0, -1])
        with suppress(InputError):  # Its data is gone, so this run has other data.
            seen = data_note(cell)
    ending = (
        note["shapes"],
        note["frozen"],
        DataHistory.read([*note.get("seen_before", []), seen], cells, cell),
        note.get("constants"),
        unnoted,
    )
    return Origin(saved, note["step"], note["time"], cells, key, *ending)


def _constants(objective: Objective) -> str:
    return digest_of_arrays(
        {
            name: each.float()
            for name, each in (
                objective.constants() if isinstance(objective, RunsModules) else {}
            ).items()
        }
    )


def _frozen(objective: Objective) -> str:
    return digest_of_arrays(
        {name: each.float() for name, each in frozen_tensors(objective, 0).items()}
    )


def _shapes(model: Model) -> str:
    shapes = [
        *model.layout.values(),
        *(each.shape[1:] for each in model.initial_buffers().values()),
    ]
    return ", ".join(" x ".join(map(str, shape)) or "1" for shape in shapes)
