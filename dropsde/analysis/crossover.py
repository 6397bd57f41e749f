"""Below which gamma do the weights follow the noise?

`felt` is (E L(w, eta) - L) / vR over the last half of the run. It is +1 for noise that the weights
cannot follow, and falls towards -1 as they do. The crossover is the gamma at which it is 0.
"""

import math
from typing import Any

import numpy as np
import xarray as xr

from dropsde.analysis.crossing import fastest_possible, rise, slowest_possible
from dropsde.analysis.felt_spectrum import FeltSpectrum
from dropsde.analysis.finding import Analysis, Outcome, Outcomes, finding, per_cell
from dropsde.analysis.weights import last_state
from dropsde.objectives.base import Objective, build_objective, main_sites
from dropsde.objectives.optional import HasOutputs
from dropsde.results import NOISY
from dropsde.results.cells import CellStore
from dropsde.results.statistics import healthy, named, spread_over
from dropsde.results.tails import tail_interval, time_average
from dropsde.results.tree import FINDING, NOT_JUDGED
from dropsde.runner.baselines.ranges import MAX_VARIANCE, SLOW_MASK, STRONG_NOISE, first_doubt
from dropsde.runner.baselines.slow_flow import response_of
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario, support
from dropsde.scenario.dynamics import Descent
from dropsde.scenario.sweep import Axis, Index
from dropsde.theory import felt_ratio
from dropsde.wording import label_text

MAX_CELLS = 32
_PROBES, _COSTLY_PROBES, _COSTLY_WORK = 64, 4, 300_000
_CURVE = np.geomspace(1e-6, 1e4, 201)
_BINS = np.geomspace(1e-6, 1e4, 81)
# Within its range, the predicted crossover is held to this factor.
TOLERANCE = 1.5
# Few values of noise leave less room: each allows this much variance, up to MAX_VARIANCE.
_VARIANCE_PER_VALUE = 1 / 160
_FEWEST_CORRELATION_TIMES = 20
_SHORT_RUN = f"the run lasts under {_FEWEST_CORRELATION_TIMES} correlation times at that gamma"
_MEASURED = "measured", "measured_low", "measured_high"
_NOT_ALONE = "it needs `noise` to be the only noise, and to act throughout the run"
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
    """Say why the crossover of a cell with correlated noise will not be predicted."""
    if not applies_to(cell):
        return _NOT_ALONE if cell.noise.correlated and cell.noise.variance > 0 else None
    if reason := support.beyond_theory(cell, *_IMPLEMENTS):
        return reason
    per_example = any(site.per_example for site in build_objective(cell, [0]).sites)
    return "the theory is for noise that all examples share" if per_example else None


def doubt(cell: Cell) -> str | None:
    """Say why the predicted crossover of a cell will be flagged, as far as its settings tell."""
    if not applies_to(cell):
        return None
    objective, variance = build_objective(cell, [0]), cell.noise.variance
    sites = main_sites(objective)
    strongest = variance * max((site.unit_variance for site in sites), default=1)
    values = sum(site.place.width for site in sites)
    return first_doubt(
        {
            STRONG_NOISE: strongest > MAX_VARIANCE,
            "the noise is too strong for so few units": strongest > _VARIANCE_PER_VALUE * values,
            SLOW_MASK: cell.noise.law == "two_point",
            "added noise has no scale by which it is weak": any(site.adds for site in sites),
            "batch norm absorbs a part of the noise": objective.model.mixes_examples,
            "a plain loss has no outputs to linearize": _has_no_outputs(objective),
        }
    )


