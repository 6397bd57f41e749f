"""Every figure that a set of results has, drawn and saved."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import matplotlib
import xarray as xr
from matplotlib.figure import Figure

from dropsde.errors import InputError
from dropsde.files import replacing
from dropsde.registry import ANIMATIONS, FIGURES, KINDS_SHOWN
from dropsde.report.html import write_report
from dropsde.report.pages import Page, pages_of
from dropsde.report.style import RC
from dropsde.results.folder import ResultsFolder
from dropsde.results.netcdf import open_results
from dropsde.results.tree import scenario_of


def plot(results: xr.DataTree | str | os.PathLike[str]) -> dict[str, Figure]:
    """Draw the figures of `results`, or of a results folder, by name. Nothing is written."""
    tree = results if isinstance(results, xr.DataTree) else open_results(results)
    with _styled():
        drawn = {name: draw() for name, draw in _drawings(tree).items()}
    return {name: figure for name, figure in drawn.items() if figure}


def publish(
    results: xr.DataTree,
    folder: ResultsFolder,
    report: Callable[[float], None] = lambda share: None,
    animate: bool = False,
    helper: Executor | None = None,
) -> list[Path]:
    """Save every figure as PNG and PDF, write the report, and return the files.

    `helper` is a second process that draws from the end of the list, while this one starts at
    the front.
    """
    animations = {
        folder.figures / f"{name}{suffix}.gif": write
        for name in ANIMATIONS
        if animate
        for suffix, page in _named_pages(results)
        if (write := ANIMATIONS[name](page))
    }
    if animate and not animations:
        raise InputError(f"{folder.path} has no student weights to animate. Leave out --animate.")
    drawings = _drawings(results)
    shared = _Sharing(helper, results, folder.figures, list(drawings))
    drawn: dict[str, bool | None] = {}
    with _styled():
        for name in drawings:
            report(len(drawn) / len(drawings))
            drawn[name] = shared.outcome(name)
            if drawn[name] is None:
                drawn[name] = _save(drawings[name](), folder.figures / name)
        for path, write in animations.items():
            with replacing(path) as temporary:
                write(temporary)
    stems = {folder.figures / name: draw for name, draw in drawings.items() if drawn[name]}
    written = [stem.with_suffix(suffix) for stem in stems for suffix in (".png", ".pdf")]
    captioned = [
        (stem.with_suffix(".png"), draw.func.__doc__ or "") for stem, draw in stems.items()
    ]
    folder.list_figures([*written, *animations])
    return [*written, *animations, write_report(results, folder, captioned)]


class _Sharing:
    """Hands a helper one figure at a time, so that the two processes finish together."""

    def __init__(
        self, helper: Executor | None, results: xr.DataTree, figures: Path, names: list[str]
    ) -> None:
        self._helper, self._figures = helper, figures
        self._waiting, self._lock = names, threading.RLock()
        self._futures: dict[str, Future[bool]] = {}
        if helper:
            with suppress(BrokenExecutor):
                helper.submit(_receive, results).add_done_callback(self._hand_over)

    def outcome(self, name: str) -> bool | None:
        """Tell whether the helper had anything to draw, or return None if the caller must draw."""
        with self._lock:
            if name in self._waiting:
                self._waiting.remove(name)
                return None
        future = self._futures[name]
        return None if future.exception() else future.result()

    def _hand_over(self, finished: Future) -> None:
        with self._lock, suppress(RuntimeError):
            if self._helper and self._waiting and not finished.exception():
                name = self._waiting[-1]
                self._futures[name] = self._helper.submit(_draw_received, self._figures / name)
                self._futures[self._waiting.pop()].add_done_callback(self._hand_over)


_received: dict[str, partial[Figure | None]] = {}


def _receive(results: xr.DataTree) -> None:
    _received.clear()
    _received.update(_drawings(results))


def _draw_received(stem: Path) -> bool:
    with _styled():
        return _save(_received[stem.name](), stem)


def _named_pages(results: xr.DataTree) -> list[tuple[str, Page]]:
    # Numbered, because a label could hold anything that a file name cannot.
    pages = pages_of(results)
    return [(f"_{k + 1}" if len(pages) > 1 else "", page) for k, page in enumerate(pages)]


def _drawings(results: xr.DataTree) -> dict[str, partial[Figure | None]]:
    """List the figures. A function answers None if it has nothing to show, and its docstring is
    its caption."""
    pages = _named_pages(results)
    kinds = {cell.model.kind for cell in scenario_of(results).cells.values()}
    shown = {name: FIGURES[name] for name in FIGURES if kinds & KINDS_SHOWN.get(name, kinds)}
    return {
        name + suffix: partial(draw, page)
        for name, draw in shown.items()
        for suffix, page in ([("", pages[0][1])] if vars(draw).get("once") else pages)
    }


def _save(figure: Figure | None, stem: Path) -> bool:
    if figure is None:
        return False
    png, pdf = stem.with_suffix(".png"), stem.with_suffix(".pdf")
    # Left to itself, matplotlib lays the figure out and draws it twice for each file.
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    figure.set_layout_engine(None)
    with replacing(png) as temporary:
        figure.savefig(temporary)
    with replacing(pdf) as temporary:
        figure.savefig(temporary, metadata={"CreationDate": None})
    return True


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        # A label in a script that the fonts lack shows as boxes, which says as much.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield
