"""Is the noise, on average, the penalty vR? At fixed weights it must be, but not along a run."""

import math

import numpy as np
import torch
import xarray as xr

from dropsde.analysis.finding import finding, named, per_cell, place, where_least
from dropsde.analysis.weights import final_weights
from dropsde.models.base import Model, build_model
from dropsde.noise.process import NoiseProcess
from dropsde.results import NOISY
from dropsde.results.statistics import healthy, interval
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.thinning import spread_over
from dropsde.runner.plan import Plan

MAX_CELLS, MAX_COSTLY_CELLS = 16, 3
_DRAWS, _COSTLY_DRAWS, _EXAMPLES = 1024, 96, 64
_COSTLY_SIZE = 5000
_ALLOWED_ERRORS = 5


def explicit_regularizer(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """`sampled` is (E L(w, eta) - L) / vR at replica 0's last weights, or where those are not
    stored, at its first. `felt` is the same ratio for the run's own noise, over its last half."""
    runs = results.to_dataset()
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.noise.variance > 0}
    if not jobs:
        return None
    costly = max(plan.footprints[job].parameters for job in jobs.values()) > _COSTLY_SIZE
    ratios = {}
    for at in spread_over(list(jobs), MAX_COSTLY_CELLS if costly else MAX_CELLS):
        model = build_model(jobs[at].cell, [0], jobs[at].cell.device)
        stored = final_weights(runs, at, model)
        usable = stored is not None and np.isfinite(stored[0]).all()
        weights = (
            model.tensor(stored[:1]) if stored is not None and usable else model.initial_weights()
        )
        ratios[at] = _sampled_ratio(model, weights, _COSTLY_DRAWS if costly else _DRAWS)
    sampled, error = (
        per_cell(plan.scenario, {at: pair[k] for at, pair in ratios.items()}) for k in (0, 1)
    )
    if sampled.isnull().all():
        return None

    loss, noisy, penalty = (healthy(runs, name) for name in ("loss", "noisy_loss", "penalty"))
    scale = time_average(penalty).mean("replica")
    estimates = named(
        sampled=xr.Dataset(
            {"mean": sampled, "low": sampled - 1.96 * error, "high": sampled + 1.96 * error}
        ),
        felt=interval(time_average(noisy - loss) / scale.where(scale > 0)),
        noisy_loss=tail_interval(noisy),
    )
    worst = where_least(-abs(sampled - 1) / error)
    agrees = bool(abs(sampled[worst] - 1) <= _ALLOWED_ERRORS * error[worst])
    verdict = (
        f"At fixed weights the noise {'adds' if agrees else 'does not add'} vR to the loss: the "
        f"furthest ratio is {float(sampled[worst]):.2f} +- {1.96 * float(error[worst]):.2f}."
    )
    if (estimates["felt_high"] < 0).any():
        lowest = where_least(estimates["felt"].where(estimates["felt_high"] < 0))
        verdict += (
            f" The weights follow the noise{place(plan.scenario, lowest)}, where it lowers the "
            "loss."
        )
    return finding(estimates, "Explicit regularizer", "pass" if agrees else "differs", verdict)


@torch.no_grad()
def _sampled_ratio(model: Model, weights: torch.Tensor, draws: int) -> tuple[float, float]:
    """The mean and its standard error."""
    cell, weights = model.cell, weights[None]
    process = NoiseProcess(
        [cell.noise], 1, cell.seed, range(draws), model.width, model.dtype, model.device
    )
    eta = process.start().view(draws, 1, 1, -1)
    rows = None
    if model.examples and model.examples > _EXAMPLES:
        rows = torch.arange(_EXAMPLES, device=model.device)[None]
    plain = model.loss(weights, torch.zeros_like(eta[:1]), rows)
    penalty = cell.noise.variance * model.energies(weights, rows).sum()
    # Pairing eta with -eta cancels the linear term, whose mean is zero but whose scatter is large.
    excess = [
        (
            sum(
                model.loss(weights.expand(len(some), -1, -1), sign * some, rows) for sign in (1, -1)
            )
            / 2
            - plain
        )
        for some in eta.split(max(1, min(2**18 // model.size, 2**22 // (_EXAMPLES * model.width))))
    ]
    ratios = torch.cat(excess).double() / penalty
    rounding = 10 * torch.finfo(model.dtype).eps * float(1 + plain / penalty)
    # Rare drops may not occur among the draws at all, and then their scatter says nothing.
    variance = cell.noise.variance
    heavy_tail = max(0, variance + 1 / variance - 10) if cell.noise.law == "two_point" else 0
    return float(ratios.mean()), math.sqrt(max(float(ratios.var()), heavy_tail) / draws) + rounding
