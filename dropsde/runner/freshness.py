"""Whether the stored cells of a user's code are those that today's code would give.

A job's key covers the file or the object that a scenario names. But code also imports files and
reads settings. So a folder keeps the checksums of the user's imported files and the gradient of
each job's first step, and today's code must also repeat each job's last measurements.
"""

import inspect
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dropsde.engines.choice import engine_of
from dropsde.engines.torch_engine import next_gradient
from dropsde.errors import InputError
from dropsde.files import read_record, write_record
from dropsde.objectives.measurements import measurements_of, position_of
from dropsde.objectives.own_code import file_checksum, files_imported_by, imported_files
from dropsde.results.cells import Arrays, FolderStore
from dropsde.results.netcdf import RESULTS_FILE, stored_attributes
from dropsde.runner.execute import simulate
from dropsde.runner.job import Job, Simulation, Task
from dropsde.runner.plan import Plan
from dropsde.runner.recording import Recording
from dropsde.runner.start import hidden_state_in
from dropsde.scenario.loading import parse
from dropsde.scenario.objects import names_in

_FILE = "code.json"
_TOLERANCE = {"float32": 1e-3, "float64": 1e-8}
# Training magnifies rounding, as Adam does for a bias before batch norm, whose gradient is 0.
_SHARE_OF_CHANGE = {"float32": 0.03, "float64": 1e-6}


@dataclass
class Evidence:
    """What a folder knows of the code that filled it."""

    # The checksums of the user's imported files, by the names of their Python modules.
    sources: dict[str, str] = field(default_factory=dict)
    # The first gradient of replica 0, or a sketch of it, by the job's key.
    first_steps: dict[str, list[float]] = field(default_factory=dict)
    # For cells that were stored without evidence: the name that each Python object had there.
    stored_names: dict[str, str] = field(default_factory=dict)


@dataclass
class Review:
    """Today's evidence, and the jobs whose stored cells could not be confirmed."""

    evidence: Evidence
    doubted: list[Job]

    def apply(self, plan: Plan, store: FolderStore, overwrite: bool) -> None:
        """Remove the cells that are to be computed again, and store the evidence."""
        with_code = [job for job in plan.footprints if job.cell.code]
        store.accept({job.key: plan.stand_ins(job) for job in with_code})
        for job in with_code if overwrite else self.doubted:
            store.discard(job.key)
        if with_code and overwrite:
            # The analyses' experiments ran that code too, and an interruption must not revive it.
            store.keep_only(job.key for job in plan.footprints)
            for keys, _ in list(store.checkpointed()):
                if keys[0] not in plan.keys:
                    store.discard(keys[0])
            (store.folder.parent / RESULTS_FILE).unlink(missing_ok=True)
        if with_code or self.evidence.stored_names:
            write_record(store.folder / _FILE, {"evidence": json.dumps(asdict(self.evidence))})


def first_steps(plan: Plan) -> dict[str, list[float]]:
    """Take one gradient of each job that trains with a user's code. Its faults show here."""
    gradients = {}
    for job, footprint in plan.footprints.items():
        if isinstance(job.method, Simulation) and (job.cell.model.code or job.cell.criterion.code):
            task = Task((job,), (0,), footprint)
            state = task.start(batch := task.batch(draws=job.method.draws))
            with torch.no_grad():
                gradient = next_gradient(batch, state)(state.weights)
            gradients[job.key] = position_of(batch.model, gradient).flatten().tolist()
    _sources(plan)  # What the builders have imported is watched from now on.
    return gradients


def review(plan: Plan, store: FolderStore, overwrite: bool) -> Review:
    """Hold today's code against a folder, and refuse the folder if that code has changed."""
    jobs = [job for job in plan.footprints if job.cell.code]
    today = Evidence(first_steps=first_steps(plan))
    today.sources = _sources(plan)
    if overwrite:
        return Review(today, [])
    stored = _read(store) or Evidence(stored_names=_stored_names(plan, store))
    today.stored_names, doubted = stored.stored_names, []
    edited = [name for name, now in today.sources.items() if stored.sources.get(name, now) != now]
    unfinished = {key for keys, _ in store.checkpointed() for key in keys}
    for job in jobs:
        keys = [job.key, *plan.stand_ins(job, stored.stored_names)]
        cell = next(filter(None, (store.gathered(key, [0], bool) for key in keys)), {})
        before = next(filter(None, map(stored.first_steps.get, keys)), None)
        if not (cell or before or unfinished.intersection(keys)):
            continue
        task = Task((job,), (0,), plan.footprints[job])
        if edited:
            raise _changed(store, f"the imported module {edited[0]} has been edited")
        if before and _differ(today.first_steps[job.key], before, job):
            raise _changed(store, "the first step comes out otherwise")
        if not isinstance(job.method, Simulation):
            continue
        # What a module does once it has built up hidden state cannot be replayed.
        if hidden_state_in(cell) or (job.key in today.first_steps and not (before or cell)):
            doubted.append(job)
        elif job.key in today.first_steps and not before and not _repeats_its_start(task, cell):
            raise _changed(store, "the first steps come out otherwise")
        elif name := _unrepeated_measurement(task, cell):
            raise _changed(store, f"the stored weights now give another {name}")
    return Review(today, doubted)


