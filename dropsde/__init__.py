"""Dropout as a noise process. The names in `__all__` are the public interface."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dropsde.version import VERSION

if TYPE_CHECKING:
    from dropsde import theory
    from dropsde.api import check, run, sde, trained_module
    from dropsde.errors import InputError
    from dropsde.noise.layer import NoiseLayer
    from dropsde.report.gallery import plot
    from dropsde.results.netcdf import open_results
    from dropsde.results.summary import summary
    from dropsde.scenario import Scenario, load

__version__ = VERSION
__all__ = [
    "InputError",
    "NoiseLayer",
    "Scenario",
    "check",
    "load",
    "open_results",
    "plot",
    "run",
    "sde",
    "summary",
    "theory",
    "trained_module",
]

# Imported on first use, so that `--help` and a mistyped scenario do not wait for torch.
_HOMES = {
    "InputError": "errors",
    "NoiseLayer": "noise.layer",
    "Scenario": "scenario",
    "check": "api",
    "load": "scenario",
    "open_results": "results.netcdf",
    "plot": "report.gallery",
    "run": "api",
    "sde": "api",
    "trained_module": "api",
    "summary": "results.summary",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return resolve_name("dropsde.theory:")
    if name not in _HOMES:
        raise AttributeError(f"module 'dropsde' has no attribute '{name}'")
    return resolve_name(f"dropsde.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
