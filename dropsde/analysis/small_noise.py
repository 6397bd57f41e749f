"""Do runs with different noise strengths lie on one curve in slow time?"""

import numpy as np
import xarray as xr

from dropsde.analysis.finding import (
    Analysis,
    Outcomes,
    finding,
    named,
    per_cell,
    place,
    where_least,
)
from dropsde.results.statistics import healthy, interval
from dropsde.results.tails import elapsed
from dropsde.results.tree import strength_axis
from dropsde.runner.plan import Plan
from dropsde.scenario import support

# Early slow times are left out: there the weights are still on their way to the manifold.
_SLOW_TIMES = np.linspace(0.25, 1, 16)
TOLERANCE = 0.15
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
    gaps = {}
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
    if not gaps:
        return None

    estimate = interval(per_cell(scenario, gaps, ("replica",)))
    size = abs(estimate["mean"])
    apart = (size > TOLERANCE) & ~((estimate["low"] < 0) & (estimate["high"] > 0))
    worst = where_least(-size.where(apart) if apart.any() else -size)
    verdict = (
        f"In slow time, {len(gaps) - int(apart.sum())} of {len(gaps)} curves of R fall on that of "
        "the "
        f"weakest noise. The largest gap is {float(size[worst]):.2g} times R's "
        f"change{place(scenario, worst)}."
    )
    if apart.any():
        verdict += f" Lower {axis.key} to approach the small-noise limit."
    return finding(
        named(gap=estimate), "Small noise", "differs" if apart.any() else "pass", verdict
    )


ANALYSIS = Analysis(judge)
