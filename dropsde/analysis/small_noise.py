"""Do runs with different noise strengths lie on one curve in slow time?"""

import numpy as np
import xarray as xr

from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    per_cell,
    place,
)
from dropsde.results.statistics import healthy, named, student_interval
from dropsde.results.tails import elapsed
from dropsde.results.tree import CANNOT_TELL, NOT_JUDGED, strength_axis
from dropsde.runner.baselines.ranges import MAX_VARIANCE
from dropsde.runner.plan import Plan
from dropsde.scenario import support

# Early slow times are left out: there the weights are still on their way to the manifold.
_SLOW_TIMES = np.linspace(0.25, 1, 16)
TOLERANCE, RESOLUTION = 0.15, 0.5
_TITLE = "Small-noise limit"
_IMPLEMENTS = (
    support.ANY_PROBLEM,
    support.PLAIN_STEPS,
    support.STEP_SCHEDULE,
    support.MINIBATCHES,
    support.ON_UNITS,
    "dynamics.method dynamics.max_norm dynamics.momentum dynamics.nesterov",
)


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`gap` is each curve of R less that of the weakest noise, averaged over their common slow
    times and divided by how far R moves over them."""
    scenario = plan.scenario
    if (axis := strength_axis(scenario)) is None:
        return None
    along = scenario.axes.index(axis)
    values = healthy(results.to_dataset(), "regularizer")
    times = (
        elapsed(values)
        .broadcast_like(values.isel(replica=0, drop=True))
        .transpose(*(each.name for each in scenario.axes), ...)
    )
    weakest = min((label, k) for k, label in enumerate(axis.labels) if label)[1]
    gaps, applies = {}, {}
    for at, cell in scenario.cells.items():
        reference = (*at[:along], weakest, *at[along + 1 :])
        if not cell.slow_rate or cell.noise == scenario.cells[reference].noise:
            continue
        if support.unimplemented(cell, *_IMPLEMENTS):
            continue
        slow = [times.values[each] * scenario.cells[each].slow_rate for each in (at, reference)]
        common = _SLOW_TIMES * min(map(np.nanmax, slow))
        own, other = (
            np.array(
                [
                    np.interp(common, s[np.isfinite(s)], row[np.isfinite(s)])
                    for row in values.values[each]
                ]
            )
            for each, s in zip((at, reference), slow, strict=True)
        )
        usable = np.isfinite(own + other).all(1)
        if usable.any() and (moved := max(np.ptp(each[usable].mean(0)) for each in (own, other))):
            gaps[at] = (own - other).mean(1) / moved
            # The limit leaves out terms of the size vR, so R must move by more than that.
            variance = cell.noise.variance
            applies[at] = variance <= MAX_VARIANCE and moved > variance * other[usable].mean()
    if not gaps:
        return None

    gap = per_cell(scenario, gaps, ("replica",))
    estimates = named(gap=student_interval(gap)).assign(applies=per_cell(scenario, applies))
    if not any(applies.values()):
        verdict = (
            f"To test it, sweep {axis.key} over two values with v up to {MAX_VARIANCE}, in a run "
            "that is long enough for R to fall."
        )
        return finding(estimates, _TITLE, NOT_JUDGED, verdict)
    decision = Decision.over_replicas(gap.where(estimates["applies"] == 1), TOLERANCE, RESOLUTION)
    worst = (
        f"R lies off the curve of the weakest noise by {decision.at_worst.as_percent()} of its "
        f"change over the run{place(scenario, decision.worst)}"
    )
    if decision.alarm:
        verdict = f"In slow time, {worst}. Lower {axis.key} to approach the limit."
        return finding(estimates, _TITLE, "differs", verdict)
    if not decision.agrees:
        return finding(estimates, _TITLE, CANNOT_TELL, f"Cannot tell: {worst}. Raise replicas.")
    verdict = f"In slow time, the runs with weak noise follow one curve. At the most, {worst}."
    return finding(estimates, _TITLE, "pass", verdict)


ANALYSIS = Analysis(judge)
