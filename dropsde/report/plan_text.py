"""The plan of a run in words, as `check` prints it and `run` begins with it.

Each function returns lines of a heading and a text. This is the one module of the report that works
on a live plan, and so needs torch.
"""

import math
from collections.abc import Iterable, Sequence

from rich.filesize import decimal

from dropsde.objectives.base import build_objective
from dropsde.objectives.sites import words_for
from dropsde.registry import ANALYSES
from dropsde.report.terminal import wrapped
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.runner.checkpoint import saved_step
from dropsde.runner.job import Task
from dropsde.runner.plan import Plan
from dropsde.runner.stability import stable_step
from dropsde.scenario import Scenario
from dropsde.scenario.dynamics import MAX_DECAY_PER_STEP
from dropsde.scenario.sweep import Index
from dropsde.wording import counted, label_text

_MARGIN = " " * 13
_MOST_NAMES = 8


def describe_plan(plan: Plan) -> str:
    """Say what will be run, on which engine, in how much memory and on which time scales."""
    scenario = plan.scenario
    cells, replicas = len(scenario.cells), scenario.replicas
    grid = " x ".join(
        f"{len(axis.labels)} {' with '.join(other.name for other in axis.coordinates)}"
        for axis in scenario.axes
    )
    lines = {
        "cells": f"{cells:,} ({grid or 'no sweep'}), each with {counted(replicas, 'replica')}: "
        f"{counted(cells * replicas, 'training run')}",
        "baselines": ", ".join(scenario.baselines) or "none",
        "model": "; ".join(
            sorted({footprint.remark for footprint in plan.footprints.values()} - {""})
        ),
        "data": plan.data_read,
        "steps": _steps(plan),
        "engine": "; ".join(map(str, plan.choices)),
        "memory": f"about {decimal(plan.peak_bytes)} in all, with {decimal(plan.recorded_bytes)} "
        f"of recordings and {decimal(plan.working_bytes)} to advance one run",
        "time scales": _time_scales(plan),
        "schedules": _schedules(plan),
    }
    for heading, remark in plan.remarks.items():
        lines[heading] = "; ".join(filter(None, [lines.get(heading), remark]))
    return _aligned({name: text for name, text in lines.items() if text})


def describe_resuming(plan: Plan, tasks: Sequence[Task], store: CellStore) -> str:
    """Say what a folder already holds. `tasks` are those that remain to be done."""
    paths, lines = len(plan.footprints) * plan.scenario.replicas, []
    if reused := paths - sum(len(task.jobs) * len(task.replicas) for task in tasks):
        lines.append(f"{reused:,} of {paths:,} paths are already stored")
        chosen = {job.placement for job in plan.footprints}
        if others := [
            engine for engine in plan.computed_by(store, plan.footprints) if engine not in chosen
        ]:
            lines.append(f"they include paths computed by {', '.join(map(str, others))}")
    if any(saved_step(task, store) is not None for task in tasks):
        lines.append("an interrupted batch goes on from its checkpoint")
    return "\n".join(_aligned({"resuming": line}) for line in lines)


def describe_places(plan: Plan) -> str:
    """List where noise may act in the first cell of each kind of model, and where it does."""
    cells = [job.cell for job in plan.jobs[NOISY].values()]
    lines = []
    for cell in {cell.model.kind: cell for cell in reversed(cells)}.values():
        objective = build_objective(cell, [0])
        for word, places in words_for(objective.places).items():
            alone = [place.name for place in places] == [word]
            listed = ", ".join(map(str, places))
            lines.append(listed if alone else f"{word}: {listed}")
        for key in cell.noises:
            if names := [site.place.name for site in objective.sites if site.key == key]:
                lines.append(f"-> {key} is at {', '.join(names)}")
    return _listing("places", lines)


def describe_theories(plan: Plan) -> str:
    """Say where each theory will be declined or flagged, and why, as far as the settings tell."""
    objections, doubts = {}, {}
    for name in plan.scenario.baselines:
        jobs = plan.jobs[name]
        # Many cells share one baseline, and a reason may take a while to find.
        objected = {job: job.method.objection(job) for job in set(jobs.values())}
        doubted = {job: job.method.doubt(job) for job, reason in objected.items() if not reason}
        objections[name] = {at: objected[job] for at, job in jobs.items()}
        doubts[name] = {at: doubted.get(job) for at, job in jobs.items()}
    for name in plan.scenario.analyses:
        theory, declined = f"the prediction of {name}", ANALYSES[name].objections(plan)
        objections[theory] = declined
        doubts[theory] = {
            at: reason for at, reason in ANALYSES[name].doubts(plan).items() if not declined.get(at)
        }
    listings = (
        _listing("declined", _by_reason(plan.scenario, objections)),
        _listing("flagged", _by_reason(plan.scenario, doubts)),
    )
    return "\n".join(filter(None, listings))


def _by_reason(scenario: Scenario, theories: dict[str, dict[Index, str | None]]) -> list[str]:
    """Return a line for each theory and reason, which counts and names the cells."""
    lines, total = [], len(scenario.cells)
    for theory, reasons in theories.items():
        for reason in dict.fromkeys(filter(None, reasons.values())):
            cells = [at for at in reasons if reasons[at] == reason]
            names = f" ({_names_of(scenario, cells)})" if len(cells) < total else ""
            lines.append(f"{theory}, in {len(cells)} of {total} cells{names}: {reason}")
    return lines


