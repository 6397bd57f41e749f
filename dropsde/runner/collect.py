"""From the jobs' recordings to the labelled results."""

import json
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dropsde.errors import Failure
from dropsde.results import FORMAT_VERSION, NOISY
from dropsde.results.cells import CellStore
from dropsde.runner.job import Footprint, Job
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step
from dropsde.scenario import Scenario
from dropsde.scenario.measurements import Measurement
from dropsde.scenario.sweep import Index
from dropsde.version import VERSION, source_digest

_LIBRARIES = ("torch", "torchsde", "numba", "numpy")
_HINTS = 3
# Text that a job may store for each of its paths.
NOTES = "declined", "fault", "flag"
# Beside the notes stand the numbers of the replicas that were read.
FOUND = "found"


def collect(plan: Plan, store: CellStore, failures: dict[Job, Failure]) -> xr.DataTree:
    scenario, groups = plan.scenario, {}
    faults: dict[str, None] = {}
    lost: list[str] = []
    for role, jobs in plan.jobs.items():
        keys = {at: job.key for at, job in jobs.items()}
        times = {job.key: plan.footprints[job].timeline.times for job in set(jobs.values())}
        layout = Layout(scenario, plan.measurements, plan.extents)
        groups[role], notes = assemble(layout, keys, times, store, repeat_in_place=role != NOISY)
        faults |= dict.fromkeys(sum(notes["fault"].values(), Counter()))
        lost += [
            f"{_where(plan, role, at)} is NaN where its files were removed from the folder during "
            "the run. The same command computes it again."
            for at, job in jobs.items()
            if job not in failures and notes[FOUND][job.key].total() < len(plan.replicas_of(job))
        ]
        texts = {
            "declined": _reasons_to_decline(sum(notes["declined"].values(), Counter())),
            "flags": _reasons_to_doubt(plan, keys, notes["flag"]),
        }
        groups[role].attrs |= {name: text for name, text in texts.items() if text}

    problems = [
        f"{_where(plan, role, at)} failed: {failures[job].summary}"
        for role, jobs in plan.jobs.items()
        for at, job in jobs.items()
        if job in failures
    ]
    problems += lost[:_HINTS]
    problems += [f"{fault} Its values are NaN where it failed." for fault in faults]
    problems += _divergences(plan, groups)
    noisy = plan.jobs[NOISY].values()
    versions = [f"dropsde {VERSION}", f"python {platform.python_version()}"]
    groups[NOISY].attrs = {
        "format_version": FORMAT_VERSION,
        "scenario": scenario.to_yaml(),
        "versions": _listed([*versions, *(f"{name} {version(name)}" for name in _LIBRARIES)]),
        "source": source_digest(),
        "engine": _listed(job.cell.engine for job in noisy),
        "device": _listed(job.cell.device for job in noisy),
        "cell_keys": " ".join(plan.keys),
        "jobs": json.dumps({k: [job.key for job in v.values()] for k, v in plan.jobs.items()}),
        "shapes": json.dumps([_shape_of(plan.footprints[job]) for job in noisy]),
        "data": plan.data_read,
        "problems": "\n".join(problems),
    }
    return xr.DataTree.from_dict(
        {"/" if role == NOISY else role: data for role, data in groups.items()}
    )


def _reasons_to_decline(reasons: Counter[str]) -> str:
    return " ".join(
        f"For {count} of {reasons.total()} paths, {reason}."
        for reason, count in sorted(reasons.items())
        if reason
    )


def _reasons_to_doubt(plan: Plan, keys: dict[Index, str], flags: dict[str, Counter[str]]) -> str:
    """Name the cells in which at least half of the predicted paths are flagged."""
    cells: dict[str, list[str]] = {}
    for at, key in keys.items():
        counts = flags.get(key, Counter()).copy()
        if counts.pop("", 0) <= counts.total() > 0:
            cells.setdefault(counts.most_common(1)[0][0], []).append(plan.scenario.name_of(at))
    sentences = []
    for reason, names in cells.items():
        listed = "; ".join(names[:_HINTS]) + "; and others" * (len(names) > _HINTS)
        where = f" in {len(names)} of {len(keys)} cells ({listed})" if len(keys) > 1 else ""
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
        for job, (where, flags) in list(diverged.items())[:_HINTS]
    ]
    if len(diverged) > _HINTS:
        lines.append(f"Replicas diverged in {len(diverged) - _HINTS} more runs; see `diverged`.")
    return lines


def _advice_on_the_step(job: Job, footprint: Footprint, replica: int) -> str:
    """Suggest a smaller step. The limit at the start is named only if the step passes it."""
    dynamics = job.cell.dynamics
    key, asked = dynamics.step_key, getattr(dynamics, dynamics.step_key)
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
    name = "The run" if role == NOISY else f"The {role} baseline"
    return f"{name} at {plan.scenario.name_of(at)}" if at else name


