"""Has each cell stopped moving, so that its values are those of the long run?

    drift = (the mean over the tail's second half - the mean over its first) / the quantity's size

This is measured for R, for L + vR and for the headline quantity, and in a form of its own for the
weights. A cell "has not settled" only if such a drift is measured. A run that is short for its
noise never counts as settled, but that alone is no evidence that it moves. A cell whose schedule
still changes in the tail has no long run, and is not judged.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from dropsde.analysis.base import (
    Analysis,
    Outcomes,
    at_cell,
    finding,
    largest_variance,
    of_cells,
    per_cell,
    where_least,
)
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import is_sound, positions
from dropsde.results.statistics import final, healthy, named, student_interval
from dropsde.results.tails import (
    HALF,
    elapsed,
    progress,
    run_ends,
    snapshots_in_tail,
    still_changing,
    tail_start,
    time_average,
)
from dropsde.results.tree import headline_of, measurement_of, scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.scenario import Cell, Scenario
from dropsde.scenario.schedule import Scheduled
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
    """Return the drift of R, of L + vR and of the headline value: (*axes, quantity, replica)."""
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
    return joined.where(_has_long_run(results)).transpose(..., "quantity", "replica")


def drift_of_weights(results: xr.DataTree, scenario: Scenario) -> xr.DataArray | None:
    """Return how far the weights move steadily in half of the tail, relative to their norm.

    A distance would count the noise's jitter too, and each replica has a direction of its own. So
    this takes the mean weights a, b, c and d of four stretches of the tail. The inner product of
    b - a and d - c is the square of a steady drift, and on average at most 0 for jitter or a
    random walk. Its root keeps that sign. A cell whose mean is below 0 is moved up to 0.

    The result is (*axes, replica), or None if no weights are recorded.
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


def has_steady_values(results: xr.DataTree) -> xr.DataArray:
    """Tell in which cells the `drifts` are known to be small, whatever the weights do."""
    return _decide(drifts(results), results).resolved.all("quantity")


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Return each drift, and `settled`: 1 for yes, 0 for no, and NaN where that cannot be told.

    `slow_times` is the run's length in slow time, the integral of rate * v.
    """
    runs, scenario, start = results.to_dataset(), scenario_of(results), tail_start(results)
    if final(healthy(runs, "loss")).isnull().all():
        return None
    slow_times = _of_runs(results, Cell.mean_slow_rate) * elapsed(runs).max("snapshot")
    if not _has_long_run(results).any():
        verdict = Verdict(Mark.FINDING, _TITLE, _about_schedules(results))
        return finding(xr.Dataset({"slow_times": slow_times}), verdict)
    snapshots = xr.DataArray(snapshots_in_tail(runs, start))
    if (snapshots < 2).any():
        text = f"Cannot tell: {tail_in_words(start)} has one snapshot. Raise record.points."
        verdict = Verdict(Mark.CANNOT_TELL, _TITLE, f"{text} {_about_schedules(results)}".strip())
        return finding(xr.Dataset({"slow_times": slow_times}), verdict)

    changes = drifts(results)
    if (weights := drift_of_weights(results, scenario)) is not None:
        weights = weights.where(_has_long_run(results))
        changes = xr.concat([changes, weights.expand_dims(quantity=["weights"])], "quantity")
        changes = changes.transpose(..., "quantity", "replica")
    # With fewer snapshots, a drift of the weights could go unseen.
    has_snapshots = snapshots >= _STRETCHES
    decision = _decide(changes, results, has_snapshots)
    # A cell of another kind of model lacks some quantities, and is judged by the rest.
    is_lacking = decision.mean.isnull() & decision.mean.notnull().any("quantity")
    is_still = (decision.resolved | is_lacking).all("quantity")
    settled = is_still.where(is_still | decision.beyond.any("quantity"))

    intervals, names = student_interval(changes), changes["quantity"].values
    estimates = named(
        **{f"{name}_drift": intervals.sel(quantity=name, drop=True) for name in names}
    )
    verdict = _verdict(decision, settled, results, bool(has_snapshots.all()))
    if remark := _about_schedules(results):
        mark = Mark.FINDING if verdict.mark == Mark.OK else verdict.mark
        verdict = replace(verdict, mark=mark, text=f"{verdict.text} {remark}")
    # Moving is no fault. But within one slow time, no noise at all shows much of its effect.
    is_open = decision.beyond.any("quantity") | _is_short(results)
    if (is_open & (slow_times > 0) & (slow_times < 1)).any():
        verdict = replace(verdict, mark=Mark.WARNING)
    return finding(estimates.assign(slow_times=slow_times, settled=settled), verdict)


def _has_long_run(results: xr.DataTree) -> xr.DataArray:
    """Tell which cells keep their settings throughout the tail, and so could settle."""
    scenario, changing = scenario_of(results), still_changing(results)
    return per_cell(scenario, {at: at not in changing for at in scenario.cells}) == 1


def _about_schedules(results: xr.DataTree) -> str:
    """Say which cells are not judged because a schedule still changes, if there are any."""
    scenario, changing = scenario_of(results), still_changing(results)
    if not changing:
        return ""
    (at, key), where = next(iter(changing.items())), at_cell(scenario, next(iter(changing)))
    if 1 < len(changing) < len(scenario.cells):
        where = (
            f" in {len(changing)} of {len(scenario.cells)} cells, such as {scenario.name_of(at)}"
        )
    elif len(changing) > 1:
        where = ""
    return (
        f"The schedule of {key} changes until the end{where}. So those values say where the "
        "schedule leaves the run, and not where it would settle. To see that, let its `times` end "
        "earlier."
    )


def _of_runs(results: xr.DataTree, rate: Callable[[Cell, float, float], float]) -> xr.DataArray:
    """Return a function of each cell and of its run's first and last time."""
    scenario, (first, last) = scenario_of(results), run_ends(results.to_dataset())
    rates = {
        at: rate(cell, first.values[at], last.values[at]) for at, cell in scenario.cells.items()
    }
    return per_cell(scenario, rates)