def _names_of(scenario: Scenario, cells: list[Index]) -> str:
    """Name cells that fill a block of the sweep by its labels, and any others one by one."""
    along_axes = [sorted(set(positions)) for positions in zip(*cells, strict=True)]
    if math.prod(map(len, along_axes)) > len(cells):
        names = [scenario.name_of(at) for at in cells[:_MOST_NAMES]]
        if len(cells) > _MOST_NAMES:
            names.append(f"and {len(cells) - _MOST_NAMES} more")
        return "; ".join(names)
    return ", ".join(
        f"{axis.name}={' or '.join(label_text(axis.labels[k]) for k in positions)}"
        for axis, positions in zip(scenario.axes, along_axes, strict=True)
        if len(positions) < len(axis.labels)
    )


def describe_stability(plan: Plan) -> str:
    """Compare the step with the limit of stability, in the cell that comes nearest to it.

    Finding a limit takes a while, so only the first and the last few cells are examined.
    """
    jobs = list(dict.fromkeys(plan.jobs[NOISY].values()))
    candidates = []
    for job in dict.fromkeys([*jobs[:4], *jobs[-4:]]):
        dynamics, footprint = job.cell.dynamics, plan.footprints[job]
        if math.isfinite(limit := stable_step(job, footprint)):
            step = footprint.timeline.dt if dynamics.is_continuous else dynamics.speed
            candidates.append((step, limit, dynamics.step_key))
    if not candidates:
        return _aligned({"stability": "these steps have no limit that the curvature would set"})
    step, limit, key = max(candidates, key=lambda candidate: candidate[0] / candidate[1])
    text = f"{key} {step:.3g} against a limit of about {limit:.2g} at the start"
    if step > limit:
        text += f"; lower dynamics.{key}"
    return _aligned({"stability": text})


def _aligned(lines: dict[str, str]) -> str:
    """Set each text beside its heading, and wrap it to the terminal's width."""
    return "\n".join(
        wrapped(text, f"{heading} ".ljust(len(_MARGIN)), _MARGIN) for heading, text in lines.items()
    )


def _listing(heading: str, entries: list[str]) -> str:
    """Give each entry one line, however long, so that it can be searched for and copied."""
    return heading.ljust(len(_MARGIN)) + f"\n{_MARGIN}".join(entries) if entries else ""


def _steps(plan: Plan) -> str:
    """Count the steps of a run, and say where they are shorter than the scenario asked for."""
    timelines = {job: plan.footprints[job].timeline for job in plan.jobs[NOISY].values()}
    text = f"{_span((timeline.steps for timeline in timelines.values()), ',')} per run"
    whole_steps = {job: timeline.dt * timeline.substeps for job, timeline in timelines.items()}
    shrunk = [
        dt for job, dt in whole_steps.items() if dt < job.cell.dynamics.longest_step(0) * (1 - 1e-9)
    ]
    if shrunk:
        text += f"; dt shrinks to {_span(shrunk, '.4g')} to divide the duration"
    if split := [timeline.substeps for timeline in timelines.values() if timeline.substeps > 1]:
        text += f"; {_span(split, ',')} sub-steps where gamma * dt > {MAX_DECAY_PER_STEP}"
    return text


def _schedules(plan: Plan) -> str:
    """Say on which clock the schedules run, and name those that a run does not see whole."""
    remarks = []
    for job in dict.fromkeys(plan.jobs[NOISY].values()):
        timeline, unit = plan.footprints[job].timeline, job.cell.dynamics.time_name
        first, last = timeline.times[0], timeline.times[-1]
        for key, scheduled in job.cell.schedules.items():
            changes = timeline.in_time(scheduled).changes
            if not changes:
                continue
            (begin, _), (last_begin, end) = changes[0], changes[-1]
            when = f"at {unit} {end:g}" if begin == end else f"from {unit} {begin:g} to {end:g}"
            remark = f"{key} changes {when}"
            if end <= first:
                remark += f", before the run begins at {first:g}"
            elif end > last or last_begin == last:
                remark += f", but the run ends at {last:g}, so no step takes its last value"
            remarks.append(remark)
    remarks = list(dict.fromkeys(remarks))
    # The remarks on what is missed are the longest, and must not be the ones to be left out.
    shown = sorted(remarks, key=len, reverse=True)[:_MOST_NAMES]
    left_out = [f"and {len(remarks) - len(shown)} more"] if len(remarks) > len(shown) else []
    return "; ".join([remark for remark in remarks if remark in shown] + left_out)


def _time_scales(plan: Plan) -> str:
    """Set the length of the run beside the noise's memory and the slow time."""
    runs = [(job.cell, plan.footprints[job].timeline) for job in plan.jobs[NOISY].values()]
    text = f"the run lasts {_span((timeline.duration for _, timeline in runs), 'g')}"
    memories = [cell.noise.process.memory_time for cell, _ in runs if cell.noise.correlated]
    if correlation_times := list(filter(math.isfinite, memories)):
        text += f"; the noise forgets in {_span(correlation_times)}"
    windows = (
        (noise.window, timeline.times) for cell, timeline in runs for noise in cell.noises.values()
    )
    if any(start >= times[-1] or stop <= times[0] for (start, stop), times in windows):
        text += "; a noise never acts, because `from` and `until` miss the run"
    if math.inf in memories:
        text += "; at gamma 0 it is frozen"
    rates = (cell.mean_slow_rate(timeline.times[0], timeline.times[-1]) for cell, timeline in runs)
    if slow_times := [1 / rate for rate in rates if rate]:
        text += f"; one slow time is {_span(slow_times)}"
    return text


def _span(values: Iterable[float], style: str = ".4g") -> str:
    """Write the range of some numbers, as in "0.1 to 1000", or the one value that they share."""
    values = list(values)
    low, high = format(min(values), style), format(max(values), style)
    return low if low == high else f"{low} to {high}"
