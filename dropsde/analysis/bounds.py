"""Each generalization bound that applies, beside the measured gap."""

import numpy as np
import xarray as xr

from dropsde.analysis.finding import Analysis, Outcomes, finding, per_cell, where_least
from dropsde.objectives.base import build_objective
from dropsde.objectives.examples import averages_exactly
from dropsde.objectives.optional import HasBounds
from dropsde.results.statistics import Estimate, final, healthy, interval, named, student_interval
from dropsde.results.tree import FINDING
from dropsde.runner.plan import Plan
from dropsde.scenario.sweep import Index
from dropsde.theory import Bound
from dropsde.wording import listed


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    """`holds` is 1 where all replicas meet a hypothesis, 0 where one does not, and else NaN."""
    runs, scenario = results.to_dataset(), plan.scenario
    if "test_loss" not in runs:
        return None
    ends = {
        str(name): (final(values) if "snapshot" in values.dims else values).values
        for name, values in runs.data_vars.items()
        if "snapshot" not in values.dims or values.dims[-1] == "snapshot"
    }
    found: dict[Index, dict[int, dict[str, Bound]]] = {}
    for at, cell in scenario.cells.items():
        objective = build_objective(cell, [0])
        # The bounds are about the squared loss, in terms of the units' R.
        if not (isinstance(objective, HasBounds) and averages_exactly(objective)):
            continue
        usable = np.flatnonzero(np.isfinite(ends["test_loss"][at]) & ~ends["diverged"][at])
        for replica in usable.tolist():
            measured = {name: values[at][replica].tolist() for name, values in ends.items()}
            found.setdefault(at, {})[replica] = {
                bound.name: bound for bound in objective.bounds(measured)
            }
    kinds = {
        name: bound
        for paths in found.values()
        for each in paths.values()
        for name, bound in each.items()
    }
    if not kinds:
        return None

    hypotheses = [(name, text) for name, bound in kinds.items() for text in bound.hypotheses]
    values, holds = {}, {}
    for at, paths in found.items():
        values[at] = np.full((len(kinds), scenario.replicas), np.nan)
        answers = np.full((len(hypotheses), len(paths)), np.nan)
        for column, (replica, each) in enumerate(paths.items()):
            values[at][:, replica] = [
                each[name].value if name in each else np.nan for name in kinds
            ]
            answers[:, column] = [
                each[name].hypotheses[text] if name in each else None for name, text in hypotheses
            ]
        holds[at] = answers.min(1)
    gaps = final(healthy(runs, "test_loss") - healthy(runs, "loss"))
    each_value = per_cell(scenario, values, ("bound", "replica")).assign_coords(bound=list(kinds))
    gap, value = interval(gaps), interval(each_value)
    met = per_cell(scenario, holds, ("hypothesis",)).assign_coords(
        hypothesis=[": ".join(pair) for pair in hypotheses]
    )
    estimates = named(gap=gap, value=value).assign(
        holds=met, standing=("bound", [bound.standing for bound in kinds.values()])
    )

    below = student_interval(gaps - each_value, value["mean"].size)["low"] > 0
    widest = Estimate.at(gap, where_least(-gap["mean"]))
    failing = [
        f"{name} ({bound.standing})" for name, bound in kinds.items() if below.sel(bound=name).any()
    ]
    verdict = (
        f"The test loss exceeds the training loss by up to {widest}. Of the bounds on that gap "
        f"after Arora et al., it clearly exceeds {listed(failing) or 'none'}."
    )
    # Only a valid bound is held to its word.
    broken = (below & (estimates["standing"] == "valid")).any()
    return finding(estimates, "Bounds", "differs" if broken else FINDING, verdict)


ANALYSIS = Analysis(judge)
