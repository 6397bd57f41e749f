"""The plan, in words."""

from collections.abc import Iterable

from dropsde.engines.choice import choose
from dropsde.results import NOISY
from dropsde.runner.plan import Plan, in_units
from dropsde.scenario.dynamics import Flow
from dropsde.scenario.schedule import MAX_DECAY_PER_STEP


def describe_plan(plan: Plan) -> str:
    scenario = plan.scenario
    cells = scenario.cells.values()
    grid = " x ".join(f"{len(axis.labels)} {axis.name}" for axis in scenario.axes)
    lines = {
        "cells": f"{len(cells)}{f' ({grid})' if grid else ''}, {scenario.replicas} replicas each",
        "baselines": ", ".join(scenario.baselines) or "none",
        "steps": _steps(plan),
        "engine": "; ".join(dict.fromkeys(str(choose(cell)) for cell in cells)),
        "memory": f"{in_units(plan.recorded_bytes)} of recordings, "
        f"{in_units(plan.working_bytes)} to advance one path",
        "time scales": _time_scales(plan),
    }
    return aligned(lines)


def aligned(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<13}{text}" for name, text in lines.items())


def _steps(plan: Plan) -> str:
    schedules = {job: plan.footprints[job].schedule for job in plan.jobs[NOISY].values()}
    text = f"{span((each.steps for each in schedules.values()), ',')} per path"
    flows = [(job.cell.dynamics, each) for job, each in schedules.items()]
    shrunk = [
        each.dt * each.substeps
        for flow, each in flows
        if isinstance(flow, Flow) and each.dt * each.substeps < flow.dt * (1 - 1e-9)
    ]
    if shrunk:
        text += f"; dt shrinks to {span(shrunk, '.4g')} to divide the duration"
    if split := [each.substeps for each in schedules.values() if each.substeps > 1]:
        text += f"; {span(split, ',')} sub-steps where gamma * dt > {MAX_DECAY_PER_STEP}"
    return text


def _time_scales(plan: Plan) -> str:
    runs = [(job.cell, plan.footprints[job].schedule) for job in plan.jobs[NOISY].values()]
    text = f"the run lasts {span((schedule.duration for _, schedule in runs), 'g')}"
    if memories := [1 / cell.noise.decay_rate for cell, _ in runs if cell.noise.correlated]:
        text += f"; the noise forgets in {span(memories)}"
    rates = [cell.dynamics.speed * cell.noise.variance for cell, _ in runs]
    if slow_times := [1 / rate for rate in rates if rate]:
        text += f"; one slow time is {span(slow_times)}"
    return text


def span(values: Iterable[float], style: str = ".4g") -> str:
    values = list(values)
    low, high = format(min(values), style), format(max(values), style)
    return low if low == high else f"{low} to {high}"
