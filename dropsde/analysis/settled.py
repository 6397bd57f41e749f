"""Has each cell stopped moving, so that its values are those of the long run?"""

import xarray as xr

from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import Analysis, Outcomes, finding, of_cells, place, strongest
from dropsde.results.glossary import in_words
from dropsde.results.statistics import final, healthy, named, student_interval
from dropsde.results.tails import elapsed, snapshots_in_tail, time_average
from dropsde.results.tree import CANNOT_TELL, FINDING, headline_of, measurement_of
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario

TOLERANCE, RESOLUTION = 0.005, 0.05
# A run that is shorter can look still only because the noise has not had the time to move it.
_FEWEST_TIME_SCALES = 3
_TITLE = "Settled"


def drifts(results: xr.DataTree) -> xr.DataArray:
    """Return the mean over the last quarter less that over the third, relative to its size."""
    runs = results.to_dataset()
    quantities = {
        "regularizer": healthy(runs, "regularizer"),
        "objective": healthy(runs, "loss") + healthy(runs, "penalty"),
    }
    for name in headline_of(results)[:1]:
        # One that spans decades scatters too widely, and L + vR stands for it.
        if not measurement_of(results, name).log_scale:
            quantities[name] = healthy(runs, name)
    found = []
    for values in quantities.values():
        # A loss on its way to zero has settled once it is negligible.
        start = values.isel(snapshot=0, drop=True)
        size = (abs(time_average(values)) + 1e-3 * abs(start)).mean("replica")
        drift = time_average(values, 0.75, 1) - time_average(values, 0.5, 0.75)
        found.append(drift / size.where(size > 0, 1))
    joined = xr.concat(found, "quantity").assign_coords(quantity=list(quantities))
    return joined.transpose(..., "quantity", "replica")


def decide(changes: xr.DataArray, scenario: Scenario) -> Decision:
    still = of_cells(scenario, lambda cell: not (strongest(cell) or cell.batch_size))
    return Decision.over_replicas(changes, TOLERANCE, RESOLUTION, certain=still == 1)


def too_short(results: xr.DataTree, scenario: Scenario) -> xr.DataArray:
    time_scales = of_cells(scenario, _slowest_rate) * elapsed(results.to_dataset()).max("snapshot")
    return (time_scales > 0) & (time_scales < _FEWEST_TIME_SCALES)


def _slowest_rate(cell: Cell) -> float:
    """Slow noise delays its own effect, by about gamma / rate for curvatures of order 1."""
    gamma = cell.noise.decay_rate
    return min(gamma, cell.slow_rate * min(1, gamma / cell.dynamics.drift_speed))


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`slow_times` is rate * v * duration. `settled` is NaN for a cell that cannot be told."""
    runs, scenario = results.to_dataset(), plan.scenario
    if final(healthy(runs, "loss")).isnull().all():
        return None
    slow_times = of_cells(scenario, lambda cell: cell.slow_rate) * elapsed(runs).max("snapshot")
    if (snapshots_in_tail(runs) < 2).any():
        verdict = "Cannot tell: the last half of the run has one snapshot. Raise record.points."
        return finding(xr.Dataset({"slow_times": slow_times}), _TITLE, CANNOT_TELL, verdict)

    changes = drifts(results)
    decision = decide(changes, scenario)
    unsettled = decision.beyond.any("quantity") | too_short(results, scenario)
    each_drift = student_interval(changes)
    estimates = named(
        **{f"{k}_drift": each_drift.sel(quantity=k, drop=True) for k in changes["quantity"].values}
    ).assign(
        slow_times=slow_times,
        settled=(~unsettled).where(unsettled | decision.resolved.all("quantity")),
    )
    *at, quantity = decision.worst
    name = str(changes["quantity"].values[quantity])
    words = "L + vR" if name == "objective" else f"the {in_words(runs[name].attrs['long_name'])}"
    drift = (
        f"{words} changes by {decision.at_worst.as_percent()} from the third quarter to the "
        f"fourth{place(scenario, tuple(at))}"
    )
    if not unsettled.any():
        if decision.agrees:
            return finding(estimates, _TITLE, "pass", f"No drift is seen. At the most, {drift}.")
        verdict = f"Cannot tell whether the run has settled: {drift}. Raise replicas."
        return finding(estimates, _TITLE, CANNOT_TELL, verdict)

    who = (
        "The run has"
        if unsettled.size == 1
        else f"{int(unsettled.sum())} of {unsettled.size} cells have"
    )
    unknown = int(estimates["settled"].isnull().sum())
    doubt = f", and {unknown} more may not have" * (unknown > 0)
    cause = drift if decision.alarm else "the noise has not had the time for its full effect"
    verdict = (
        f"{who} not settled{doubt}: {cause}. So these values say how far training gets by the end "
        f"of this run, and not where it would end. For that, raise "
        f"dynamics.{scenario.cells[tuple(at)].dynamics.length_key}."
    )
    # Moving is no fault. But within one slow time, no noise at all shows much of its effect.
    barely_begun = ((slow_times > 0) & (slow_times < 1) & unsettled).any()
    return finding(estimates, _TITLE, "warn" if barely_begun else FINDING, verdict)


ANALYSIS = Analysis(judge)
