"""Has each cell stopped moving, so that its values are those of the long run?"""

import numpy as np
import xarray as xr

from dropsde.analysis.decision import Decision
from dropsde.analysis.finding import Analysis, Outcomes, finding, of_cells, place, strongest
from dropsde.analysis.weights import positions
from dropsde.results.statistics import final, healthy, named, student_interval
from dropsde.results.tails import (
    HALF,
    elapsed,
    progress,
    snapshots_in_tail,
    tail_start,
    time_average,
)
from dropsde.results.tree import CANNOT_TELL, FINDING, headline_of, measurement_of
from dropsde.runner.plan import Plan
from dropsde.scenario import Cell, Scenario
from dropsde.wording import in_words, tail_in_words

TOLERANCE, RESOLUTION = 0.005, 0.05
# A run that is shorter can look still only because the noise has not had the time to move it.
_FEWEST_TIME_SCALES = 3
# The weights are averaged over so many stretches of the tail, and each needs a snapshot.
_STRETCHES = 4
# The weights may be most of the memory in use, so they are examined in so many parts.
_PARTS = 8
_TITLE = "Settled"


def drifts(results: xr.DataTree) -> xr.DataArray:
    """Return each mean over the tail's second half less that over its first, over its size."""
    runs, start = results.to_dataset(), tail_start(results)
    middle = (start + 1) / 2
    quantities = {
        "regularizer": healthy(runs, "regularizer"),
        "objective": healthy(runs, "loss") + healthy(runs, "penalty"),
    }
    for name in headline_of(results)[:1]:
        # One that spans decades scatters too widely, and L + vR stands for it.
        if not measurement_of(results, name).log_scale:
            quantities[name] = healthy(runs, name)
    changes = []
    for values in quantities.values():
        # A loss on its way to zero has settled once it is negligible.
        at_first = values.isel(snapshot=0, drop=True)
        size = (abs(time_average(values, start)) + 1e-3 * abs(at_first)).mean("replica")
        drift = time_average(values, middle, 1) - time_average(values, start, middle)
        changes.append(drift / size.where(size > 0, 1))
    joined = xr.concat(changes, "quantity").assign_coords(quantity=list(quantities))
    return joined.transpose(..., "quantity", "replica")


def drift_of_weights(results: xr.DataTree, scenario: Scenario) -> xr.DataArray | None:
    """Return how far the weights move steadily in half of the tail, relative to their norm.

    A distance would count the noise's jitter too, and each replica has a direction of its own. So
    this takes the mean weights a, b, c and d of four stretches of the tail. The inner product of
    b - a and d - c is the square of a steady drift, and on average at most 0 for jitter or a
    random walk. Its root keeps that sign. A cell whose mean is below 0 is moved up to 0.
    """
    runs, start = results.to_dataset(), tail_start(results)
    cells = [dim for dim in runs["time"].dims if dim != "snapshot"]
    late = (progress(runs) > start).any(cells).values
    snapshots, edges = [0, *np.flatnonzero(late)], np.linspace(start, 1, _STRETCHES + 1)
    needed = {cell.model.path_variable for cell in scenario.cells.values()} | {"loss", "diverged"}
    runs = runs[[name for name in runs.data_vars if name in needed]]

    parts, count = [], runs.sizes["replica"]
    for replicas in np.array_split(np.arange(count), min(count, _PARTS)):
        weights = positions(runs.isel(replica=replicas, snapshot=snapshots), scenario)
        if weights is None:
            return None
        a, b, c, d = (time_average(weights, *edges[k : k + 2]) for k in range(_STRETCHES))
        # Weights on their way to zero have settled once they are negligible.
        squares = d**2 + 1e-6 * weights.isel(snapshot=0, drop=True) ** 2
        size = squares.sum("coordinate", skipna=False)
        product = ((b - a) * (d - c)).sum("coordinate", skipna=False) / size.where(size != 0, 1)
        parts.append(2 * np.sign(product) * abs(product) ** 0.5)
    drift = xr.concat(parts, "replica").where(healthy(runs, "loss").notnull().any("snapshot"))
    return drift - drift.mean("replica").clip(max=0)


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
    start = tail_start(results)
    tail = tail_in_words(start)
    if final(healthy(runs, "loss")).isnull().all():
        return None
    slow_times = of_cells(scenario, lambda cell: cell.slow_rate) * elapsed(runs).max("snapshot")
    snapshots = snapshots_in_tail(runs, start)
    if (snapshots < 2).any():
        verdict = f"Cannot tell: {tail} has one snapshot. Raise record.points."
        return finding(xr.Dataset({"slow_times": slow_times}), _TITLE, CANNOT_TELL, verdict)

    changes = drifts(results)
    if (weights := drift_of_weights(results, scenario)) is not None:
        changes = xr.concat([changes, weights.expand_dims(quantity=["weights"])], "quantity")
        changes = changes.transpose(..., "quantity", "replica")
    decision = decide(changes, scenario)
    # With fewer snapshots, a drift of the weights could go unseen.
    is_seen = snapshots >= _STRETCHES
    unsettled = decision.beyond.any("quantity") | too_short(results, scenario)
    # A cell of another kind of model lacks some quantities, and is judged by the rest.
    still = decision.resolved | (decision.mean.isnull() & decision.mean.notnull().any("quantity"))
    each_drift = student_interval(changes)
    estimates = named(
        **{f"{k}_drift": each_drift.sel(quantity=k, drop=True) for k in changes["quantity"].values}
    ).assign(
        slow_times=slow_times,
        settled=(~unsettled).where(unsettled | (still.all("quantity") & is_seen)),
    )
    *at, quantity = decision.worst
    name = str(changes["quantity"].values[quantity])
    span = "from the third quarter to the fourth" if start == HALF else f"within {tail}"
    where = place(scenario, tuple(at))
    drift = f"{_subject(runs, name)} by {decision.at_worst.as_percent()} {span}{where}"
    if not unsettled.any():
        if not is_seen.all():
            verdict = f"Cannot tell: {tail} has too few snapshots. Raise record.points."
            return finding(estimates, _TITLE, CANNOT_TELL, verdict)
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


def _subject(runs: xr.Dataset, name: str) -> str:
    if name == "weights":
        return "the weights drift"
    words = "L + vR" if name == "objective" else f"the {in_words(runs[name].attrs['long_name'])}"
    return f"{words} changes"


ANALYSIS = Analysis(judge)
