"""Does an independent integrator follow the same path?

Each OU flow takes its first Euler steps on the run's own engine, and again through torchsde.

    deviation = the distance between the two ends / the distance travelled
"""

import math
from dataclasses import dataclass

import xarray as xr

from dropsde.analysis.base import Analysis, Experiments, Outcomes, finding, per_cell
from dropsde.analysis.decision import Decision
from dropsde.analysis.runs import FinishedRuns
from dropsde.engines.choice import engine_for_given_noise
from dropsde.registry import ENGINES
from dropsde.results.cells import Arrays
from dropsde.results.tree import scenario_of
from dropsde.results.verdicts import Mark
from dropsde.runner.job import Method, Simulate, Task

STEPS = 50
# A short run gets fewer steps, so that the check stays a small part of it.
_SHARE_OF_RUN = 0.02
TOLERANCE = {"float32": 1e-3, "float64": 1e-8}
_TITLE = "Agreement with torchsde"


@dataclass(frozen=True)
class BesideTorchsde(Method):
    """Take the first steps on both engines, and store the `deviation` as (job, replica)."""

    name = "beside torchsde"
    most_replicas = 1

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        steps = task.footprint.timeline.steps
        steps = min(steps, STEPS, max(5, int(_SHARE_OF_RUN * steps)))
        batch = task.batch(change=lambda cell: cell.with_dynamics(method="euler"))
        start, ends = task.start(batch).weights, []
        for engine in (engine_for_given_noise(batch.cell), ENGINES["torchsde"]):
            state = task.start(batch)
            engine(batch).advance(state, steps)
            ends.append(state.weights.double())
        # A path that hardly moves is compared on the scale of its rounding.
        travelled = (ends[0] - start).norm(dim=-1) + 1e-3 * start.norm(dim=-1) + 1e-300
        deviation = (ends[1] - ends[0]).norm(dim=-1) / travelled
        return {"deviation": deviation.nan_to_num(math.inf, math.inf).cpu().numpy()}


def experiments(runs: FinishedRuns) -> Experiments:
    """Ask for the comparison in each OU flow that torchsde can integrate."""
    jobs = {
        at: job.by(BesideTorchsde())
        for at, job in runs.jobs.items()
        if job.cell.is_ou_flow
        and not ENGINES["torchsde"].declines(job.cell.with_dynamics(method="euler"))
    }
    return Experiments(jobs)


def judge(results: xr.DataTree, outcomes: Outcomes) -> xr.Dataset | None:
    """Judge each `deviation` by its cell's precision, unless the path diverged."""
    scenario, by_cell = scenario_of(results), outcomes.by_label
    deviation = per_cell(scenario, {at: by_cell[at].arrays["deviation"][0] for at in by_cell})
    deviation = deviation.where(~results["diverged"].isel(replica=0, drop=True))
    if deviation.isnull().all():
        return None

    cells = {at: outcome.job.cell for at, outcome in by_cell.items()}
    tolerance = per_cell(scenario, {at: TOLERANCE[cell.precision] for at, cell in cells.items()})
    text = "Over the first steps, the independent solver torchsde "
    if math.isfinite(largest := float(deviation.max())):
        text += f"deviates by at most {largest:.0e} of the distance travelled"
    else:
        text += "or the run's own engine overflows"
    if any(cell.uses_heun for cell in cells.values()):
        text += " (with Euler in place of Heun, which torchsde cannot match)"
    verdict = Decision.exact(deviation / tolerance, 1).verdict(
        _TITLE,
        Mark.WARNING,
        alarm=f"{text}. Rounding is amplified: lower dynamics.dt or use precision: float64.",
        ok=f"{text}.",
    )
    return finding(xr.Dataset({"deviation": deviation}), verdict)


ANALYSIS = Analysis(judge, experiments)
