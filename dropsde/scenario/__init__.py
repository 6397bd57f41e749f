"""What a user asks for: frozen settings, read from YAML and expanded into cells.

A scenario passes through `yaml_text` (text to dicts), `objects` (Python values), `overrides`
(`--set`) and `sweep` (one `Cell` for each combination), and `loading` joins these steps. Each block
of a cell has a file with its settings. Nothing here loads torch, numba or matplotlib.
"""

from dropsde.scenario.cell import Cell
from dropsde.scenario.loading import load
from dropsde.scenario.scenario import Scenario

__all__ = ["Cell", "Scenario", "load"]
