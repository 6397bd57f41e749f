"""Checking that the stored cells of a user's code are those that today's code would give.

A job's key covers the file or the object that a scenario names. But code also imports files and
reads settings. So a folder keeps the checksums of the user's imported files and the gradient of
each job's first step, and today's code must also repeat each job's last measurements.
"""

import inspect
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from dropsde.engines.choice import engine_of
from dropsde.engines.torch_engine import next_gradient
from dropsde.errors import InputError
from dropsde.files import read_record, write_record
from dropsde.objectives.measurements import measurements_of
from dropsde.objectives.own_code import file_checksum, files_imported_by, imported_files
from dropsde.objectives.snapshot import position_of
from dropsde.results.cells import Arrays, FolderStore
from dropsde.results.folder import OVERWRITE_REMEDY
from dropsde.results.netcdf import RESULTS_FILE
from dropsde.runner.execute import simulate
from dropsde.runner.job import Job, Simulation, Task
from dropsde.runner.plan import Plan
from dropsde.runner.recording import Recording
from dropsde.runner.start import hidden_state_in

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


def first_steps(plan: Plan) -> dict[str, list[float]]:
    """Return the first gradient of each job that trains with a user's code, by the job's key.

    This is the first time that the code runs on real data, so its faults show here.
    """
    gradients = {}
    for job, footprint in plan.footprints.items():
        if isinstance(job.method, Simulation) and (job.cell.model.code or job.cell.criterion.code):
            task = Task((job,), (0,), footprint)
            state = task.start(batch := task.batch())
            with torch.no_grad():
                gradient = next_gradient(batch, state)(state.weights)
            gradients[job.key] = position_of(batch.model, gradient).flatten().tolist()
    _sources(plan)  # What the builders have imported is watched from now on.
    return gradients


def gather_evidence(plan: Plan) -> Evidence:
    """Run today's code once for each job, and take the checksums of the files that it imports."""
    gradients = first_steps(plan)
    return Evidence(_sources(plan), gradients)


def reconcile(plan: Plan, store: FolderStore, today: Evidence, overwrite: bool) -> None:
    """Leave in `store` only those cells of users' code that today's code would give again.

    If the code has changed, the folder is refused. Cells that cannot be confirmed are removed, and
    under `overwrite` all are. Then today's evidence is stored.
    """
    if not (jobs := [job for job in plan.footprints if job.cell.code]):
        return
    for job in jobs if overwrite else _unconfirmed(jobs, plan, store, today):
        store.discard(job.key)
    if overwrite:
        # The analyses' experiments ran that code too, and an interruption must not revive it.
        store.keep_only(plan.keys)
        for batch in store.unfinished_batches():
            if batch.keys[0] not in plan.keys:
                store.discard(batch.keys[0])
        (store.folder.parent / RESULTS_FILE).unlink(missing_ok=True)
    write_record(store.folder / _FILE, {"evidence": json.dumps(asdict(today))})


def _unconfirmed(jobs: list[Job], plan: Plan, store: FolderStore, today: Evidence) -> list[Job]:
    """List the jobs whose stored paths cannot be checked. Raise an error if one fails its check."""
    record = read_record(store.folder / _FILE)
    stored = Evidence(**json.loads(record["evidence"])) if record else Evidence()
    edited = [name for name, now in today.sources.items() if stored.sources.get(name, now) != now]
    unfinished = {key for batch in store.unfinished_batches() for key in batch.keys}
    unconfirmed = []
    for job in jobs:
        path, first_step = store.gathered(job.key, [0], bool), stored.first_steps.get(job.key)
        if not (path or first_step or job.key in unfinished):
            continue
        if edited:
            raise _changed(store, f"the imported module {edited[0]} has been edited")
        if first_step and _differ(today.first_steps[job.key], first_step, job):
            raise _changed(store, "the first step comes out otherwise")
        if not isinstance(job.method, Simulation):
            continue
        task = Task((job,), (0,), plan.footprints[job])
        lacks_evidence = job.key in today.first_steps and not first_step
        # What a module does once it has built up hidden state cannot be replayed.
        if hidden_state_in(path) or (lacks_evidence and not path):
            unconfirmed.append(job)
        elif lacks_evidence and not _repeats_its_start(task, path):
            raise _changed(store, "the first steps come out otherwise")
        elif name := _unrepeated_measurement(task, path):
            raise _changed(store, f"the stored weights now give another {name}")
    return unconfirmed


def _changed(store: FolderStore, cause: str) -> InputError:
    problem = f"{store.folder.parent.name} holds results of other code: {cause}."
    return InputError(f"{problem} {OVERWRITE_REMEDY}")


def _sources(plan: Plan) -> dict[str, str]:
    """Return the checksums of the user's imported files, by the names of their modules.

    The scripts that started this run are left out, since they may change to ask for more cells.
    """
    if not (jobs := [job for job in plan.footprints if job.cell.code]):
        return {}
    callers = {Path(frame.filename) for frame in inspect.stack(0)}
    files = {name: file for name, file in imported_files().items() if file not in callers}
    for file in {file for job in jobs for file in job.cell.code_files.values()}:
        files |= files_imported_by(file)
    files.pop("__main__", None)
    return {name: file_checksum(file) for name, file in files.items()}


def _repeats_its_start(task: Task, path: Arrays) -> bool:
    """Train up to the first snapshot after the start, and tell whether the loss is as stored."""
    job, whole = task.jobs[0], task.footprint.timeline
    steps = whole.snapshots[1]
    short = replace(whole, steps=steps, duration=steps * whole.dt, snapshots=(0, steps))
    batch = task.batch(timeline=short)
    recording = Recording(batch, {"loss": measurements_of(batch.measured)[0]["loss"]})
    losses = simulate(engine_of(job.cell)(batch), task.start(batch), recording)["loss"]
    today = np.nan_to_num(losses[0, 0], posinf=0)
    stored = np.nan_to_num(path["loss"][0, :2], posinf=0)
    rounding = 100 * np.finfo(stored.dtype).eps * abs(stored[0])
    limit = _SHARE_OF_CHANGE[job.cell.precision] * abs(stored[1] - stored[0]) + rounding
    return bool(abs(today - stored).max() <= limit)


def _unrepeated_measurement(task: Task, path: Arrays) -> str:
    """Name a measurement that the last stored weights no longer give, if there is one."""
    if "_weights" not in path or path["diverged"].any():
        return ""
    job, whole = task.jobs[0], task.footprint.timeline
    # The end is measured twice, with its own time and noise, to see which measurements are random.
    batch = task.batch(timeline=replace(whole, snapshots=(whole.steps, whole.steps)))
    state, measurements = batch.start(), measurements_of(batch.measured)[0]
    state.step += whole.steps
    for name, tensor in state.tensors().items():
        if name in path and path[name].shape == tensor.shape[1:]:
            tensor[0] = torch.as_tensor(path[name])
    names = [name for name in ("loss", "test_loss", *job.cell.record.functions) if name in path]
    recording = Recording(batch, {name: measurements[name] for name in names})
    for snapshot in (0, 1):
        recording.add(snapshot, state)
    for name in recording.arrays.keys() & names:
        (first, second), stored = recording.arrays[name][0, 0, :2], path[name][0]
        # Near 0, a value is mostly rounding, so its size at the start sets a floor.
        floor = 0.01 * _TOLERANCE[job.cell.precision] * np.linalg.norm(stored[0])
        is_random = _differ(first, second, job)
        if not is_random and _differ(first, stored[-1], job, floor):
            return name
    return ""


def _differ(today: ArrayLike, stored: ArrayLike, job: Job, floor: float = 0.0) -> bool:
    """Tell whether two arrays differ by more than the job's rounding, plus `floor`."""
    new, old = (np.nan_to_num(np.ravel(values), posinf=0, neginf=0) for values in (today, stored))
    if new.shape != old.shape:
        return True
    limit = _TOLERANCE[job.cell.precision] * np.linalg.norm(old) + floor
    return bool(np.linalg.norm(new - old) > limit)
