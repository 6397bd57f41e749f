"""Each generalization bound that applies, beside the measured gap."""

import numpy as np
import xarray as xr

from dropsde.analysis.finding import Analysis, Outcomes, finding, named, per_cell
from dropsde.objectives.base import build_objective
from dropsde.results.statistics import final, healthy, interval
from dropsde.runner.plan import Plan
from dropsde.scenario.grid import Index
from dropsde.theory import Bound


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
        if not objective.averages_exactly:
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
    gap = interval(final(healthy(runs, "test_loss") - healthy(runs, "loss")))
    value = interval(
        per_cell(scenario, values, ("bound", "replica")).assign_coords(bound=list(kinds))
    )
    met = per_cell(scenario, holds, ("hypothesis",)).assign_coords(
        hypothesis=[": ".join(pair) for pair in hypotheses]
    )
    estimates = named(gap=gap, value=value).assign(
        holds=met, standing=("bound", [bound.standing for bound in kinds.values()])
    )

    exceeded = value["mean"] < gap["low"].fillna(gap["mean"])
    parts = []
    for name, bound in kinds.items():
        own = met.isel(hypothesis=[k for k, pair in enumerate(hypotheses) if pair[0] == name])
        count = int(exceeded.sel(bound=name).sum())
        size = (
            f"is below the gap in {count} cells"
            if count
            else f"is {float(value['mean'].sel(bound=name).min()):.3g} or more"
        )
        parts.append(
            f"{name} ({bound.standing}{'' if (own == 1).all() else '; not all hypotheses met'}) "
            f"{size}"
        )
    verdict = f"The gap is at most {float(gap['mean'].max()):.3g}. {'; '.join(parts)}."
    return finding(estimates, "Bounds", "differs" if exceeded.any() else "note", verdict)


ANALYSIS = Analysis(judge)
