"""Does the generated noise have the law, the variance and the correlation that it should?

The check draws many units with the run's own sampler, at the run's step. It compares them with what
the process says of itself: its `correlation` and its `cdf`. A noise with a schedule is checked at
its peak in this way, and along the run by `schedule_check`.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import xarray as xr

from dropsde.analysis import schedule_check
from dropsde.analysis.base import Analysis, Experiments, Outcome, Outcomes, finding
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Replicas
from dropsde.results.cells import Arrays
from dropsde.results.statistics import spread_over
from dropsde.results.verdicts import Mark
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.scenario.noise import Noise

MAX_PROCESSES = 6
_UNITS, _REPLICAS = 2048, 2
_VALUES = _UNITS * _REPLICAS
_SHOWN_UNITS, _SHOWN_STEPS = 3, 400
_LAGS, _LONGEST_LAG = 10, 400
# For the variance and the mean square change, as shares of their exact values.
TOLERANCE, RESOLUTION = 0.02, 0.25
# For the share of the values that lie below a level.
LAW_TOLERANCE, LAW_RESOLUTION = 0.01, 0.1
# Those levels, in standard deviations. They are irrational, so that no mask's value lies on one.
_LEVELS = (np.arange(-9, 9) + math.sqrt(0.3)) / 4
_TITLE = "Noise generator"


@dataclass(frozen=True)
class NoiseStatistics(Method):
    """Run the sampler of one of a cell's noises for many units and a short time.

    It stores a `path` (step, unit) to show, and at each of some `lags`:

    - the `autocorrelation` with the first values;
    - the `mean_square_change` over the variance, 2 (1 - C), which gives gamma as precisely at a
      short lag as at a long one;
    - the `share_below` each level, as (lag, level).
    """

    name = "law, autocorrelation and change"
    most_replicas = 1

    noise_key: str

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        by_job = [self._measure(job, task.footprint.timeline.dt) for job in task.jobs]
        return {name: np.array([arrays[name] for arrays in by_job])[:, None] for name in by_job[0]}

    def _measure(self, job: Job, dt: float) -> Arrays:
        process = job.cell.noises[self.noise_key].process
        five_correlation_times = 5 * process.memory_time / dt
        longest = min(max(10, five_correlation_times), _LONGEST_LAG)
        lags = np.append(0, np.geomspace(1, longest, _LAGS - 1).round().astype(int))
        dtype = getattr(torch, job.cell.precision)
        replicas = Replicas(job.cell.seed, range(_REPLICAS), dtype, torch.device("cpu"))

        few = NoiseSampler([process], dt, replicas, _SHOWN_UNITS)
        shown = few.block(few.draw() if process.correlated else None, 0, _SHOWN_STEPS)

        sampler, variance = NoiseSampler([process], dt, replicas, _UNITS), process.peak_variance
        start = sampler.draw()
        eta, step, products, changes, shares = start.clone(), 0, [], [], []
        for lag in lags.tolist():
            if process.correlated and step < lag:
                sampler.block(eta, step, lag - step)
                step = lag
            later = eta if process.correlated else sampler.draw(lag)
            products.append(float((start * later).double().mean()) / variance)
            changes.append(float((later - start).double().square().mean()) / variance)
            shares.append((later.numpy().reshape(-1, 1) <= _LEVELS * variance**0.5).mean(0))
        return {
            "path": shown[0, 0, :_SHOWN_STEPS, 0, :_SHOWN_UNITS].numpy(),
            "lags": lags,
            "autocorrelation": np.array(products),
            "mean_square_change": np.array(changes),
            "share_below": np.array(shares),
        }


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for each kind of noise at each of its decay rates, up to `MAX_PROCESSES` in all."""
    candidates = [
        (noise, job.by(NoiseStatistics(key)))
        for job in runs.jobs.values()
        for key, noise in job.cell.noises.items()
        if noise.variance > 0
    ]
    candidates.sort(key=lambda pair: (pair[0].decay_rate, pair[0].variance))
    # The strongest noise stands for those that differ from it only in their variance.
    distinct = {(noise.process_label, noise.decay_rate): job for noise, job in candidates}
    scheduled = {
        noise: job.by(schedule_check.ScheduledMoments(cast(NoiseStatistics, job.method).noise_key))
        for noise, job in candidates
        if noise.schedules
    }
    jobs = [
        *spread_over(list(distinct.values()), MAX_PROCESSES),
        *spread_over(list(scheduled.values()), MAX_PROCESSES),
    ]
    return Experiments(dict(enumerate(jobs)))


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Judge the variance and the change over time first, and then the shape of the law."""
    finished: list[Outcome] = []
    scheduled: list[Outcome] = []
    for outcome in outcomes.by_label.values():
        (finished if isinstance(outcome.job.method, NoiseStatistics) else scheduled).append(outcome)
    if not finished:
        return None
    estimates = xr.concat([_moments(outcome) for outcome in finished], "process", data_vars="all")
    law = _decide_on_the_law(finished)
    estimates["law_distance"] = abs(law.mean).max(["lag", "level"])

    ratio, error = estimates["ratio_to_theory"], estimates["error_of_ratio"]
    # A count of a few flips is far from normal, and says little. The last lag has the most.
    usable = (error < RESOLUTION / 4) | estimates["lag"].isin([0, _LAGS - 1])
    decision = Decision((ratio - 1).where(usable), error, math.inf, TOLERANCE, RESOLUTION)
    quantity = "mean square change over time" if decision.worst[1] else "variance"
    worst = f"its {quantity} is {decision.at_worst.times(1, plus=1)} times the exact one"
    if law.alarm and not decision.alarm:
        decision, level = law, _LEVELS[law.worst[-1]]
        worst = (
            f"it does not have its law. The share of its values below {level:.2f} standard "
            f"deviations is off by {law.at_worst}"
        )
    follows = ""
    if scheduled and (along := schedule_check.decide(scheduled, TOLERANCE, RESOLUTION)).distinct:
        follows = ", and follows its schedule"
        if along.alarm and not decision.alarm:
            decision, moment = along, schedule_check.MOMENTS[along.worst[-1]]
            off = along.at_worst.as_percent()
            worst = f"it does not follow its schedule. At one stage its {moment} is off by {off}"
    verdict = decision.verdict(
        _TITLE,
        Mark.WARNING,
        alarm=f"The generated noise is wrong: {worst}.",
        undecided=f"Cannot tell, because the noise changes too rarely to be measured: {worst}.",
        ok=f"The generated noise has the right law and correlation time{follows}. "
        f"At worst, {worst}.",
    )
    return finding(estimates, verdict)


def _noise_of(outcome: Outcome) -> Noise:
    return outcome.job.cell.noises[cast(NoiseStatistics, outcome.job.method).noise_key]


def _moments(outcome: Outcome) -> xr.Dataset:
    """Return one noise's measured second moments beside the exact ones, along `lag`."""
    arrays = {name: array[0] for name, array in outcome.arrays.items()}
    noise, dt, lags = _noise_of(outcome), outcome.timeline.dt, arrays["lags"]
    exact = noise.process.correlation(dt * lags)
    of_product, of_change = noise.process.sampling_variances(dt * lags)
    # At no lag the variance is judged, and at the others the change, unless the noise is frozen.
    exact_change = np.where(exact < 1, 2 * (1 - exact), np.nan)
    ratios = np.where(lags, arrays["mean_square_change"] / exact_change, arrays["autocorrelation"])
    errors = np.sqrt(np.where(lags, of_change, of_product).clip(1e-8) / _VALUES)
    return xr.Dataset(
        {
            "process_kind": noise.process_label,
            "decay_rate": noise.decay_rate,
            "noise_variance": noise.variance,
            "path_time": ("path_step", dt * np.arange(_SHOWN_STEPS)),
            "process_path": (("path_step", "path_unit"), arrays["path"]),
            "lag_time": ("lag", dt * lags),
            "autocorrelation": ("lag", arrays["autocorrelation"]),
            "predicted": ("lag", exact),
            "ratio_to_theory": ("lag", ratios),
            "error_of_ratio": ("lag", errors),
            # At p = 1/2 every square is 1, and only rounding is left.
            "standard_error": ("lag", np.sqrt(of_product.clip(1e-8) / _VALUES)),
        }
    )


def _decide_on_the_law(outcomes: list[Outcome]) -> Decision:
    """Compare the shares below each level with the `cdf`, as (process, lag, level).

    The first lag tests `init`. The last tests whether `advance` keeps the law, which a step with
    the right variance and correlation need not do.
    """
    noises = [_noise_of(outcome) for outcome in outcomes]
    exact = np.array([[noise.process.cdf(_LEVELS * noise.variance**0.5)] * 2 for noise in noises])
    measured = np.array([outcome.arrays["share_below"][0][[0, -1]] for outcome in outcomes])
    dims = "process", "lag", "level"
    error = xr.DataArray(np.sqrt(exact * (1 - exact) / _VALUES), dims=dims)
    departure = xr.DataArray(measured - exact, dims=dims)
    return Decision(departure, error, math.inf, LAW_TOLERANCE, LAW_RESOLUTION)


ANALYSIS = Analysis(judge, experiments)
