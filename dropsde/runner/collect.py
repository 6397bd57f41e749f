"""From the jobs' recordings to the labelled results."""

import platform
from collections import Counter
from collections.abc import Iterable
from importlib.metadata import version

import numpy as np
import xarray as xr

from dropsde.results import FORMAT_VERSION, NOISY
from dropsde.results.assemble import assemble
from dropsde.results.cells import CellStore
from dropsde.results.notebook import Results
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step
from dropsde.version import VERSION

_LIBRARIES = ("torch", "torchsde", "numba", "numpy")
_HINTS = 3


def collect(plan: Plan, store: CellStore, failures: dict[Job, str]) -> xr.DataTree:
    scenario = plan.scenario
    groups = {}
    for role, jobs in plan.jobs.items():
        keys = {at: job.key for at, job in jobs.items()}
        times = {job.key: plan.footprints[job].schedule.times for job in set(jobs.values())}
        groups[role] = assemble(
            scenario, keys, times, plan.extents, store, repeat_in_place=role != NOISY
        )

        if reasons := _reasons_to_decline(set(keys.values()), store, role):
            groups[role].attrs["declined"] = reasons

    problems = [
        f"{_where(plan, role, at)} failed: {failures[job]}"
        for role, jobs in plan.jobs.items()
        for at, job in jobs.items()
        if job in failures
    ]
    problems += _divergences(plan, groups)
    noisy = plan.jobs[NOISY].values()
    versions = [f"dropsde {VERSION}", f"python {platform.python_version()}"]
    groups[NOISY].attrs = {
        "format_version": FORMAT_VERSION,
        "scenario": scenario.to_yaml(),
        "versions": _listed([*versions, *(f"{name} {version(name)}" for name in _LIBRARIES)]),
        "engine": _listed(job.cell.engine for job in noisy),
        "device": _listed(job.cell.device for job in noisy),
        "cell_keys": " ".join(plan.keys),
        "problems": "\n".join(problems),
    }
    return Results.from_dict(
        {"/" if role == NOISY else role: data for role, data in groups.items()}
    )


def _reasons_to_decline(keys: set[str], store: CellStore, role: str) -> str:
    if role not in ("katzenberger", "limit"):
        return ""
    reasons = Counter(
        reason
        for key in keys
        for piece in store.pieces(key)
        for reason in piece["declined"].tolist()
    )
    return " ".join(
        f"For {count} of {reasons.total()} paths, {reason}."
        for reason, count in sorted(reasons.items())
        if reason
    )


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
        step, limit = getattr(job.cell.dynamics, key), stable_step(job, int(flags.argmax()))
        lines.append(
            f"{where}: {flags.sum()} of {len(flags)} replicas diverged and are left out of the "
            f"means. At the start, dynamics.{key} is stable below about {limit:.2g}; "
            f"try {np.fmin(limit, step) / 4:.1g} in place of {step:g}."
        )
    if len(found) > _HINTS:
        lines.append(f"Replicas diverged in {len(found) - _HINTS} more runs; see `diverged`.")
    return lines


def _where(plan: Plan, role: str, at: tuple[int, ...]) -> str:
    name = "The run" if role == NOISY else f"The {role} baseline"
    return f"{name} at {plan.scenario.name_of(at)}" if at else name


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words))
