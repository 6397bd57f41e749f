"""Do runs with different noise strengths lie on one curve in slow time, rate * v * t?

    gap = mean(R - R of the weakest noise) / (how far R moves),  over their common slow times

In the limit of small noise the strength only sets the clock, so the gap is 0.
"""

import numpy as np
import xarray as xr

from dropsde.analysis.base import Analysis, Outcomes, at_cell, finding, per_cell
from dropsde.analysis.decision import Decision
from dropsde.results.statistics import healthy, named, student_interval
from dropsde.results.tails import elapsed
from dropsde.results.tree import scenario_of, strength_axis
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.baselines.theories import MAX_VARIANCE
from dropsde.scenario import Scenario, support
from dropsde.scenario.sweep import Axis, Index

TOLERANCE, RESOLUTION = 0.15, 0.5
# The shares of the common slow time at which curves are compared. Early ones are left out, since
# there the weights are still on their way to the manifold.
_SHARES = np.linspace(0.25, 1, 16)
_TITLE = "Small-noise limit"
_IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.ANY_PROCESS,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    support.ONLINE,
    support.ON_UNITS,
    "dynamics.method dynamics.max_norm dynamics.momentum dynamics.nesterov dynamics.draws",
)


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Return each cell's `gap`, and judge it where the limit `applies`."""
    scenario = scenario_of(results)
    if (axis := strength_axis(scenario)) is None:
        return None
    gaps, applies = _gaps(healthy(results.to_dataset(), "regularizer"), scenario, axis)
    if not gaps:
        return None

    gap = per_cell(scenario, gaps, ("replica",))
    estimates = named(gap=student_interval(gap)).assign(applies=per_cell(scenario, applies))
    if not any(applies.values()):
        text = (
            f"To test it, sweep {axis.key} over two values with v up to {MAX_VARIANCE}, in a run "
            "that is long enough for R to fall."
        )
        return finding(estimates, Verdict(Mark.NOT_JUDGED, _TITLE, text))
    decision = Decision.over_replicas(gap.where(estimates["applies"] == 1), TOLERANCE, RESOLUTION)
    worst = (
        f"R lies off the curve of the weakest noise by {decision.at_worst.as_percent()} of its "
        f"change over the run{at_cell(scenario, decision.worst)}"
    )
    verdict = decision.verdict(
        _TITLE,
        Mark.DIFFERS,
        alarm=f"In slow time, {worst}. Lower {axis.key} to approach the limit.",
        undecided=f"Cannot tell: {worst}. Raise replicas.",
        ok=f"In slow time, the runs with weak noise follow one curve. At the most, {worst}.",
    )
    return finding(estimates, verdict)


def _gaps(
    regularizer: xr.DataArray, scenario: Scenario, axis: Axis
) -> tuple[dict[Index, np.ndarray], dict[Index, bool]]:
    """Return by cell each replica's gap, and whether the limit should hold there."""
    times = elapsed(regularizer).broadcast_like(regularizer.isel(replica=0, drop=True))
    times = times.transpose(*(swept.name for swept in scenario.axes), ...)
    along = scenario.axes.index(axis)
    weakest = min((label, k) for k, label in enumerate(axis.labels) if label)[1]
    gaps, applies = {}, {}
    for at, cell in scenario.cells.items():
        reference = (*at[:along], weakest, *at[along + 1 :])
        if not cell.slow_rate or cell.noise == scenario.cells[reference].noise:
            continue
        if support.unimplemented(cell, *_IMPLEMENTS):
            continue
        slow = {k: times.values[k] * scenario.cells[k].slow_rate for k in (at, reference)}
        common = _SHARES * min(map(np.nanmax, slow.values()))
        curves, weak_curves = (_resampled(regularizer.values[k], slow[k], common) for k in slow)
        usable = np.isfinite(curves + weak_curves).all(1)
        if not usable.any():
            continue
        if moved := max(np.ptp(curves[usable].mean(0)), np.ptp(weak_curves[usable].mean(0))):
            gaps[at] = (curves - weak_curves).mean(1) / moved
            # The limit leaves out terms of the size vR, so R must move by more than that.
            variance = cell.noise.variance
            applies[at] = variance <= MAX_VARIANCE and moved > variance * weak_curves[usable].mean()
    return gaps, applies


def _resampled(curves: np.ndarray, times: np.ndarray, new_times: np.ndarray) -> np.ndarray:
    """Interpolate `curves` (replica, snapshot) at the new times. `times` is NaN in the padding."""
    recorded = np.isfinite(times)
    return np.array([np.interp(new_times, times[recorded], curve[recorded]) for curve in curves])


ANALYSIS = Analysis(judge)
