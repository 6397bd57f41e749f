"""Does the generalization gap stay below each bound that applies?

The gap is the final test loss less the final training loss. The bounds are those of Arora et al.,
evaluated on each replica's own final measurements.
"""

import numpy as np
import xarray as xr

from dropsde.analysis.base import Analysis, Experiments, Outcomes, finding, per_cell, where_least
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns, is_sound
from dropsde.objectives.base import build_objective
from dropsde.objectives.facts import averages_exactly
from dropsde.objectives.optional import HasBounds
from dropsde.results.statistics import Estimate, final, healthy, interval, named
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.scenario import Scenario
from dropsde.scenario.sweep import Index
from dropsde.theory import Bound
from dropsde.wording import listed

# The bounds of each path, by cell, replica and the bound's name.
_PathBounds = dict[Index, dict[int, dict[str, Bound]]]


def experiments(runs: FinishedRuns) -> Experiments:
    """Evaluate the bounds of each sound path. They are formulas, so they need no job."""
    recorded = runs.results.to_dataset()
    if "test_loss" not in recorded:
        return Experiments()
    ends = {
        str(name): (final(values) if "snapshot" in values.dims else values).values
        for name, values in recorded.data_vars.items()
        if "snapshot" not in values.dims or values.dims[-1] == "snapshot"
    }
    usable = np.isfinite(ends["test_loss"]) & is_sound(recorded).values
    bounds: _PathBounds = {}
    for at, cell in runs.plan.scenario.cells.items():
        objective = build_objective(cell, [0])
        # The bounds are about the squared loss, in terms of the units' R.
        if not (isinstance(objective, HasBounds) and averages_exactly(objective)):
            continue
        for replica in np.flatnonzero(usable[at]).tolist():
            measured = {name: values[at][replica].tolist() for name, values in ends.items()}
            of_path = {bound.name: bound for bound in objective.bounds(measured)}
            bounds.setdefault(at, {})[replica] = of_path
    return Experiments(notes=bounds)


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Set each bound's `value` beside the `gap`.

    Report "differs" only if a proven bound lies below the measured gap. One that holds only up to
    constants, or that is known to be flawed, is listed but raises no alarm.
    """
    runs, scenario = results.to_dataset(), scenario_of(results)
    bounds: _PathBounds = outcomes.notes
    # One bound of each name, for what all paths share: its standing and its hypotheses' texts.
    by_name = {
        name: bound
        for replicas in bounds.values()
        for of_path in replicas.values()
        for name, bound in of_path.items()
    }
    if not by_name:
        return None

    gaps = final(healthy(runs, "test_loss") - healthy(runs, "loss"))
    values, gap = _values(scenario, bounds, list(by_name)), interval(gaps)
    estimates = named(gap=gap, value=interval(values)).assign(
        holds=_hypotheses_met(scenario, bounds, by_name),
        standing=("bound", [bound.standing for bound in by_name.values()]),
    )
    decision = Decision.over_replicas(gaps - values, tolerance=0, resolution=0)
    is_exceeded = decision.beyond & (decision.mean > 0)
    exceeded = [bound for name, bound in by_name.items() if is_exceeded.sel(bound=name).any()]
    names = listed([f"{bound.name} ({bound.standing})" for bound in exceeded]) or "none"
    text = (
        "The gap, which is the test loss less the training loss, is at most "
        f"{Estimate.at(gap, where_least(-gap['mean']))}. Of the bounds on it after Arora et al., "
        f"it clearly exceeds {names}."
    )
    is_broken = any(bound.standing == "valid" for bound in exceeded)
    return finding(estimates, Verdict(Mark.DIFFERS if is_broken else Mark.FINDING, "Bounds", text))


def _values(scenario: Scenario, bounds: _PathBounds, names: list[str]) -> xr.DataArray:
    """Return the bounds' values as (*axes, bound, replica), with NaN where one does not apply."""
    values = {at: np.full((len(names), scenario.replicas), np.nan) for at in bounds}
    for at, replicas in bounds.items():
        for replica, of_path in replicas.items():
            for name, bound in of_path.items():
                values[at][names.index(name), replica] = bound.value
    return per_cell(scenario, values, ("bound", "replica")).assign_coords(bound=names)


def _hypotheses_met(
    scenario: Scenario, bounds: _PathBounds, by_name: dict[str, Bound]
) -> xr.DataArray:
    """Return (*axes, hypothesis): 1 if all replicas meet it, 0 if not, and NaN if it is unknown."""
    hypotheses = [(name, text) for name, bound in by_name.items() for text in bound.hypotheses]
    met = {}
    for at, replicas in bounds.items():
        answers = [
            [path[name].hypotheses[text] if name in path else None for name, text in hypotheses]
            for path in replicas.values()
        ]
        met[at] = np.array(answers, float).min(0)
    labels = [f"{name}: {text}" for name, text in hypotheses]
    return per_cell(scenario, met, ("hypothesis",)).assign_coords(hypothesis=labels)


ANALYSIS = Analysis(judge, experiments)
