"""Running the analyses that a scenario asks for: first their experiments, then their judges.

The runs are worth saving whatever becomes of an analysis, so no exception leaves this file. A
crash is recorded in place of the finding.
"""

import xarray as xr

from dropsde.analysis.base import Experiments, Outcome, Outcomes, finding
from dropsde.analysis.runs import FinishedRuns
from dropsde.errors import Failure
from dropsde.registry import ANALYSES
from dropsde.results.cells import CellStore
from dropsde.results.folder import LOG_FILE
from dropsde.results.tree import add_finding
from dropsde.results.verdicts import Mark, Verdict
from dropsde.runner.job import Job
from dropsde.runner.plan import Plan

# By the name of an analysis: its experiments, or why it could not list them.
Requests = dict[str, Experiments | Failure]


def experiments_for(results: xr.DataTree, plan: Plan, store: CellStore) -> Requests:
    """Ask each analysis what it needs beyond the results."""
    runs = FinishedRuns(plan, results, store)
    requests: Requests = {}
    for name in plan.scenario.analyses:
        try:
            requests[name] = ANALYSES[name].experiments(runs)
        except Exception as error:
            requests[name] = Failure.of(error)
    return requests


def jobs_of(requests: Requests) -> list[Job]:
    """List the jobs of all analyses, each once."""
    listed = [request for request in requests.values() if isinstance(request, Experiments)]
    return list(dict.fromkeys(job for request in listed for job in request.jobs.values()))


def judge(
    results: xr.DataTree,
    plan: Plan,
    requests: Requests,
    store: CellStore,
    failures: dict[Job, Failure],
) -> tuple[xr.DataTree, list[Failure]]:
    """Add each finding to `results` as the group analysis/<name>, and list the crashes."""
    crashes = []
    for name, request in requests.items():
        group = _finding_of(name, results, plan, request, store, failures)
        if isinstance(group, Failure):
            crashes.append(group)
            text = (
                f"Could not be computed: {group.summary}. This says nothing about the run. "
                f"A results folder keeps the traceback, in {LOG_FILE}."
            )
            group = finding(xr.Dataset(), Verdict(Mark.CRASHED, name, text))
        if group is not None:
            add_finding(results, name, group)
    return results, crashes


def _finding_of(
    name: str,
    results: xr.DataTree,
    plan: Plan,
    request: Experiments | Failure,
    store: CellStore,
    failures: dict[Job, Failure],
) -> xr.Dataset | Failure | None:
    """Give one analysis's judge its outcomes. Return its finding, or the first failure."""
    if isinstance(request, Failure):
        return request
    if failed := [failures[job] for job in request.jobs.values() if job in failures]:
        return failed[0]
    try:
        outcomes = {}
        for label, job in request.jobs.items():
            arrays = store.gathered(job.key, plan.replicas_of(job))
            outcomes[label] = Outcome(job, plan.footprint(job).timeline, arrays)
        return ANALYSES[name].judge(results, Outcomes(outcomes, request.notes))
    except Exception as error:
        return Failure.of(error)
