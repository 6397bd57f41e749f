"""Does the generated noise have the variance and the correlation time that it should?"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.base import Analysis, Experiments, Outcome, Outcomes, finding
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns
from dropsde.noise.laws import GaussianProcess
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Replicas
from dropsde.results.cells import Arrays
from dropsde.results.statistics import spread_over
from dropsde.results.verdicts import Mark
from dropsde.runner.job import Job, Method, Simulate, Task

MAX_PROCESSES = 6
_UNITS, _REPLICAS = 2048, 2
_SHOWN_UNITS, _SHOWN_STEPS = 3, 400
_LAGS, _LONGEST_LAG = 10, 400
TOLERANCE, RESOLUTION = 0.02, 0.25
_TITLE = "Noise generator"
_MEASURED = "path", "lags", "autocorrelation", "mean_square_change"


@dataclass(frozen=True)
class Autocorrelation(Method):
    """Run a noise's own generator at the run's step, for many units and a short time.

    The mean square change, 2v (1 - rho), gives gamma as precisely at a short lag as at a long one.
    """

    name = "autocorrelation and change"
    most_replicas = 1

    noise_key: str

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        measured = [self._measure(job, task) for job in task.jobs]
        return {name: np.array([each[name] for each in measured])[:, None] for name in measured[0]}

    def _measure(self, job: Job, task: Task) -> Arrays:
        noise, timeline = job.cell.noises[self.noise_key], task.footprint.timeline
        five_correlation_times = 5 / (noise.decay_rate * timeline.dt or 1 / _LONGEST_LAG)
        longest = min(max(10, five_correlation_times), _LONGEST_LAG)
        lags = np.append(0, np.geomspace(1, longest, _LAGS - 1).round().astype(int))
        dtype = getattr(torch, job.cell.precision)
        replicas = Replicas(job.cell.seed, range(_REPLICAS), dtype, torch.device("cpu"))
        process = NoiseSampler([noise.process], timeline.dt, replicas, _UNITS)

        start = process.draw()
        few = NoiseSampler([noise.process], timeline.dt, replicas, _SHOWN_UNITS)
        shown = few.block(few.draw() if noise.correlated else None, 0, _SHOWN_STEPS)
        path = shown[0, 0, :_SHOWN_STEPS, 0, :_SHOWN_UNITS].numpy().copy()
        eta, step, products, changes = start.clone(), 0, [], []
        for lag in lags.tolist():
            if noise.correlated and step < lag:
                process.block(eta, step, lag - step)
                step = lag
            later = eta if noise.correlated else process.draw(lag)
            products.append(float((start * later).double().mean()) / noise.variance)
            changes.append(float((later - start).double().square().mean()) / noise.variance)
        return dict(zip(_MEASURED, map(np.array, (path, lags, products, changes)), strict=True))


def experiments(runs: FinishedRuns) -> Experiments:
    found = [
        (noise, job.by(Autocorrelation(key)))
        for job in runs.jobs.values()
        for key, noise in job.cell.noises.items()
        if noise.variance > 0
    ]
    found.sort(key=lambda pair: (pair[0].decay_rate, pair[0].variance))
    # The variance only scales the noise, so the strongest stands for the rest.
    distinct = {(noise.kind, noise.decay_rate): job for noise, job in found}
    return Experiments(dict(enumerate(spread_over(list(distinct.values()), MAX_PROCESSES))))


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    if not outcomes.by_label:
        return None
    measured = [_beside_theory(outcome) for outcome in outcomes.by_label.values()]
    estimates = xr.concat(measured, "process", data_vars="all")

    ratio, error = estimates["ratio_to_theory"], estimates["error_of_ratio"]
    # A count of a few flips is far from normal, and says little. The last lag has the most.
    usable = (error < RESOLUTION / 4) | estimates["lag"].isin([0, _LAGS - 1])
    decision = Decision((ratio - 1).where(usable), error, math.inf, TOLERANCE, RESOLUTION)
    quantity = "mean square change over time" if decision.worst[1] else "variance"
    worst = f"its {quantity} is {decision.at_worst.times(1, plus=1)} times the exact one"
    verdict = decision.verdict(
        _TITLE,
        Mark.WARNING,
        alarm=f"The generated noise is wrong: {worst}.",
        undecided=f"Cannot tell, because the noise changes too rarely to be measured: {worst}.",
        ok=f"The generated noise has the right variance and correlation time. At worst, {worst}.",
    )
    return finding(estimates, verdict)


def _beside_theory(outcome: Outcome) -> xr.Dataset:
    job = outcome.job
    path, lags, products, changes = (outcome.arrays[name][0] for name in _MEASURED)
    noise, dt = (
        job.cell.noises[cast(Autocorrelation, job.method).noise_key],
        outcome.timeline.dt,
    )
    rho = math.exp(-noise.decay_rate * dt) ** lags
    if isinstance(noise.process, GaussianProcess):
        spread, change_spread = 1 + rho**2, np.full(len(rho), 2.0)
    else:
        kurtosis = noise.variance + 1 / noise.variance - 1
        spread = rho * kurtosis + 1 - rho - rho**2
        # Each unit has either flipped or not, and this is the chance that it has.
        flipped = (1 - rho) * 2 * noise.variance / (1 + noise.variance) ** 2
        change_spread = 1 / flipped.clip(1e-300) - 1
    count = _UNITS * _REPLICAS
    # At no lag the variance is judged, and at the others the change, unless the noise is frozen.
    ratios = np.where(lags, changes / np.where(rho < 1, 2 * (1 - rho), np.nan), products)
    errors = np.sqrt(np.where(lags, change_spread, spread).clip(1e-8) / count)
    return xr.Dataset(
        {
            "process_kind": noise.kind,
            "decay_rate": noise.decay_rate,
            "noise_variance": noise.variance,
            "path_time": ("path_step", dt * np.arange(_SHOWN_STEPS)),
            "process_path": (("path_step", "path_unit"), path),
            "lag_time": ("lag", dt * lags),
            "autocorrelation": ("lag", products),
            "predicted": ("lag", rho),
            "ratio_to_theory": ("lag", ratios),
            "error_of_ratio": ("lag", errors),
            # At p = 1/2 every square is 1, and only rounding is left.
            "standard_error": ("lag", np.sqrt(spread.clip(1e-8) / count)),
        }
    )


ANALYSIS = Analysis(judge, experiments)
