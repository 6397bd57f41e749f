"""Collecting the jobs' stored recordings into the results, laid out along the sweep's axes."""

import json
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from dropsde.data.source import load_data
from dropsde.errors import Failure
from dropsde.results import FORMAT_VERSION, NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.runner.job import Footprint, Job
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step
from dropsde.scenario import Scenario
from dropsde.scenario.schedule import Scheduled, peak_of
from dropsde.scenario.sweep import Index
from dropsde.version import VERSION, source_digest

_LIBRARIES = ("torch", "torchsde", "numba", "numpy")
# A message names at most so many cells.
_MOST_NAMED = 3


@dataclass
class _StoredJob:
    """What was found in the store for one job, apart from its numbers."""

    replicas: set[int] = field(default_factory=set)
    # Three kinds of text that a job may store for each path, with the number of paths that have
    # each text: why a theory stopped, why it is outside its range, and why a measurement failed.
    notes: dict[str, Counter[str]] = field(
        default_factory=lambda: {name: Counter() for name in ("declined", "flag", "fault")}
    )


def collect(plan: Plan, store: CellStore, failures: dict[Job, Failure]) -> xr.DataTree:
    """Return the results of a plan: the noisy runs at the root, and a child for each baseline.

    The attribute `problems` has a line for each thing that went wrong, such as the `failures`.
    """
    groups: dict[str, xr.Dataset] = {}
    faults: Counter[str] = Counter()
    lost: list[str] = []
    for role, jobs in plan.jobs.items():
        groups[role], stored = _group_of(plan, role, store)
        declined: Counter[str] = Counter()
        for stored_job in stored.values():
            declined += stored_job.notes["declined"]
            faults += stored_job.notes["fault"]
        flags = {at: stored[job.key].notes["flag"] for at, job in jobs.items()}
        texts = {"declined": _reasons_to_decline(declined), "flags": _reasons_to_doubt(plan, flags)}
        groups[role].attrs |= {name: text for name, text in texts.items() if text}
        if any(
            job.method.passes(job.cell).draws > job.cell.dynamics.draws for job in jobs.values()
        ):
            groups[role].attrs["sampled"] = "Its mean over the noise is taken over a few draws."
        lost += [
            f"{_where(plan, role, at)} is NaN where its files were removed from the folder during "
            "the run. The same command computes it again."
            for at, job in jobs.items()
            if job not in failures and len(stored[job.key].replicas) < len(plan.replicas_of(job))
        ]
    problems = [
        f"{_where(plan, role, at)} failed: {failures[job].summary}"
        for role, jobs in plan.jobs.items()
        for at, job in jobs.items()
        if job in failures
    ]
    problems += lost[:_MOST_NAMED]
    problems += [f"{fault} Its values are NaN where it failed." for fault in faults]
    problems += _divergences(plan, groups)
    groups[NOISY].attrs = _attributes(plan) | {"problems": "\n".join(problems)}
    return xr.DataTree.from_dict(
        {"/" if role == NOISY else role: group for role, group in groups.items()}
    )


def _attributes(plan: Plan) -> dict[str, object]:
    """Return what the results say about how they were made."""
    noisy = plan.jobs[NOISY].values()
    versions = [f"dropsde {VERSION}", f"python {platform.python_version()}"]
    keys = {role: [job.key for job in jobs.values()] for role, jobs in plan.jobs.items()}
    sources = [job.cell.data for job in noisy]
    return {
        "format_version": FORMAT_VERSION,
        "scenario": plan.scenario.to_yaml(),
        "versions": _listed([*versions, *(f"{name} {version(name)}" for name in _LIBRARIES)]),
        "source": source_digest(),
        "engine": _listed(job.cell.engine for job in noisy),
        "device": _listed(job.cell.device for job in noisy),
        "cell_keys": " ".join(plan.keys),
        "jobs": json.dumps(keys),
        "shapes": json.dumps([_shape_of(plan.footprints[job]) for job in noisy]),
        "data": plan.data_read,
        "data_checksums": json.dumps([data and load_data(data).checksum for data in sources]),
    }


def _reasons_to_decline(reasons: Counter[str]) -> str:
    """Say for how many paths a theory gave up, and why. An empty reason means that it did not."""
    return " ".join(
        f"For {count} of {reasons.total()} paths, {reason}."
        for reason, count in sorted(reasons.items())
        if reason
    )


def _reasons_to_doubt(plan: Plan, flags: dict[Index, Counter[str]]) -> str:
    """Name the cells in which at least half of the predicted paths are flagged, and say why."""
    cells: dict[str, list[str]] = {}
    for at, reasons in flags.items():
        counts = reasons.copy()
        if counts.pop("", 0) <= counts.total() > 0:
            cells.setdefault(counts.most_common(1)[0][0], []).append(plan.scenario.name_of(at))
    sentences = []
    for reason, names in cells.items():
        listed = "; ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += "; and others"
        where = f" in {len(names)} of {len(flags)} cells ({listed})" if len(flags) > 1 else ""
        sentences.append(f"It is outside its range{where}, because {reason}.")
    return " ".join(sentences)


def _divergences(plan: Plan, groups: dict[str, xr.Dataset]) -> list[str]:
    """Say, for the first few jobs with diverged replicas, how many there are and what to try."""
    diverged: dict[Job, tuple[str, np.ndarray]] = {}
    for role, jobs in plan.jobs.items():
        flags = groups[role]["diverged"].values
        for at, job in jobs.items():
            if flags[at].any():
                diverged.setdefault(job, (_where(plan, role, at), flags[at]))
    lines = [
        f"{where}: {flags.sum()} of {len(flags)} replicas diverged and are left out of the means. "
        + _advice_on_the_step(job, plan.footprints[job], int(flags.argmax()))
        for job, (where, flags) in list(diverged.items())[:_MOST_NAMED]
    ]
    if len(diverged) > _MOST_NAMED:
        lines.append(
            f"Replicas diverged in {len(diverged) - _MOST_NAMED} more runs; see `diverged`."
        )
    return lines


def _advice_on_the_step(job: Job, footprint: Footprint, replica: int) -> str:
    """Suggest a smaller step. The limit at the start is named only if the step passes it."""
    if job.method.why_it_diverges:
        return job.method.why_it_diverges
    dynamics = job.cell.dynamics
    key, asked = dynamics.step_key, peak_of(getattr(dynamics, dynamics.step_key))
    # Under sub-steps, a flow takes shorter steps than the scenario says.
    taken = footprint.timeline.dt if dynamics.is_continuous else asked
    limit = stable_step(job, footprint, replica)
    if limit < taken:
        shown = min(float(f"{limit:.2g}"), taken)
        advice = f"At the start, dynamics.{key} is stable below about {shown:g}; try"
    elif np.isfinite(limit):
        advice = f"The step is stable at the start, but not later. For dynamics.{key}, try"
    else:
        advice = f"For dynamics.{key}, try"
    return f"{advice} {np.fmin(limit, taken) / 4:.1g} in place of {asked:g}."


def _where(plan: Plan, role: str, at: tuple[int, ...]) -> str:
    """Name one cell's run or baseline, for the start of a sentence."""
    name = "The run" if role == NOISY else f"The {role} baseline"
    return f"{name} at {plan.scenario.name_of(at)}" if at else name


def _shape_of(footprint: Footprint) -> dict | None:
    """Return what `trained_module` must know of the data, for a cell that keeps its weights."""
    return asdict(footprint.shape) if footprint.shape and "parameter" in footprint.extents else None


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


def _group_of(plan: Plan, role: str, store: CellStore) -> tuple[xr.Dataset, dict[str, _StoredJob]]:
    """Return the noisy runs or one baseline as a dataset, and what was stored under each key.

    Variables are (swept keys..., replica, snapshot, ...), with NaN where cells are ragged or were
    not computed. A baseline is the same along most axes. It repeats there without taking memory, so
    its arrays are read-only.
    """
    scenario, measurements, jobs = plan.scenario, plan.measurements, plan.jobs[role]
    axes = [axis.name for axis in scenario.axes]
    keys = np.empty([len(axis.labels) for axis in scenario.axes], object)
    for at, job in jobs.items():
        keys[at] = job.key
    times = {job.key: plan.footprints[job].timeline.times for job in set(jobs.values())}
    extents = plan.extents | {"snapshot": max(map(len, times.values()))}
    dims = {
        name: ("snapshot", *measurement.dims) if measurement.evolves else measurement.dims
        for name, measurement in measurements.items()
    }
    shapes = {name: [extents.get(dim, 0) for dim in dims[name]] for name in dims}
    distinct = keys if role == NOISY else _without_repeats(keys)
    arrays, stored = _read_arrays(scenario, distinct, shapes, store)

    variables = {}
    for name in filter(arrays.__contains__, measurements):
        array = arrays[name]
        if distinct.shape != keys.shape:
            array = np.broadcast_to(array, keys.shape + array.shape[keys.ndim :])
        variables[name] = xr.Variable([*axes, "replica", *dims[name]], array)
    time = _time(axes, keys, times, extents["snapshot"])
    regularizer = variables["regularizer"]
    variables["penalty"] = regularizer * _variance_at(time, scenario).astype(regularizer.dtype)
    for name, variable in variables.items():
        variable.attrs["long_name"] = measurements[name].label

    coordinates: dict[str, object] = {axis.name: list(axis.labels) for axis in scenario.axes}
    for axis in scenario.axes:
        coordinates |= {other.name: (axis.name, list(other.labels)) for other in axis.companions}
    coordinates["replica"] = np.arange(scenario.replicas)
    coordinates |= {
        dim: np.arange(extents[dim]) for name in arrays for dim in measurements[name].dims
    }
    coordinates["time"] = time
    return xr.Dataset(variables, coordinates), stored


def _read_arrays(
    scenario: Scenario, keys: np.ndarray, shapes: dict[str, list[int]], store: CellStore
) -> tuple[Arrays, dict[str, _StoredJob]]:
    """Read the jobs of an array of keys, into arrays of (*keys.shape, replica, *shapes[name])."""
    dtype = np.result_type(*{cell.precision for cell in scenario.cells.values()})
    paths = (*keys.shape, scenario.replicas)

    def blank(name: str) -> np.ndarray:
        return np.full((*paths, *shapes[name]), np.nan, dtype)

    arrays = {name: blank(name) for name in ("loss", "noisy_loss", "regularizer")}
    arrays["diverged"] = np.zeros(paths, bool)
    recorded: set[str] = set()
    stored: dict[str, _StoredJob] = {}
    for at, key in np.ndenumerate(keys):
        stored[key] = stored_job = _StoredJob()
        for piece in store.pieces(key):
            wanted = piece["replica"] < scenario.replicas
            replicas = piece["replica"][wanted]
            stored_job.replicas.update(replicas.tolist())
            for name in piece.keys() & stored_job.notes.keys():
                stored_job.notes[name].update(piece[name][wanted].tolist())
            recorded |= piece.keys()
            for name in piece.keys() & shapes.keys():
                if name not in arrays:
                    arrays[name] = blank(name)
                place: Any = (replicas, *map(slice, piece[name].shape[1:]))
                arrays[name][at][place] = piece[name][wanted]
    # A theory has only the variables that it predicts.
    if "flagged" in recorded and "noisy_loss" not in recorded:
        del arrays["noisy_loss"]
    return arrays, stored


def _without_repeats(keys: np.ndarray) -> np.ndarray:
    """Shorten to length 1 each axis along which the keys do not change."""
    for axis in range(keys.ndim):
        first = keys.take([0], axis)
        keys = first if (keys == first).all() else keys
    return keys


def _time(
    axes: list[str], keys: np.ndarray, times: dict[str, list[float]], count: int
) -> xr.Variable:
    """Return the times of the snapshots, along only those axes on which cells' times differ."""
    table = np.full((*keys.shape, count), np.nan)
    for at, key in np.ndenumerate(keys):
        table[at][: len(times[key])] = times[key]
    time = xr.Variable([*axes, "snapshot"], table)
    for axis in axes:
        first = time.isel({axis: 0})
        time = first if time.broadcast_equals(first) else time
    return time


def _variance_at(time: xr.Variable, scenario: Scenario) -> xr.Variable:
    """Return the variance with which each cell's `noise` acts, as (*axes, snapshot)."""
    sizes = {axis.name: len(axis.labels) for axis in scenario.axes}
    by_cell = time.set_dims(sizes | {"snapshot": time.sizes["snapshot"]})
    variances = np.zeros(by_cell.shape)
    for at, cell in scenario.cells.items():
        times = by_cell.values[at]
        curve_of = partial(Scheduled.over, start=np.nanmin(times), stop=np.nanmax(times))
        variances[at] = cell.noise.process_along(curve_of).variance(times)
    return xr.Variable(by_cell.dims, variances)