def _decide(
    changes: xr.DataArray, results: xr.DataTree, can_agree: xr.DataArray | bool = True
) -> Decision:
    """Decide on drifts (*axes, quantity, replica). Without randomness, one replica is enough."""
    is_random = of_cells(
        scenario_of(results), lambda cell: bool(largest_variance(cell) or cell.batch_size)
    )
    decision = Decision.over_replicas(changes, TOLERANCE, RESOLUTION, certain=is_random == 0)
    return replace(decision, can_agree=~_is_short(results) & can_agree)


def _is_short(results: xr.DataTree) -> xr.DataArray:
    """Tell which cells, of those that did not diverge, may be too short for their noise to act."""
    runs = results.to_dataset()
    time_scales = _of_runs(results, _slowest_rate) * elapsed(runs).max("snapshot")
    is_judged = is_sound(runs).any("replica") & _has_long_run(results)
    return (time_scales > 0) & (time_scales < _FEWEST_TIME_SCALES) & is_judged


def _slowest_rate(cell: Cell, first: float, last: float) -> float:
    """Estimate the rate at which a cell settles: the least of gamma and the rate of its drift.

    Slow noise delays its own effect, by about gamma / rate for curvatures of order 1.
    """
    process = cell.noise.process_along(partial(Scheduled.over, start=first, stop=last))
    gamma = process.decay_rates(last) if process.decay_rates else process.decay_rate
    return min(gamma, cell.mean_slow_rate(first, last) * min(1, gamma / cell.dynamics.drift_speed))


def _verdict(
    decision: Decision, settled: xr.DataArray, results: xr.DataTree, has_snapshots: bool
) -> Verdict:
    """Quote the largest drift. If the run cannot tell, say what it lacks."""
    scenario, start = scenario_of(results), tail_start(results)
    at, quantity = decision.worst[:-1], str(decision.mean["quantity"].values[decision.worst[-1]])
    tail = tail_in_words(start)
    span = "from the third quarter to the fourth" if start == HALF else f"within {tail}"
    size = decision.at_worst.as_percent()
    drift = f"{_subject(results, quantity)} by {size} {span}{at_cell(scenario, at)}"

    moving, unknown, cells = int((settled == 0).sum()), int(settled.isnull().sum()), settled.size
    unknown -= len(still_changing(results))
    opening = "The run has not settled"
    if cells > 1:
        opening = f"{moving} of {cells} cells {'has' if moving == 1 else 'have'} not settled"
    if unknown:
        opening += f", and {unknown} more may not have"

    if (is_short := _is_short(results)).any():
        where = f" in {int(is_short.sum())} of {cells} cells" if cells > 1 else ""
        length_key = scenario.cells[where_least(~is_short)].dynamics.length_key
        undecided = (
            f"Cannot tell whether the run has settled. No drift is clear, but{where} it lasts "
            f"under {_FEWEST_TIME_SCALES} times as long as the noise is expected to need for its "
            f"effect. Raise dynamics.{length_key}."
        )
    elif not has_snapshots:
        undecided = f"Cannot tell: {tail} has too few snapshots. Raise record.points."
    else:
        undecided = f"Cannot tell whether the run has settled: {drift}. Raise replicas."
    return decision.verdict(
        _TITLE,
        Mark.FINDING,
        alarm=f"{opening}: {drift}. So these values say how far training gets by the end of this "
        "run, and not where it would end. For that, raise "
        f"dynamics.{scenario.cells[at].dynamics.length_key}.",
        undecided=undecided,
        ok=f"No drift is seen. At the most, {drift}.",
    )


def _subject(results: xr.DataTree, quantity: str) -> str:
    """Return the words with which a sentence on this quantity's drift begins."""
    if quantity == "weights":
        return "the weights drift"
    if quantity == "objective":
        return "L + vR changes"
    return f"the {in_words(results[quantity].attrs['long_name'])} changes"


ANALYSIS = Analysis(judge)
