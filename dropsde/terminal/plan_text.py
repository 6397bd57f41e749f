"""The plan, in words."""

from collections.abc import Iterable

from dropsde.results import NOISY
from dropsde.runner.plan import Plan, in_units
from dropsde.runner.stability import stable_step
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
        "engine": "; ".join(map(str, plan.choices)),
        "memory": f"{in_units(plan.recorded_bytes)} of recordings, "
        f"{in_units(plan.working_bytes)} to advance one path",
        "time scales": _time_scales(plan),
    }
    return aligned(lines)


def describe_stability(plan: Plan) -> str:
    """By the cell that is nearest its limit, among the first and the last few."""
    jobs = list(dict.fromkeys(plan.jobs[NOISY].values()))
    limits = {job: stable_step(job) for job in dict.fromkeys(jobs[:4] + jobs[-4:])}
    steps = {
        job: plan.footprints[job].schedule.dt
        if isinstance(job.cell.dynamics, Flow)
        else job.cell.dynamics.speed
        for job in limits
    }
    job = max(limits, key=lambda job: steps[job] / limits[job])
    key = job.cell.dynamics.step_key
    text = f"{key} {steps[job]:.3g} against a limit of about {limits[job]:.2g} at the start"
    return aligned(
        {"stability": text + (f"; lower dynamics.{key}" if steps[job] > limits[job] else "")}
    )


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
    if slow_times := [1 / cell.slow_rate for cell, _ in runs if cell.slow_rate]:
        text += f"; one slow time is {span(slow_times)}"
    return text


def span(values: Iterable[float], style: str = ".4g") -> str:
    values = list(values)
    low, high = format(min(values), style), format(max(values), style)
    return low if low == high else f"{low} to {high}"
