"""Running the analyses that a scenario asks for."""

from collections.abc import Callable

import xarray as xr

from dropsde.analysis.bounds import bounds
from dropsde.analysis.early_stopping import early_stopping
from dropsde.analysis.finding import finding
from dropsde.analysis.long_run import long_run
from dropsde.analysis.noise_check import noise_check
from dropsde.analysis.rate import regularization_rate
from dropsde.analysis.regularizer import explicit_regularizer
from dropsde.analysis.settled import settled
from dropsde.analysis.small_noise import small_noise
from dropsde.analysis.step_check import step_check
from dropsde.analysis.torchsde_check import torchsde_check
from dropsde.results.tree import ANALYSIS
from dropsde.runner.execute import describe_failure
from dropsde.runner.plan import Plan

# An analysis answers None where it does not apply.
Analysis = Callable[[xr.DataTree, Plan], xr.Dataset | None]

ANALYSES: dict[str, Analysis] = {
    "regularizer": explicit_regularizer,
    "long_run": long_run,
    "rate": regularization_rate,
    "small_noise": small_noise,
    "early_stopping": early_stopping,
    "bounds": bounds,
    "settled": settled,
    "step": step_check,
    "noise": noise_check,
    "torchsde": torchsde_check,
}


def analyse(results: xr.DataTree, plan: Plan, report: Callable[[float], None]) -> None:
    """Add each finding to `results` as the group analysis/<name>."""
    for done, name in enumerate(plan.scenario.analyses):
        report(done / len(plan.scenario.analyses))
        try:
            found = ANALYSES[name](results, plan)
        except Exception as error:  # The runs are worth saving whatever becomes of an analysis.
            verdict = f"Could not be computed: {describe_failure(error)}"
            found = finding(xr.Dataset(), name, "warn", verdict)
        if found is not None:
            results[f"{ANALYSIS}/{name}"] = xr.DataTree(found)
