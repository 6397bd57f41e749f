"""Finding things in a tree of results."""

from functools import lru_cache

import xarray as xr

from dropsde.scenario import Scenario
from dropsde.scenario.loading import parse

ANALYSIS = "analysis"


def scenario_of(results: xr.DataTree) -> Scenario:
    return _parsed(results.attrs["scenario"])


def baselines_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    return {name: node.to_dataset() for name, node in results.children.items() if name != ANALYSIS}


def findings_of(results: xr.DataTree) -> dict[str, xr.Dataset]:
    nodes = results.children[ANALYSIS].children if ANALYSIS in results.children else {}
    return {name: node.to_dataset() for name, node in nodes.items()}


def headline_of(results: xr.DataTree) -> list[str]:
    """The scalar variables that tell most about these results."""
    cells = scenario_of(results).cells.values()
    names = dict.fromkeys(name for cell in cells for name in cell.model.headline)
    return [name for name in names if name in results.data_vars]


@lru_cache(maxsize=4)
def _parsed(text: str) -> Scenario:
    return parse(text, "the stored scenario", {})
