"""Does the generated noise have the variance and the autocorrelation that it should?"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.finding import Analysis, Outcome, Outcomes, finding
from dropsde.noise.process import NoiseProcess
from dropsde.noise.stream import Replicas
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.results.thinning import spread_over
from dropsde.runner.job import Job, Method, Simulate
from dropsde.runner.plan import Plan
from dropsde.runner.task import Task

MAX_PROCESSES = 6
_UNITS, _REPLICAS = 2048, 2
_SHOWN_UNITS, _SHOWN_STEPS = 3, 400
_LAGS, _LONGEST_LAG, _BLOCK = 14, 20_000, 400
_ALLOWED_ERRORS = 5
_MEASURED = "path", "lags", "autocorrelation"


@dataclass(frozen=True)
class Autocorrelation(Method):
    """Run a noise's own generator at the run's step, over enough units to resolve its memory."""

    name = "autocorrelation"
    most_replicas = 1

    noise_key: str

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        measured = [self._measure(job, task) for job in task.jobs]
        return {name: np.array([each[name] for each in measured])[:, None] for name in measured[0]}

    def _measure(self, job: Job, task: Task) -> Arrays:
        noise, schedule = job.cell.noises[self.noise_key], task.footprint.schedule
        five_correlation_times = 5 / (noise.decay_rate * schedule.dt or 1 / _LONGEST_LAG)
        longest = min(max(10, five_correlation_times), _LONGEST_LAG, schedule.steps)
        lags = np.append(0, np.geomspace(1, longest, _LAGS - 1).round().astype(int))
        dtype = getattr(torch, job.cell.precision)
        replicas = Replicas(job.cell.seed, range(_REPLICAS), dtype, torch.device("cpu"))
        process = NoiseProcess([noise], schedule.dt, replicas, _UNITS)

        start = process.draw()
        shown = process.block(start.clone() if noise.correlated else None, 0, _SHOWN_STEPS)
        path = shown[0, 0, :_SHOWN_STEPS, 0, :_SHOWN_UNITS].numpy().copy()
        eta, step, products = start.clone(), 0, []
        for lag in lags.tolist():
            while noise.correlated and step < lag:
                process.block(eta, step, count := min(_BLOCK, lag - step))
                step += count
            later = eta if noise.correlated else process.draw(lag)
            products.append(float((start * later).double().mean()) / noise.variance)
        return {"path": path, "lags": lags, "autocorrelation": np.array(products)}


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[int, Job]:
    found = [
        (noise, job.by(Autocorrelation(key)))
        for job in plan.jobs[NOISY].values()
        for key, noise in job.cell.noises.items()
        if noise.variance > 0
    ]
    found.sort(key=lambda pair: (pair[0].decay_rate, pair[0].variance))
    # The variance only scales the noise, so the strongest stands for the rest.
    distinct = {(noise.kind, noise.decay_rate): job for noise, job in found}
    return dict(enumerate(spread_over(list(distinct.values()), MAX_PROCESSES)))


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    if not outcomes:
        return None
    measured = [_beside_theory(outcome, plan) for outcome in outcomes.values()]
    estimates = xr.concat(measured, "process", data_vars="all")

    error = abs(estimates["autocorrelation"] - estimates["predicted"]) / estimates["standard_error"]
    agrees = float(error.max()) <= _ALLOWED_ERRORS
    verdict = (
        f"The variance and autocorrelation {'match' if agrees else 'do not match'} theory: "
        f"the largest difference is {float(error.max()):.1f} standard errors."
    )
    return finding(estimates, "Noise", "pass" if agrees else "warn", verdict)


def _beside_theory(outcome: Outcome, plan: Plan) -> xr.Dataset:
    job, (path, lags, products) = outcome.job, (outcome.arrays[name][0] for name in _MEASURED)
    noise, dt = (
        job.cell.noises[cast(Autocorrelation, job.method).noise_key],
        plan.footprint(job).schedule.dt,
    )
    rho = math.exp(-noise.decay_rate * dt) ** lags
    if noise.law == "gaussian":
        spread = 1 + rho**2
    else:
        kurtosis = noise.variance + 1 / noise.variance - 1
        spread = rho * kurtosis + 1 - rho - rho**2
    count = _UNITS * _REPLICAS
    return xr.Dataset(
        {
            "noise_kind": noise.kind,
            "decay_rate": noise.decay_rate,
            "noise_variance": noise.variance,
            "path_time": ("path_step", dt * np.arange(_SHOWN_STEPS)),
            "path": (("path_step", "path_unit"), path),
            "lag_time": ("lag", dt * lags),
            "autocorrelation": ("lag", products),
            "predicted": ("lag", rho),
            # At p = 1/2 every square is 1, and only rounding is left.
            "standard_error": ("lag", np.sqrt(spread.clip(1e-8) / count)),
        }
    )


ANALYSIS = Analysis(judge, experiments)