def _shape_of(footprint: Footprint) -> dict | None:
    """Return what `trained_module` must know of the data, for a cell that keeps its weights."""
    return asdict(footprint.shape) if footprint.shape and "parameter" in footprint.extents else None


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))


class Layout(NamedTuple):
    """What all groups of the results share. `extents` has the longest of each dimension."""

    scenario: Scenario
    measurements: dict[str, Measurement]
    extents: dict[str, int]


def assemble(
    layout: Layout,
    keys: dict[Index, str],
    times: dict[str, list[float]],
    store: CellStore,
    repeat_in_place: bool,
) -> tuple[xr.Dataset, dict[str, dict[str, Counter[str]]]]:
    """Return one group of the results, and of each kind of note a count by the job's key.

    What is ragged or was not computed is NaN.
    With `repeat_in_place`, an axis along which all jobs are the same takes no memory, at the
    price of read-only arrays. A baseline is the same along most axes.
    """
    scenario, measurements, extents = layout
    axes = [axis.name for axis in scenario.axes]
    grid = _on_grid(scenario, keys)
    stored = _without_repeats(grid) if repeat_in_place else grid
    extents = extents | {"snapshot": max(map(len, times.values()))}
    dims = {name: ("snapshot",) * each.evolves + each.dims for name, each in measurements.items()}
    dtype = np.result_type(*{cell.precision for cell in scenario.cells.values()})
    paths = (*stored.shape, scenario.replicas)

    def blank(name: str) -> np.ndarray:
        return np.full((*paths, *(extents[dim] for dim in dims[name])), np.nan, dtype)

    arrays = {name: blank(name) for name in ("loss", "noisy_loss", "regularizer")}
    recorded: set[str] = set()
    arrays["diverged"] = np.zeros(paths, bool)
    notes: dict[str, dict[str, Counter[str]]] = {name: {} for name in NOTES}
    found: dict[str, Counter[str]] = {key: Counter() for key in stored.flat}
    for at, key in np.ndenumerate(stored):
        counts: dict[str, Counter[str]] = {name: Counter() for name in NOTES}
        for piece in store.pieces(key):
            wanted = piece["replica"] < scenario.replicas
            found[key] |= Counter(map(str, piece["replica"][wanted].tolist()))
            for name in piece.keys() & notes.keys():
                counts[name].update(piece[name][wanted].tolist())
                notes[name][key] = counts[name]
            recorded |= piece.keys()
            for name in piece.keys() & measurements.keys():
                if name not in arrays:
                    arrays[name] = blank(name)
                place: Any = (piece["replica"][wanted], *map(slice, piece[name].shape[1:]))
                arrays[name][at][place] = piece[name][wanted]

    # A theory has only the variables that it predicts.
    if "flagged" in recorded and "noisy_loss" not in recorded:
        del arrays["noisy_loss"]

    variables = {}
    for name in filter(arrays.__contains__, measurements):
        array = arrays[name]
        if stored.shape != grid.shape:
            array = np.broadcast_to(array, grid.shape + array.shape[grid.ndim :])
        variables[name] = xr.Variable([*axes, "replica", *dims[name]], array)

    time = _time(axes, grid, times, extents["snapshot"])
    variables["penalty"] = variables["regularizer"] * _variance_at(time, scenario).astype(dtype)
    for name, variable in variables.items():
        variable.attrs["long_name"] = measurements[name].label
    coordinates: dict[str, Any] = {axis.name: list(axis.labels) for axis in scenario.axes}
    coordinates["replica"] = np.arange(scenario.replicas)
    coordinates |= {
        dim: np.arange(extents[dim]) for name in arrays for dim in measurements[name].dims
    }
    coordinates["time"] = time
    return xr.Dataset(variables, coordinates), notes | {FOUND: found}


def _on_grid(scenario: Scenario, values: dict[Index, Any]) -> np.ndarray:
    grid = np.empty([len(axis.labels) for axis in scenario.axes], object)
    for at, value in values.items():
        grid[at] = value
    return grid


def _without_repeats(grid: np.ndarray) -> np.ndarray:
    for axis in range(grid.ndim):
        first = grid.take([0], axis)
        grid = first if (grid == first).all() else grid
    return grid


def _time(
    axes: list[str], grid: np.ndarray, times: dict[str, list[float]], count: int
) -> xr.Variable:
    """Along `snapshot`, and along only those axes on which the cells' times differ."""
    table = np.full((*grid.shape, count), np.nan)
    for at, key in np.ndenumerate(grid):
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
        variances[at] = cell.noise.process.variance(by_cell.values[at])
    return xr.Variable(by_cell.dims, variances)
