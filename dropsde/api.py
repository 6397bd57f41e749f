"""The Python interface. The command line calls the same functions."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from dropsde.engines.sde import DropoutSDE
from dropsde.errors import InputError, ScenarioError
from dropsde.pipeline import Pipeline
from dropsde.registry import ENGINES
from dropsde.report import plan_text
from dropsde.report.notebook import with_answer
from dropsde.report.printing import show
from dropsde.results import NOISY
from dropsde.results.folder import ResultsFolder
from dropsde.results.stored_answer import checksum_of_inputs
from dropsde.runner.execute import Executor
from dropsde.runner.freshness import first_steps
from dropsde.runner.job import Footprint, Job, Task, normalised
from dropsde.runner.later import measure_stored
from dropsde.runner.plan import Plan
from dropsde.runner.start import origins_of
from dropsde.runner.trained import keep_code
from dropsde.runtime.torch_settings import usual_settings
from dropsde.scenario import Scenario, load
from dropsde.scenario.runnable import refuse_code_from_files

ScenarioLike = Scenario | Mapping[str, Any] | str | os.PathLike[str]


@usual_settings()
def run(
    scenario: ScenarioLike,
    out: str | os.PathLike[str] | None = None,
    *,
    figures: bool = True,
    overwrite: bool = False,
    allow_code: bool = False,
    workers: int | None = None,
    scheduler: Any = None,
    quiet: bool = False,
) -> xr.DataTree:
    """Simulate a scenario, given as a `Scenario`, a dict or the path of a file.

    The root of the returned tree holds the noisy runs, and each baseline is a child. Variables are
    (swept keys..., replica, snapshot, ...). Diverged replicas and failed cells are listed in
    `attrs["problems"]`.

    With `out`, the results, the report and the `figures` are also saved in that folder, and what is
    already there is reused. Results of other settings are replaced only under `overwrite`.
    `allow_code` lets the scenario run the Python files that it names. `workers` starts a Dask
    cluster here; `scheduler` is the address of one, or a Dask client.
    """
    scenario = _as_scenario(scenario, allow_code)
    # Taken before the plan reads the data. A scheduler's workers read their own copy of it.
    keeps_answer = out is not None and not quiet and scheduler is None
    inputs = checksum_of_inputs(scenario, Path(out or "")) if keeps_answer else None
    with _executor(scenario, workers, scheduler) as executor, scenario.locating_errors():
        pipeline = Pipeline(executor.call(Plan, scenario), executor, quiet)
        if out is None:
            overview = pipeline.in_memory()
        else:
            overview = pipeline.into(ResultsFolder(out), figures, overwrite, inputs)
    results = with_answer(overview.results)
    keep_code(scenario, results, out)
    if out and not quiet:
        show(f"\nSaved in {out}")
    return results


@usual_settings()
def check(scenario: ScenarioLike, *, allow_code: bool = False) -> None:
    """Validate a scenario and print its plan, without running it."""
    scenario = _as_scenario(scenario, allow_code)
    with scenario.locating_errors():
        plan = Plan(scenario)
        first_steps(plan)
        show(plan_text.describe_plan(plan))
        show(plan_text.describe_stability(plan))
        show(plan_text.describe_places(plan))
        if theories := plan_text.describe_theories(plan):
            show(theories)


@usual_settings()
def measure(
    results: xr.DataTree,
    /,
    also: Iterable[str] | str = (),
    *,
    allow_code: bool = False,
    **functions: Callable[..., Any],
) -> xr.DataTree:
    """Return the results with further measurements, from their stored weights and with no training.

    `also` takes the words of `record.also`, and each other keyword is a function as under
    `record.measure`. For example:

        results = dropsde.measure(results, also=["curvature"], norm=lambda w: w["w"].norm())

    The values are those that the run would have recorded, in the baselines too. They are NaN at
    snapshots without weights, so the run needs `record.weights`. `results` may be a selection of
    cells, replicas or snapshots, and is left as it is. `allow_code` lets the stored scenario run
    the Python files that it names.
    """
    measured = with_answer(measure_stored(results, also, functions, allow_code))
    measured.encoding.update(results.encoding)
    return measured


@usual_settings()
def sde(scenario: ScenarioLike, *, allow_code: bool = False) -> DropoutSDE:
    """Return the SDE of a one-cell scenario with OU noise and a flow, for `torchsde.sdeint`."""
    scenario = _as_scenario(scenario, allow_code)
    cell, *others = scenario.cells.values()
    if others:
        remedy = 'Pick one, as in scenario.override({"sweep": {}, "cases": {}}).'
        raise ScenarioError(f"an SDE is one cell, and this has {len(others) + 1}. {remedy}")
    if not cell.is_ou_flow:
        raise ScenarioError("an SDE needs noise.kind: ou and dynamics.kind: flow.")
    cell = normalised(cell).with_dynamics(method="euler")
    if objection := ENGINES["torchsde"].declines(cell):
        raise ScenarioError(
            f"the SDE cannot express this: {objection}. Leave that out, or use `run`."
        )
    job = replace(
        # As on that engine, a noise of strength 0 keeps its place in the state.
        Job.noisy(cell.but(engine="torchsde")),
        origin=next(iter(origins_of(scenario, [NOISY]).values()), None),
    )
    task = Task((job,), tuple(range(scenario.replicas)), Footprint.of(job))
    batch = task.batch()
    return DropoutSDE.in_continuous_time(batch, task.start(batch))


def _as_scenario(source: ScenarioLike, allow_code: bool) -> Scenario:
    """Read or validate a scenario, and refuse one that runs a file without `allow_code`."""
    if isinstance(source, Scenario):
        scenario = source.revalidated()
    else:
        scenario = Scenario(**source) if isinstance(source, Mapping) else load(source)
    if not allow_code:
        refuse_code_from_files(scenario)
    return scenario


def _executor(
    scenario: Scenario, workers: int | None, scheduler: Any
) -> AbstractContextManager[Executor]:
    """Return what does the work: this process, or a Dask cluster that is held while it runs."""
    if workers is None and scheduler is None:
        return nullcontext(Executor())
    if workers is not None and (workers < 1 or scheduler is not None):
        raise InputError("Give a number of workers of at least 1, or a scheduler, but not both.")
    from dropsde.runner.cluster import connected  # Dask is an extra.

    return connected(scenario, workers, scheduler)
