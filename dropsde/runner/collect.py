"""From the jobs' recordings to the labelled results."""

import json
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from importlib.metadata import version

import numpy as np
import xarray as xr

from dropsde.errors import Failure
from dropsde.results import FORMAT_VERSION, NOISY
from dropsde.results.assemble import FOUND, Layout, assemble
from dropsde.results.cells import CellStore
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step
from dropsde.runner.task import Footprint
from dropsde.scenario.grid import Index
from dropsde.version import VERSION, source_digest

_LIBRARIES = ("torch", "torchsde", "numba", "numpy")
_HINTS = 3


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
    found: dict[Job, tuple[str, np.ndarray]] = {}
    for role, jobs in plan.jobs.items():
        flags = groups[role]["diverged"].values
        for at, job in jobs.items():
            if flags[at].any():
                found.setdefault(job, (_where(plan, role, at), flags[at]))
    lines = []
    for job, (where, flags) in list(found.items())[:_HINTS]:
        key = job.cell.dynamics.step_key
        step = getattr(job.cell.dynamics, key)
        limit = stable_step(job, plan.footprints[job], int(flags.argmax()))
        advice = f"At the start, dynamics.{key} is stable below about {limit:.2g}; try"
        lines.append(
            f"{where}: {flags.sum()} of {len(flags)} replicas diverged and are left out of the "
            f"means. {advice if np.isfinite(limit) else f'For dynamics.{key}, try'} "
            f"{np.fmin(limit, step) / 4:.1g} in place of {step:g}."
        )
    if len(found) > _HINTS:
        lines.append(f"Replicas diverged in {len(found) - _HINTS} more runs; see `diverged`.")
    return lines


def _where(plan: Plan, role: str, at: tuple[int, ...]) -> str:
    name = "The run" if role == NOISY else f"The {role} baseline"
    return f"{name} at {plan.scenario.name_of(at)}" if at else name


def _shape_of(footprint: Footprint) -> dict | None:
    """Return what `trained_module` must know of the data, for a cell that keeps its weights."""
    return asdict(footprint.shape) if footprint.shape and "parameter" in footprint.extents else None


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))
