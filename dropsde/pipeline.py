"""The course of one run: simulate, analyse, save, and draw meanwhile."""

from dataclasses import dataclass
from typing import NamedTuple

import xarray as xr

from dropsde.analysis.suite import experiments_for, jobs_of, judge
from dropsde.errors import Failure
from dropsde.report import plan_text
from dropsde.report.figures.process import drawing_process, has_spare_core
from dropsde.report.html.page import write_report
from dropsde.report.overview import Overview
from dropsde.report.publish import Publisher
from dropsde.report.terminal import progress_bar, show
from dropsde.results.cells import CellStore, MemoryStore
from dropsde.results.folder import ResultsFolder
from dropsde.results.netcdf import open_results
from dropsde.runner import freshness
from dropsde.runner.collect import collect
from dropsde.runner.execute import Executor, Report
from dropsde.runner.job import Job, Task
from dropsde.runner.plan import Plan
from dropsde.runner.seen_data import store_rows


class _Computed(NamedTuple):
    results: xr.DataTree
    keys: list[str]  # of every job, the analyses' experiments too
    failures: list[Failure]


@dataclass(frozen=True)
class Pipeline:
    plan: Plan
    executor: Executor
    quiet: bool

    def in_memory(self) -> Overview:
        store = MemoryStore()
        self.executor.call(freshness.first_steps, self.plan)
        return Overview(self._compute(self._announce(store), store, Publisher()).results)

    def into(self, folder: ResultsFolder, figures: bool, overwrite: bool) -> Overview:
        plan, call = self.plan, self.executor.call
        review = call(freshness.review, plan, folder.cells, overwrite)
        plan.stored_names = review.evidence.stored_names
        with folder.claimed(plan.scenario, plan.keys, overwrite, call(Plan.former_keys, plan)):
            call(review.apply, plan, folder.cells, overwrite)
            histories = [job.origin.seen for job in plan.footprints if job.origin]
            call(store_rows, list(plan.scenario.cells.values()), histories, folder.cells.folder)
            tasks = self._announce(folder.cells)
            if not (tasks or overwrite) and folder.holds(plan.scenario, plan.keys, figures):
                folder.tidy()
                return Overview(open_results(folder.path))
            with drawing_process(figures and has_spare_core()) as process:
                publisher = Publisher(process)
                results, keys, failures = self._compute(tasks, folder.cells, publisher)
                if not overwrite:
                    folder.refuse_other_numbers(results)
                folder.save(results, reused_all=not tasks)
                folder.log(failures)
                folder.tidy(keys, overwrite)
                overview = Overview(results)
                if figures:
                    with progress_bar("Drawing", self.quiet):
                        publisher.publish(overview, folder)
                else:
                    write_report(overview, folder)
        return overview

    def _announce(self, store: CellStore) -> list[Task]:
        """Show the plan, and return the batches that the store lacks."""
        self.executor.check(self.plan, store)
        tasks = self.executor.call(self.plan.tasks, store)
        if not self.quiet:
            show(plan_text.describe_plan(self.plan))
            if resuming := plan_text.describe_resuming(self.plan, tasks, store):
                show(resuming)
        return tasks

    def _compute(self, tasks: list[Task], store: CellStore, publisher: Publisher) -> _Computed:
        plan, call = self.plan, self.executor.call
        with progress_bar("Simulating", self.quiet) as report:
            failures = self._complete(tasks, list(plan.footprints), store, report)
        with progress_bar("Analysing", self.quiet) as report:
            results = call(collect, plan, store, failures)
            publisher.start(results, after_analyses=False)
            experiments = call(experiments_for, results, plan, store)
            jobs = jobs_of(experiments)
            # What is found about a run that failed must not outlast the failure.
            store = MemoryStore() if failures else store
            failures |= self._complete(call(plan.tasks, store, jobs), jobs, store, report)
            results, crashes = call(judge, results, plan, experiments, store, failures)
            publisher.start(results, after_analyses=True)
        keys = plan.keys + [job.key for job in jobs]
        return _Computed(results, keys, [*failures.values(), *crashes])

    def _complete(
        self, tasks: list[Task], jobs: list[Job], store: CellStore, report: Report
    ) -> dict[Job, Failure]:
        """Run the batches, and then whatever of `jobs` was removed from the store meanwhile."""
        failures = self.executor.run(tasks, store, report)
        sound = [job for job in jobs if job not in failures]
        if tasks and (removed := self.executor.call(self.plan.tasks, store, sound)):
            failures |= self.executor.run(removed, store, report)
        return failures
