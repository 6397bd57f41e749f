"""Writing a folder's figures and its report, with the drawing begun early in a second process."""

from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import suppress
from pathlib import Path

import xarray as xr

from dropsde.errors import Failure
from dropsde.registry import FIGURES
from dropsde.report.figures.rendered import RenderedFigure, files_by_name
from dropsde.report.html.page import write_report
from dropsde.report.html.tables import tables_of
from dropsde.report.overview import Overview
from dropsde.results.folder import ResultsFolder

Figures = dict[str, RenderedFigure | Failure]
# Larger results are drawn here, since the other process gets a copy with every baseline in full.
_MAX_BYTES = 2**27


class Publisher:
    """Draws a run's figures, and writes them with the report.

    If there is a drawing `process`, `start` hands it the figures early. It only returns bytes, so
    that no two processes write the folder. Whatever it does not deliver, `publish` draws itself.
    """

    def __init__(self, process: Executor | None = None) -> None:
        self._process = process
        # By whether the figures need the analyses.
        self._started: dict[bool, Future[Figures]] = {}

    def start(self, results: xr.DataTree, after_analyses: bool) -> None:
        """Begin to draw the figures that need the analyses, or else those that do not."""
        if self._process and results.nbytes <= _MAX_BYTES:
            with suppress(BrokenExecutor):
                # A copy of the tree, because the analyses add to it while it is being sent.
                self._started[after_analyses] = self._process.submit(
                    _render, results.copy(), after_analyses
                )

    def publish(self, overview: Overview, folder: ResultsFolder) -> list[Path]:
        """Write the figures and the report, and return their files."""
        tables = tables_of(overview)  # The other process may still be drawing.
        figures = self._finish(overview.results, False) | self._finish(overview.results, True)
        # The report has them in the catalog's order. A name is a kind, and maybe a page's number.
        names = sorted(figures, key=lambda name: list(FIGURES).index(name.rstrip("_0123456789")))
        drawn = {n: figure for n in names if isinstance(figure := figures[n], RenderedFigure)}
        crashes = {n: crash for n in names if isinstance(crash := figures[n], Failure)}
        folder.log(crashes.values(), keep=True)
        written = folder.figures.write(files_by_name(drawn))
        folder.figures.remove_outdated()
        written.append(write_report(overview, folder, drawn, crashes, tables))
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
