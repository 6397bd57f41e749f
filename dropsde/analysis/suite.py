"""Running the analyses that a scenario asks for: first their experiments, then their judgements."""

from collections.abc import Hashable

import xarray as xr

from dropsde.analysis.finding import Outcome, finding
from dropsde.errors import Failure
from dropsde.registry import ANALYSES
from dropsde.results.cells import CellStore
from dropsde.results.folder import LOG_FILE
from dropsde.results.headline import Headline
from dropsde.results.tree import CRASHED, add_finding
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan

# By analysis: its jobs under its own labels, or why it could not list them.
Experiments = dict[str, dict[Hashable, Job] | Failure]


def experiments_for(results: xr.DataTree, plan: Plan, store: CellStore) -> Experiments:
    experiments: Experiments = {}
    for name in plan.scenario.analyses:
        try:
            experiments[name] = ANALYSES[name].experiments(results, plan, store)
        except Exception as error:  # The runs are worth saving whatever becomes of an analysis.
            experiments[name] = Failure.of(error)
    return experiments


def jobs_of(experiments: Experiments) -> list[Job]:
    listed = (jobs.values() for jobs in experiments.values() if not isinstance(jobs, Failure))
    return list(dict.fromkeys(job for jobs in listed for job in jobs))


def judge(
    results: xr.DataTree,
    plan: Plan,
    experiments: Experiments,
    store: CellStore,
    failures: dict[Job, Failure],
) -> tuple[xr.DataTree, list[Failure]]:
    """Add each finding to `results` as the group analysis/<name>, and list those that crashed.

    The records behind the answer are stored too, as attributes.
    """
    crashes = []
    try:
        results.attrs |= Headline(results).as_attributes()
    except Exception as error:  # The runs are worth saving without them.
        crashes.append(Failure.of(error))
    for name, jobs in experiments.items():
        found = (
            jobs
            if isinstance(jobs, Failure)
            else _judged(name, results, plan, jobs, store, failures)
        )
        if isinstance(found, Failure):
            crashes.append(found)
            verdict = (
                f"Could not be computed: {found.summary}. This says nothing about the run. "
                f"A results folder keeps the traceback, in {LOG_FILE}."
            )
            found = finding(xr.Dataset(), name, CRASHED, verdict)
        if found is not None:
            add_finding(results, name, found)
    return results, crashes


def _judged(
    name: str,
    results: xr.DataTree,
    plan: Plan,
    jobs: dict[Hashable, Job],
    store: CellStore,
    failures: dict[Job, Failure],
) -> xr.Dataset | Failure | None:
    if failed := [failures[job] for job in jobs.values() if job in failures]:
        return failed[0]
    try:
        outcomes = {
            label: Outcome(job, store.gathered(job.key, plan.replicas_of(job)))
            for label, job in jobs.items()
        }
        return ANALYSES[name].judge(results, plan, outcomes)
    except Exception as error:
        return Failure.of(error)
