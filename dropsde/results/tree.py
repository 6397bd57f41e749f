"""Finding things in a tree of results."""

from dataclasses import dataclass
from functools import lru_cache

import xarray as xr

from dropsde.scenario import Scenario
from dropsde.scenario.grid import Axis
from dropsde.scenario.loading import parse

ANALYSIS = "analysis"
# The status of an analysis that raised an exception, which is no verdict on the run.
CRASHED = "error"


@dataclass(frozen=True)
class Verdict:
    status: str
    title: str
    text: str

    @property
    def mark(self) -> str:
        return {"pass": "ok", "warn": "warning"}.get(self.status, self.status)


def scenario_of(results: xr.DataTree) -> Scenario:
    return _parsed(results.attrs["scenario"])


def baselines_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    """Those that have any values. One that was declined has none."""
    groups = {
        name: node.to_dataset() for name, node in results.children.items() if name != ANALYSIS
    }
    return {name: each for name, each in groups.items() if each["loss"].notnull().any()}


def verdicts_of(results: xr.DataTree) -> list[Verdict]:
    """List the problems, then the analyses, then the baselines that are declined or in doubt."""
    problems = results.attrs.get("problems", "").splitlines()
    findings = [each.attrs for each in findings_of(results).values()]
    return [
        *(Verdict("problem", "Run", line) for line in problems),
        *(Verdict(each["status"], each["title"], each["verdict"]) for each in findings),
        *(
            Verdict("note", f"Baseline {name}", node.attrs[note])
            for name, node in results.children.items()
            for note in ("declined", "flags")
            if note in node.attrs
        ),
    ]


def strength_axis(scenario: Scenario) -> Axis | None:
    """The axis that sweeps the noise's variance over at least two values above zero."""
    axes = (axis for axis in scenario.axes if axis.key in ("noise.sigma", "noise.p"))
    return next((axis for axis in axes if sum(map(bool, axis.labels)) > 1), None)


def findings_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    nodes = results.children[ANALYSIS].children if ANALYSIS in results.children else {}
    return {name: node.to_dataset() for name, node in nodes.items()}


def headline_of(results: xr.DataTree) -> list[str]:
    """The scalar variables that tell most about these results."""
    cells = scenario_of(results).cells.values()
    names = dict.fromkeys(name for cell in cells for name in cell.model.headline)
    return own_scalars(results) + [name for name in names if name in results.data_vars]


def own_scalars(results: xr.DataTree) -> list[str]:
    """Return the user's own measurements that are one number for each path and snapshot."""
    cells = scenario_of(results).cells.values()
    names = dict.fromkeys(name for cell in cells for name in cell.record.functions)
    return [name for name in names if name in results and results[name].dims[-1] == "snapshot"]


@lru_cache(maxsize=4)
def _parsed(text: str) -> Scenario:
    return parse(text, "the stored scenario", {})
