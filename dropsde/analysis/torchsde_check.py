"""Does an independent integrator follow the same path?"""

from dataclasses import dataclass

import xarray as xr

from dropsde.analysis.finding import Analysis, Outcomes, finding, per_cell
from dropsde.engines.choice import probing_engine
from dropsde.registry import ENGINES
from dropsde.results import NOISY
from dropsde.results.cells import Arrays, CellStore
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.runner.plan import Plan
from dropsde.scenario.sweep import Index

STEPS = 50
# Of a wide or costly model, fewer steps: the check should stay a small part of the run.
_SHARE_OF_RUN = 0.02
TOLERANCE = {"float32": 1e-3, "float64": 1e-8}


@dataclass(frozen=True)
class BesideTorchsde(Method):
    """Take the first Euler steps on the run's own engine, and again through torchsde.

    The `deviation` is the distance between the two ends over the distance travelled.
    """

    name = "beside torchsde"
    most_replicas = 1

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        steps = task.footprint.timeline.steps
        steps = min(steps, STEPS, max(5, int(_SHARE_OF_RUN * steps)))
        batch = task.batch(change=lambda cell: cell.with_dynamics(method="euler"))
        start, ends = task.start(batch).weights, []
        for engine in (probing_engine(batch.cell), ENGINES["torchsde"]):
            state = task.start(batch)
            engine(batch).advance(state, steps)
            ends.append(state.weights.double())
        # A path that hardly moves is compared on the scale of its rounding.
        travelled = (ends[0] - start).norm(dim=-1) + 1e-3 * start.norm(dim=-1) + 1e-300
        deviation = (ends[1] - ends[0]).norm(dim=-1) / travelled
        return {"deviation": deviation.nan_to_num(float("inf"), float("inf")).cpu().numpy()}


def experiments(results: xr.DataTree, plan: Plan, store: CellStore) -> dict[Index, Job]:
    return {
        at: job.by(BesideTorchsde())
        for at, job in plan.jobs[NOISY].items()
        if job.cell.is_ou_flow
        and not ENGINES["torchsde"].declines(job.cell.with_dynamics(method="euler"))
    }


def judge(results: xr.DataTree, plan: Plan, outcomes: Outcomes) -> xr.Dataset | None:
    jobs = {at: each.job for at, each in outcomes.items()}
    deviations = {at: each.arrays["deviation"][0] for at, each in outcomes.items()}
    deviation = per_cell(plan.scenario, deviations)
    deviation = deviation.where(~results["diverged"].isel(replica=0, drop=True))
    if deviation.isnull().all():
        return None

    tolerance = per_cell(
        plan.scenario, {at: TOLERANCE[job.cell.precision] for at, job in jobs.items()}
    )
    agrees = not (deviation > tolerance).any()
    verdict = (
        "Over the first steps, the independent solver torchsde deviates by at most "
        f"{float(deviation.max()):.0e} of the distance travelled"
    )
    if any(job.cell.uses_heun for job in jobs.values()):
        verdict += " (with Euler in place of Heun, which torchsde cannot match)"
    verdict += (
        "." if agrees else ". Rounding is amplified: lower dynamics.dt or use precision: float64."
    )
    return finding(
        xr.Dataset({"deviation": deviation}),
        "Agreement with torchsde",
        "pass" if agrees else "warn",
        verdict,
    )


ANALYSIS = Analysis(judge, experiments)