def _changed(store: FolderStore, cause: str) -> InputError:
    return InputError(
        f"{store.folder.parent.name} holds results of other code: {cause}. Choose another folder "
        "with --out, or replace them with --overwrite."
    )


def _sources(plan: Plan) -> dict[str, str]:
    """Leave out the scripts that started this run, which may change to ask for more cells."""
    if not (jobs := [job for job in plan.footprints if job.cell.code]):
        return {}
    callers = {Path(frame.filename) for frame in inspect.stack(0)}
    files = {name: file for name, file in imported_files().items() if file not in callers}
    for file in {file for job in jobs for file in job.cell.code_files.values()}:
        files |= files_imported_by(file)
    files.pop("__main__", None)
    return {name: file_checksum(file) for name, file in files.items()}


def _read(store: FolderStore) -> Evidence | None:
    """Return the stored evidence, or None if there is none or it is damaged."""
    record = read_record(store.folder / _FILE)
    return Evidence(**json.loads(record["evidence"])) if record else None


def _stored_names(plan: Plan, store: FolderStore) -> dict[str, str]:
    """Pair each Python object with the one under the same key of the stored scenario."""
    names = names_in(plan.scenario.model_dump(warnings=False))
    with suppress(InputError, OSError):
        text = (
            stored_attributes(store.folder.parent / RESULTS_FILE, "")["scenario"] if names else ""
        )
        stored = names_in(parse(text, "", {}).model_dump(warnings=False))
        pairs = {name: stored[key] for key, name in names.items() if stored.get(key, name) != name}
        keys = (key for job in plan.footprints for key in job.keys_on([job.placement], pairs))
        return pairs if any(map(store.finished, keys)) else {}
    return {}


def _repeats_its_start(task: Task, cell: Arrays) -> bool:
    """Train up to the first snapshot after the start, and tell whether the loss is as stored."""
    job, whole = task.jobs[0], task.footprint.timeline
    steps = whole.snapshots[1]
    short = replace(whole, steps=steps, duration=steps * whole.dt, snapshots=(0, steps))
    batch = task.batch(draws=getattr(job.method, "draws", 1), timeline=short)
    recording = Recording(batch, {"loss": measurements_of(batch.objective)[0]["loss"]})
    losses = simulate(engine_of(job.cell)(batch), task.start(batch), recording)["loss"]
    today, stored = (np.nan_to_num(each, posinf=0) for each in (losses[0, 0], cell["loss"][0, :2]))
    rounding = 100 * np.finfo(stored.dtype).eps * abs(stored[0])
    limit = _SHARE_OF_CHANGE[job.cell.precision] * abs(stored[1] - stored[0]) + rounding
    return bool(abs(today - stored).max() <= limit)


def _unrepeated_measurement(task: Task, cell: Arrays) -> str:
    """Name a measurement that the last stored weights no longer give, if there is one."""
    if "_weights" not in cell or cell["diverged"].any():
        return ""
    job, batch = task.jobs[0], task.batch()
    state, measurements = batch.start(), measurements_of(batch.objective)[0]
    for name, tensor in state.tensors().items():
        if name in cell and cell[name].shape == tensor.shape[1:]:
            tensor[0] = torch.as_tensor(cell[name])
    names = [name for name in ("loss", "test_loss", *job.cell.record.functions) if name in cell]
    recording = Recording(batch, {name: measurements[name] for name in names})
    for snapshot in (0, 1):
        recording.add(snapshot, state)
    for name in recording.arrays.keys() & names:
        (first, second), stored = recording.arrays[name][0, 0, :2], cell[name][0]
        # Near 0, a value is mostly rounding, so its size at the start sets a floor.
        floor = 0.01 * _TOLERANCE[job.cell.precision] * np.linalg.norm(stored[0])
        is_random = _differ(first, second, job)
        if not is_random and _differ(first, stored[-1], job, floor):
            return name
    return ""


def _differ(today: Any, stored: Any, job: Job, floor: float = 0.0) -> bool:
    today, stored = (
        np.nan_to_num(np.ravel(values), posinf=0, neginf=0) for values in (today, stored)
    )
    if today.shape != stored.shape:
        return True
    limit = _TOLERANCE[job.cell.precision] * np.linalg.norm(stored) + floor
    return bool(np.linalg.norm(today - stored) > limit)
