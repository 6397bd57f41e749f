"""What a user asks for: frozen settings, read from YAML and expanded into cells."""

from dropsde.scenario.cell import Cell
from dropsde.scenario.loading import load
from dropsde.scenario.scenario import Scenario

__all__ = ["Cell", "Scenario", "load"]
