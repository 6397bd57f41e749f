"""Does the generated noise have the variance and the autocorrelation that it should?"""

import math

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.finding import finding
from dropsde.noise.process import NoiseProcess
from dropsde.results import NOISY
from dropsde.results.thinning import spread_over
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan

MAX_PROCESSES = 6
_UNITS, _REPLICAS = 2048, 2
_SHOWN_UNITS, _SHOWN_STEPS = 3, 400
_LAGS, _LONGEST_LAG, _BLOCK = 14, 20_000, 400
_ALLOWED_ERRORS = 5


def noise_check(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """The run's own generator and step, over enough units to resolve its correlation."""
    jobs = [job for job in plan.jobs[NOISY].values() if job.cell.noise.variance > 0]
    jobs.sort(key=lambda job: (job.cell.noise.decay_rate, job.cell.noise.variance))
    # The variance only scales the noise, so the strongest stands for the rest.
    distinct = list(
        {(job.cell.noise.kind, job.cell.noise.decay_rate): job for job in jobs}.values()
    )
    if not distinct:
        return None
    measured = [_measure(job, plan) for job in spread_over(distinct, MAX_PROCESSES)]
    estimates = xr.concat(measured, "process", data_vars="all")

    error = abs(estimates["autocorrelation"] - estimates["predicted"]) / estimates["standard_error"]
    agrees = float(error.max()) <= _ALLOWED_ERRORS
    verdict = (
        f"The variance and autocorrelation {'match' if agrees else 'do not match'} theory: "
        f"the largest difference is {float(error.max()):.1f} standard errors."
    )
    return finding(estimates, "Noise", "pass" if agrees else "warn", verdict)


def _measure(job: Job, plan: Plan) -> xr.Dataset:
    noise, schedule = job.cell.noise, plan.footprints[job].schedule
    dt = schedule.dt
    longest = min(max(10, 5 / (noise.decay_rate * dt)), _LONGEST_LAG, schedule.steps)
    lags = np.append(0, np.geomspace(1, longest, _LAGS - 1).round().astype(int))
    dtype, cpu = getattr(torch, job.cell.precision), torch.device("cpu")
    process = NoiseProcess([noise], dt, job.cell.seed, range(_REPLICAS), _UNITS, dtype, cpu)

    start = eta = process.start()
    path = process.block(start, 0, _SHOWN_STEPS)[0][0, 0, :_SHOWN_STEPS, 0, :_SHOWN_UNITS].clone()
    step, products = 0, []
    for lag in lags.tolist():
        while step < lag:
            count = min(_BLOCK, lag - step)
            eta, step = process.block(eta, step, count)[1], step + count
        products.append(float((start * eta).double().mean()) / noise.variance)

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
            "path": (("path_step", "path_unit"), path.numpy()),
            "lag_time": ("lag", dt * lags),
            "autocorrelation": ("lag", products),
            "predicted": ("lag", rho),
            # At p = 1/2 every square is 1, and only rounding is left.
            "standard_error": ("lag", np.sqrt(spread.clip(1e-8) / count)),
        }
    )
