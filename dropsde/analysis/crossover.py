"""Below which gamma do the weights follow the noise?

`felt` is (E L(w, eta) - L) / vR over the last half of the run. It is +1 for noise that the weights
cannot follow, and falls towards -1 as they do. The crossover is the gamma at which it is 0.
"""

import math

import numpy as np
import xarray as xr

from dropsde.analysis.felt_spectrum import FeltSpectrum
from dropsde.analysis.finding import Analysis, Outcome, Outcomes, finding, named, per_cell
from dropsde.analysis.weights import last_state
from dropsde.baselines.slow_flow import response_of
from dropsde.objectives.base import build_objective
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.results.statistics import healthy
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.thinning import spread_over
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario, support
from dropsde.scenario.grid import Axis, Index
from dropsde.theory import felt_ratio

MAX_CELLS = 32
_PROBES, _COSTLY_PROBES, _COSTLY_WORK = 64, 4, 300_000
_CURVE = np.geomspace(1e-6, 1e4, 201)
_BINS = np.geomspace(1e-6, 1e4, 81)
_SHOWN = 3
_IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.ANY_PLACE,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    "criterion.* dynamics.method dynamics.momentum dynamics.nesterov dynamics.weight_decay",
)


def applies_to(cell: Cell) -> bool:
    return cell.noise.correlated and cell.noise.variance > 0 and cell.has_one_noise


def objection(cell: Cell) -> str | None:
    """Say why a cell's crossover will be measured but not predicted."""
    if not applies_to(cell):
        return None
    if key := support.unimplemented(cell, *_IMPLEMENTS):
        return f"the theory does not cover this {key}"
    per_example = any(site.per_example for site in build_objective(cell, [0]).sites)
    return "the theory is for noise that all examples share" if per_example else None


def felt(runs: xr.Dataset, plan: Plan) -> xr.Dataset:
    """Return `felt` with its interval. It is NaN where `noise` is not the only noise throughout."""
    loss, noisy, penalty = (healthy(runs, name) for name in ("loss", "noisy_loss", "penalty"))
    scale = time_average(penalty).mean("replica")
    alone = {at: job.cell.has_one_noise for at, job in plan.jobs[NOISY].items()}
    usable = (scale > 0) & (per_cell(plan.scenario, alone) == 1)
    return tail_interval((noisy - loss) / scale.where(usable))


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    runs, chosen = results.to_dataset(), {}
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if applies_to(job.cell)}
    for at in spread_over(list(jobs), MAX_CELLS):
        job, footprint = jobs[at], plan.footprints[jobs[at]]
        if not objection(job.cell) and (state := last_state(runs, plan, store, at)):
            costly = (
                footprint.parameters * (footprint.schedule.examples_per_step or 1) > _COSTLY_WORK
            )
            # A costly model is probed in one replica only.
            state = {name: each[: 1 if costly else None] for name, each in state.items()}
            chosen[at] = job.by(FeltSpectrum(_COSTLY_PROBES if costly else _PROBES, state))
    return chosen


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    scenario, jobs = plan.scenario, plan.jobs[NOISY]
    gammas = {at: job.cell.noise.decay_rate for at, job in jobs.items() if applies_to(job.cell)}
    applies = per_cell(scenario, gammas).notnull()
    ratio = felt(results.to_dataset(), plan).where(applies)
    if ratio["mean"].isnull().all():
        return None
    theory = {at: _theory(outcome, plan) for at, outcome in outcomes.items()}
    axis = next((axis for axis in scenario.axes if axis.key == "noise.gamma"), None)
    along = scenario.axes.index(axis) if axis else None
    # A row holds the cells that differ only in gamma, from the slowest noise to the fastest.
    rows: dict[Index, list[Index]] = {}
    for at in sorted(gammas, key=gammas.__getitem__):
        rows.setdefault(tuple(k for n, k in enumerate(at) if n != along), []).append(at)

    found: dict[str, dict[Index, object]] = {}
    for row, cells in rows.items():
        moving = [at for at in cells if gammas[at] > 0]
        x = np.array([gammas[at] for at in moving])
        mean, low, high = (np.array([ratio[k].values[at] for at in moving]) for k in ratio)
        known = [at for at in cells if at in theory]
        curve = _blended([gammas[at] for at in known], [theory[at][0] for at in known])
        values = {
            "measured": _last_rise(x, mean),
            "measured_low": _slowest_possible(x, high),
            "measured_high": _fastest_possible(x, low),
            "predicted": _last_rise(_CURVE, curve),
            "felt_curve": curve,
            "spectrum": sum((theory[at][1] / len(known) for at in known), np.zeros(len(_BINS) - 1)),
        }
        for name, value in values.items():
            found.setdefault(name, {})[row] = value
    own_dims = {"felt_curve": ("curve_gamma",), "spectrum": ("spectrum_rate",)}
    estimates = named(felt=ratio).assign(
        {
            name: per_cell(scenario, each, own_dims.get(name, ()), axis)
            for name, each in found.items()
        }
    )
    estimates = estimates.assign_coords(
        curve_gamma=_CURVE, spectrum_rate=np.sqrt(_BINS[1:] * _BINS[:-1])
    )
    return finding(estimates, "Crossover", "note", _verdict(estimates, list(rows), scenario, axis))


