"""Drawing in a second process while the analyses run, and then writing the figures and report."""

from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from pathlib import Path

import xarray as xr

from dropsde.errors import Failure
from dropsde.registry import FIGURES
from dropsde.report.html.page import Rendered, write_report
from dropsde.report.overview import Overview
from dropsde.results.folder import ResultsFolder

Figures = dict[str, Rendered | Failure]
# The helper gets a copy of the results, with every baseline spelled out.
_MAX_BYTES = 2**27


class Publisher:
    """The helper only returns bytes. Whatever it does not deliver is drawn in this process."""

    def __init__(self, helper: Executor | None = None) -> None:
        self._helper = helper
        self._started: dict[bool, Future[Figures]] = {}

    def start(self, results: xr.DataTree, after_analyses: bool) -> None:
        if self._helper and results.nbytes <= _MAX_BYTES:
            with suppress(BrokenExecutor):
                # A copy of the tree, because the analyses add to it while it is being sent.
                self._started[after_analyses] = self._helper.submit(
                    _render, results.copy(), after_analyses
                )

    def publish(self, overview: Overview, folder: ResultsFolder) -> list[Path]:
        """Write the figures and the report, and return their files."""
        figures = self._finish(overview.results, False) | self._finish(overview.results, True)
        order = {kind: position for position, kind in enumerate(FIGURES)}
        names = sorted(figures, key=lambda name: order[name.rstrip("_0123456789")])
        drawn = {name: each for name in names if isinstance(each := figures[name], Rendered)}
        crashes = {name: each for name in names if isinstance(each := figures[name], Failure)}
        files = {
            name + end: data for name, each in drawn.items() for end, data in each.files.items()
        }
        folder.log(crashes.values(), keep=True)
        written = folder.figures.write(files)
        folder.figures.remove_outdated()
        written.append(write_report(overview, folder, drawn, crashes))
        folder.note_written(written)
        return written

    def _finish(self, results: xr.DataTree, after_analyses: bool) -> Figures:
        future = self._started.get(after_analyses)
        if future and not future.exception():
            return future.result()
        return _render(results, after_analyses)


def _render(results: xr.DataTree, after_analyses: bool) -> Figures:
    from dropsde.report.figures.gallery import render  # matplotlib is slow to import.

    return render(results, after_analyses)
