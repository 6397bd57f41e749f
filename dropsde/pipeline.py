"""The steps of one run, in order: prepare the folder, simulate, analyse, save and report.

A second process draws the figures while the analyses run. The results are saved and the answer is
printed without waiting for it.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dropsde.analysis.suite import experiments_for, jobs_of, judge
from dropsde.errors import Failure, InputError
from dropsde.files import Record
from dropsde.migrate.cells import CellMigration, PlannedJob
from dropsde.report import plan_text
from dropsde.report.figures.process import drawing_process, has_spare_core
from dropsde.report.html.page import write_report
from dropsde.report.overview import Overview
from dropsde.report.printing import show
from dropsde.report.publish import Publisher
from dropsde.report.terminal import closing_text, progress_bar, wrapped
from dropsde.results.cells import CellStore, MemoryStore
from dropsde.results.folder import LOG_FILE, OVERWRITE_REMEDY, ResultsFolder
from dropsde.results.netcdf import open_results
from dropsde.results.stored_answer import StoredAnswer, checksum_of_inputs, store_answer
from dropsde.runner import freshness
from dropsde.runner.collect import collect
from dropsde.runner.execute import Executor, Report
from dropsde.runner.job import Job, Task, normalised
from dropsde.runner.plan import Plan
from dropsde.runner.seen_data import store_rows


class _Computed(NamedTuple):
    """The results of a run with its analyses, and the crashes on the way."""

    overview: Overview
    keys: list[str]  # of every job, the analyses' experiments too
    failures: list[Failure]


@dataclass(frozen=True)
class Pipeline:
    """Carries out a plan. The `executor` does the computing, here or on a cluster."""

    plan: Plan
    executor: Executor
    quiet: bool

    def in_memory(self) -> Overview:
        """Run without a results folder."""
        store = MemoryStore()
        self.executor.call(freshness.first_steps, self.plan)
        overview = self._compute(self._announce(store), store, Publisher()).overview
        self._answer(overview)
        return overview

    def into(
        self, folder: ResultsFolder, figures: bool, overwrite: bool, inputs: str | None = None
    ) -> Overview:
        """Run into a folder and reuse what it holds.

        With `inputs`, which is what `checksum_of_inputs` gave before the plan was made, the folder
        also keeps the printed answer.
        """
        plan = self.plan
        # Before the folder is touched, since this is where faults in a user's code show.
        evidence = self.executor.call(freshness.gather_evidence, plan)
        with folder.locked_for(plan.scenario, overwrite):
            migration = self._take_over(folder, evidence, overwrite)
            tasks = self._announce(folder.cells)
            if not (tasks or overwrite) and folder.holds(plan.scenario, plan.keys, figures):
                folder.tidy()
                migration.remove_old_cells()
                overview = Overview(open_results(folder.path))
                answer = self._answer(overview)
            else:
                with drawing_process(figures and has_spare_core()) as process:
                    publisher = Publisher(process)
                    overview = self._compute_and_save(tasks, folder, publisher, overwrite)
                    migration.remove_old_cells()
                    answer = self._answer(overview)
                    self._write_report(overview, folder, publisher if figures else None)
            if inputs:
                self._keep_answer(answer, overview, folder, figures, inputs)
        return overview

    def _compute_and_save(
        self, tasks: list[Task], folder: ResultsFolder, publisher: Publisher, overwrite: bool
    ) -> Overview:
        overview, keys, failures = self._compute(tasks, folder.cells, publisher)
        if not overwrite:
            folder.refuse_other_numbers(overview.results)
        folder.save(overview.results, reused_all=not tasks)
        folder.save_summary(overview.summary)
        folder.log(failures)
        folder.tidy(keys, overwrite)
        return overview

    def _answer(self, overview: Overview) -> str:
        """Print the answer and return it, unless the run is quiet."""
        if self.quiet:
            return ""
        answer = closing_text(overview)
        # The report is still written if the reader of a pipe has gone, as `head` does.
        with suppress(BrokenPipeError):
            show(f"\n{answer}")
        return answer

    def _write_report(
        self, overview: Overview, folder: ResultsFolder, publisher: Publisher | None
    ) -> None:
        """Write the report, with figures if there is a `publisher`, and print their faults."""
        if not publisher:
            folder.note_written([write_report(overview, folder)])
            return
        printed = [] if self.quiet else overview.doubts
        with progress_bar("Drawing", self.quiet):
            publisher.publish(overview, folder)
        for verdict in [] if self.quiet else overview.doubts:
            if verdict not in printed:
                show(wrapped(str(verdict)))

    def _keep_answer(
        self, answer: str, overview: Overview, folder: ResultsFolder, figures: bool, inputs: str
    ) -> None:
        """Store what the same command would print next time, if it would have nothing to do."""
        plan, store = self.plan, folder.cells
        # A crash is tried again, and so are cells that were removed and data that was edited.
        if (folder.path / LOG_FILE).exists() or self.executor.call(plan.tasks, store):
            return
        if inputs == checksum_of_inputs(plan.scenario, folder.path):
            opening = plan_text.describe_plan(plan), plan_text.describe_resuming(plan, [], store)
            text = "\n".join([*opening, "", answer])
            stored = StoredAnswer(text, has_problems=bool(overview.results.attrs["problems"]))
            store_answer(stored, folder.path, folder.own_names, inputs, figures)

    def _take_over(
        self, folder: ResultsFolder, evidence: freshness.Evidence, overwrite: bool
    ) -> CellMigration:
        """Leave in the locked folder only cells that count for this run, and claim it.

        Without `overwrite`, a folder that would lose results by that is refused, and stays as it
        was. The migration that is returned knows which old cells to remove in the end.
        """
        plan, call, store = self.plan, self.executor.call, folder.cells
        stored_runs = list(folder.stored_runs().values())
        migration = call(_find_migration, plan, store.folder, stored_runs)
        if not overwrite:
            folder.refuse_to_lose(plan.scenario, {*plan.keys, *migration.replaced})
        with migration.copying(store.checkpoint_path):
            for job, placement in plan.ruled_out(store, plan.footprints).items():
                if not overwrite:
                    raise InputError(
                        f"{folder.path} holds results of other settings (engine or device): they "
                        f"were computed by {placement}. {OVERWRITE_REMEDY}"
                    )
                store.discard(job.key)
            call(freshness.reconcile, plan, store, evidence, overwrite)
        folder.claim(plan.scenario, plan.keys)
        histories = [job.origin.seen for job in plan.footprints if job.origin]
        call(store_rows, list(plan.scenario.cells.values()), histories, store.folder)
        return migration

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
        """Run the batches, collect their results, and add the findings of the analyses."""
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
            for job in plan.ruled_out(store, jobs):
                store.discard(job.key)
            failures |= self._complete(call(plan.tasks, store, jobs), jobs, store, report)
            results, crashes = call(judge, results, plan, experiments, store, failures)
            publisher.start(results, after_analyses=True)
            overview = Overview(results)
            try:
                # The records behind the answer are stored with the results.
                results.attrs |= overview.headline.as_attributes()
            except Exception as error:
                crashes.append(Failure.of(error))
        keys = plan.keys + [job.key for job in jobs]
        return _Computed(overview, keys, [*failures.values(), *crashes])

    def _complete(
        self, tasks: list[Task], jobs: list[Job], store: CellStore, report: Report
    ) -> dict[Job, Failure]:
        """Run the batches, and then whatever of `jobs` was removed from the store meanwhile."""
        failures = self.executor.run(tasks, store, report)
        intact = [job for job in jobs if job not in failures]
        if tasks and (removed := self.executor.call(self.plan.tasks, store, intact)):
            failures |= self.executor.run(removed, store, report)
        return failures


def _find_migration(plan: Plan, cells: Path, stored_runs: list[Record]) -> CellMigration:
    """Match the plan's jobs with the cells that an earlier release has left in `cells`, if any."""
    settings = plan.scenario.cells
    jobs = (
        PlannedJob(job, role, normalised(settings[at]).noise, tuple(plan.allowed_placements(job)))
        for role, by_cell in plan.jobs.items()
        for at, job in by_cell.items()
    )
    return CellMigration.find(cells, stored_runs, plan.scenario, jobs)