def _has_no_outputs(objective: Objective) -> bool:
    return not isinstance(objective, HasOutputs)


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
                footprint.parameters * (footprint.timeline.examples_per_step or 1) > _COSTLY_WORK
            )
            # A costly model is probed in one replica only.
            state = {name: each[: 1 if costly else None] for name, each in state.items()}
            chosen[at] = job.by(FeltSpectrum(_COSTLY_PROBES if costly else _PROBES, state))
    return chosen


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    scenario, jobs = plan.scenario, plan.jobs[NOISY]
    gammas = {at: job.cell.noise.decay_rate for at, job in jobs.items() if applies_to(job.cell)}
    if not gammas and any(objection(job.cell) for job in jobs.values()):
        return finding(
            xr.Dataset(), "Crossover", NOT_JUDGED, f"Not measured, because {_NOT_ALONE}."
        )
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
    doubts: dict[Index, str | None] = {}
    for row, cells in rows.items():
        moving = [at for at in cells if gammas[at] > 0]
        x = np.array([gammas[at] for at in moving])
        ends = [np.array([ratio[k].values[at] for at in moving]) for k in ("mean", "low", "high")]
        known = [at for at in cells if at in theory]
        curve = _blended([gammas[at] for at in known], [theory[at][0] for at in known])
        values: dict[str, Any] = _measured(
            x, ends, isinstance(jobs[cells[0]].cell.dynamics, Descent)
        )
        predicted, job = rise(_CURVE, curve), jobs[cells[0]]
        is_short = predicted * plan.footprints[job].timeline.duration < _FEWEST_CORRELATION_TIMES
        is_predicted = np.isfinite(curve).all()
        doubts[row] = (
            (doubt(job.cell) or first_doubt({_SHORT_RUN: is_short})) if is_predicted else None
        )
        values |= {
            "predicted": predicted,
            "flagged": doubts[row] is not None,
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
    examples = {row: jobs[cells[0]].cell for row, cells in rows.items()}
    is_empty = estimates[[*_MEASURED, "felt_curve"]].isnull().all().to_array().all()
    mark = NOT_JUDGED if is_empty else "differs" if _misses(estimates).any() else FINDING
    verdict = _verdict(estimates, examples, doubts, scenario, axis)
    return finding(estimates, "Crossover", mark, verdict)


def _theory(outcome: Outcome, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Return `felt` at every gamma of the curve, and the shares binned by their modes' rates."""
    cell, timeline = outcome.job.cell, plan.footprint(outcome.job).timeline
    curvatures, shares = outcome.arrays["curvatures"], outcome.arrays["shares"]
    usable = np.isfinite(shares).all(1)
    if not usable.any():
        return np.full(len(_CURVE), np.nan), np.full(len(_BINS) - 1, np.nan)
    # The step size may have decayed by the last half of the run.
    late = timeline.first_step + np.linspace(timeline.steps // 2, timeline.steps - 1, 64).round()
    speed = cell.dynamics.speed * float(timeline.step_factors(late).mean())
    cell = cell.with_dynamics(**{cell.dynamics.speed_key: speed})
    curvatures, shares = curvatures[usable].ravel(), shares[usable].ravel() / usable.sum()
    # Weight decay stiffens every mode, but adds no force.
    stiffer = curvatures + (cell.dynamics.weight_decay or 0)
    curve = felt_ratio(
        stiffer, shares * curvatures / stiffer, response_of(cell, timeline.dt, _CURVE)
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


def _measured(gammas: np.ndarray, ratio: list[np.ndarray], in_steps: bool) -> dict[str, float]:
    """Return the crossover and its interval, from the mean and the ends of `felt`."""
    # Under descent, exp(gamma) - 1 plays the part that gamma has in a flow.
    rates = np.expm1(gammas.clip(max=50)) if in_steps else gammas
    mean, low, high = ratio
    ends = rise(rates, mean), slowest_possible(rates, high), fastest_possible(rates, low)
    return dict(zip(_MEASURED, np.log1p(ends) if in_steps else ends, strict=True))


def _misses(estimates: xr.Dataset) -> xr.DataArray:
    """Tell where an unflagged prediction lies beyond the tolerance of the measured interval."""
    never_follows = (estimates["felt_curve"] > 0).all("curve_gamma")
    predicted = estimates["predicted"].where(~never_follows, 0)
    too_low = predicted * TOLERANCE < estimates["measured_low"]
    too_high = predicted / TOLERANCE > estimates["measured_high"]
    return (too_low | too_high) & (estimates["flagged"] == 0)


def _verdict(
    estimates: xr.Dataset,
    cells: dict[Index, Cell],
    doubts: dict[Index, str | None],
    scenario: Scenario,
    axis: Axis | None,
) -> str:
    """Quote one row, and count the others. A miss comes first, and then a row within the range."""
    misses, others = _misses(estimates).values, [each for each in scenario.axes if each != axis]
    unknown = estimates[["predicted", "measured"]].isnull().to_array().sum("variable").values
    quoted = min(cells, key=lambda row: (not misses[row], bool(doubts[row]), unknown[row]))
    places = list(zip(others, quoted, strict=True))
    row = estimates.isel({other.name: k for other, k in places})
    where = ", ".join(f"{other.name}={label_text(other.labels[k])}" for other, k in places)
    subject = f"At {where}, the" if where else "The"
    measurement = _of_the_run(*(float(row[name]) for name in _MEASURED))
    verdict = (
        f"{subject} gamma below which the weights follow the noise {measurement}; "
        f"{_of_theory(row, cells[quoted], doubts[quoted])}."
    )
    counts = []
    if len(cells) > 1 and misses.any():
        counts.append(f"misses {misses.sum()}")
    if len(cells) > 1 and (outside := sum(map(bool, doubts.values()))):
        counts.append(f"is outside its range in {outside}")
    if counts:
        return f"{verdict} Of {len(cells)} settings, theory {' and '.join(counts)}."
    return verdict if axis else f"{verdict} Sweep noise.gamma to measure it."


def _of_the_run(measured: float, low: float, high: float) -> str:
    if math.isnan(low):
        return f"is {measured:.2g}, with no interval" if measured > 0 else "is not measured"
    if low > 0 and high < math.inf:
        interval = f"{low:.2g} to {high:.2g}"
        return f"is {measured:.2g} ({interval})" if measured > 0 else f"lies within {interval}"
    if low > 0 or high < math.inf:
        return f"is above {low:.2g}" if low > 0 else f"is below {high:.2g}, if there is one"
    return "cannot be told from this run"


def _of_theory(row: xr.Dataset, cell: Cell, doubt: str | None) -> str:
    if doubt:
        return f"theory is outside its range, because {doubt}"
    if math.isfinite(predicted := float(row["predicted"])):
        return f"theory {'misses it, with' if _misses(row) else 'gives'} {predicted:.2g}"
    if _misses(row):
        return "theory misses it, and gives none"
    if row["felt_curve"].min() > 0:
        return "theory gives none, as the weights never follow enough of this noise"
    reason = objection(cell) or "the run diverged, is unstable, or was left out of a large sweep"
    return f"it is not predicted, because {reason}"


ANALYSIS = Analysis(judge, experiments, objection)