def _theory(outcome: Outcome, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Return `felt` at every gamma of the curve, and the shares binned by their modes' rates."""
    cell, schedule = outcome.job.cell, plan.footprint(outcome.job).schedule
    curvatures, shares = outcome.arrays["curvatures"], outcome.arrays["shares"]
    usable = np.isfinite(shares).all(1)
    if not usable.any():
        return np.full(len(_CURVE), np.nan), np.full(len(_BINS) - 1, np.nan)
    # The step size may have decayed by the last half of the run.
    late = schedule.first_step + np.linspace(schedule.steps // 2, schedule.steps - 1, 64).round()
    speed = cell.dynamics.speed * float(schedule.step_factors(late).mean())
    cell = cell.with_dynamics(**{cell.dynamics.speed_key: speed})
    curvatures, shares = curvatures[usable].ravel(), shares[usable].ravel() / usable.sum()
    # Weight decay stiffens every mode, but adds no force.
    stiffer = curvatures + (cell.dynamics.weight_decay or 0)
    curve = felt_ratio(
        stiffer, shares * curvatures / stiffer, response_of(cell, schedule.dt, _CURVE)
    )
    return curve, np.histogram(cell.dynamics.drift_speed * stiffer, _BINS, weights=shares)[0]


def _blended(gammas: list[float], curves: list[np.ndarray]) -> np.ndarray:
    """Join the cells' curves. Each holds best at its own gamma, where its weights were trained."""
    finite = [k for k, curve in enumerate(curves) if np.isfinite(curve).all()]
    if not finite:
        return np.full(len(_CURVE), np.nan)
    places = np.log(np.clip(np.array(gammas)[finite], _CURVE[0], None))
    shares = (np.interp(np.log(_CURVE), places, own) for own in np.eye(len(finite)))
    return np.sum([share * curves[k] for k, share in zip(finite, shares, strict=True)], axis=0)


def _last_rise(gammas: np.ndarray, values: np.ndarray) -> float:
    """Return the largest gamma at which the values rise through 0, or NaN if they never do.

    For a single mode, artanh(felt) is linear in log(gamma), so that is what is interpolated.
    """
    known = np.isfinite(values)
    x, y = np.log(gammas[known]), np.arctanh(values[known].clip(-0.95, 0.95))
    if not len(rises := np.flatnonzero((y[:-1] < 0) & (y[1:] >= 0))):
        return math.nan
    return math.exp(np.interp(0, y[rises[-1] :][:2], x[rises[-1] :][:2]))


def _slowest_possible(gammas: np.ndarray, upper_ends: np.ndarray) -> float:
    """Return the lower end of the crossover's interval. Below it, `felt` is surely negative."""
    if not np.isfinite(upper_ends).any():
        return math.nan
    if not (negative := np.flatnonzero(upper_ends < 0)).size:
        return 0.0
    rise = _last_rise(gammas, upper_ends)
    return float(np.fmax(rise, gammas[negative[-1]]))


def _fastest_possible(gammas: np.ndarray, lower_ends: np.ndarray) -> float:
    """Return the upper end of that interval, by the same rule from the other side."""
    mirrored = _slowest_possible(1 / gammas[::-1], -lower_ends[::-1])
    return 1 / mirrored if mirrored else math.inf


def _verdict(found: xr.Dataset, rows: list[Index], scenario: Scenario, axis: Axis | None) -> str:
    others, parts = [each for each in scenario.axes if each != axis], []
    for row in spread_over(rows, _SHOWN):
        names = "measured", "measured_low", "measured_high", "predicted"
        measured, low, high, predicted = (float(found[name].values[row]) for name in names)
        if math.isfinite(measured):
            text = f"{measured:.2g}" + ("" if math.isnan(low) else f" ({low:.2g} to {high:.2g})")
        elif low > 0 or high < math.inf:
            text = f"more than {low:.2g}" if low > 0 else f"less than {high:.2g}"
        else:
            text = "a value that this run cannot tell"
        theory = f"predicted {predicted:.2g}" if math.isfinite(predicted) else "not predicted"
        labels = (f"{each.name}={each.labels[k]}" for each, k in zip(others, row, strict=True))
        parts.append(f"{text}{' at ' * bool(others)}{', '.join(labels)}, {theory}")
    advice = "" if axis else " Sweep noise.gamma to measure it."
    return f"The weights follow the noise below a gamma of {'; '.join(parts)}.{advice}"


ANALYSIS = Analysis(judge, experiments, objection)
