"""Does an independent integrator follow the same path?"""

import numpy as np
import xarray as xr

from dropsde.analysis.finding import finding, per_cell
from dropsde.engines.batch import Batch
from dropsde.engines.choice import engine_class, probing_engine
from dropsde.results import NOISY
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan, Task

STEPS = 50
# Of a wide or costly model, fewer steps: the check should stay a small part of the run.
_SHARE_OF_RUN = 0.02
TOLERANCE = {"float32": 1e-3, "float64": 1e-8}


def torchsde_check(results: xr.DataTree, plan: Plan) -> xr.Dataset | None:
    """The first steps of replica 0 of every OU flow, on its own engine and through torchsde.

    The deviation is the distance between the two ends over the distance travelled.
    """
    jobs = {at: job for at, job in plan.jobs[NOISY].items() if job.cell.is_ou_flow}
    if not jobs:
        return None
    deviations: dict[Job, float] = {}
    for task in plan.batched(dict.fromkeys(jobs.values(), (0,))):
        deviations |= zip(task.jobs, _deviations(task), strict=True)
    deviation = per_cell(plan.scenario, {at: deviations[job] for at, job in jobs.items()})
    deviation = deviation.where(~results["diverged"].isel(replica=0, drop=True))
    if deviation.isnull().all():
        return None

    tolerance = per_cell(
        plan.scenario, {at: TOLERANCE[job.cell.precision] for at, job in jobs.items()}
    )
    agrees = not (deviation > tolerance).any()
    verdict = f"torchsde deviates by at most {float(deviation.max()):.1e} of the distance travelled"
    verdict += " over the first steps"
    if any(job.cell.uses_heun for job in jobs.values()):
        verdict += " (with Euler in place of Heun, which torchsde cannot match)"
    verdict += (
        "." if agrees else ". Rounding is amplified: lower dynamics.dt or use precision: float64."
    )
    return finding(
        xr.Dataset({"deviation": deviation}), "torchsde", "pass" if agrees else "warn", verdict
    )


def _deviations(task: Task) -> list[float]:
    cells = [job.cell.with_dynamics(method="euler") for job in task.jobs]
    cell, steps = cells[0], task.footprint.schedule.steps
    steps = min(steps, STEPS, max(5, int(_SHARE_OF_RUN * steps)))
    batch = Batch(cells, task.replicas, cell.device)
    ends = []
    for engine in (probing_engine(batch), engine_class("torchsde", cell, cell.device)(batch)):
        state = batch.start()
        engine.advance(state, steps)
        ends.append(state.weights[:, 0].double())
    start = batch.start().weights[:, 0]
    # A path that hardly moves is compared on the scale of its rounding.
    travelled = (ends[0] - start).norm(dim=-1) + 1e-3 * start.norm(dim=-1) + 1e-300
    return np.nan_to_num(
        ((ends[1] - ends[0]).norm(dim=-1) / travelled).cpu().numpy(), nan=np.inf
    ).tolist()
