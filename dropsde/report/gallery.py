"""Every figure that a set of results has, drawn and saved."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import matplotlib
import xarray as xr
from matplotlib.figure import Figure

from dropsde.errors import InputError
from dropsde.files import replacing
from dropsde.report.animation import write_animation
from dropsde.report.curves import time_course
from dropsde.report.factorization import induced_regularizer, learning_curves, rmse_table, spectrum
from dropsde.report.finals import final_map, final_values
from dropsde.report.helper import Helper, claim
from dropsde.report.html import write_report
from dropsde.report.networks import capacity, path_norm, principal_components
from dropsde.report.noise import noise
from dropsde.report.pages import Page, pages_of
from dropsde.report.style import RC
from dropsde.report.theory import (
    bounds,
    collapse,
    noisy_loss,
    optimum,
    regularization_rate,
    slow_flow,
)
from dropsde.report.trajectories import has_trajectories, trajectories
from dropsde.results.folder import ResultsFolder
from dropsde.results.netcdf import open_results

# A figure's function answers None where it has nothing to show. Its name names the file, and
# its docstring is its caption.
_PER_PAGE: list[Callable[[Page], Figure | None]] = [
    trajectories,
    slow_flow,
    regularization_rate,
    time_course,
    final_values,
    final_map,
    spectrum,
    induced_regularizer,
    learning_curves,
    rmse_table,
    capacity,
    path_norm,
    principal_components,
    optimum,
    bounds,
    noisy_loss,
    collapse,
]
_PER_RUN: list[Callable[[xr.DataTree], Figure | None]] = [noise]


def plot(results: xr.DataTree | str | os.PathLike[str]) -> dict[str, Figure]:
    """The figures of `results`, or of a results folder, by name. Nothing is written."""
    tree = results if isinstance(results, xr.DataTree) else open_results(results)
    with _styled():
        drawn = {name: draw() for name, draw in _drawings(tree).items()}
    return {name: figure for name, figure in drawn.items() if figure}


def publish(
    results: xr.DataTree,
    folder: ResultsFolder,
    report: Callable[[float], None] = lambda share: None,
    animate: bool = False,
    helper: Helper | None = None,
) -> list[Path]:
    """Save every figure as PNG and PDF, write the report, and return the files."""
    animated = {
        name: page for name, page in _named_pages(results) if animate and has_trajectories(page)
    }
    if animate and not animated:
        raise InputError(f"{folder.path} has no student weights to animate. Leave out --animate.")
    drawings = _drawings(results)
    if helper:
        helper.begin(results, folder.figures)
    with _styled():
        drawn: dict[str, bool | None] = {}
        for done, (name, draw) in enumerate(drawings.items()):
            report(done / len(drawings))
            drawn[name] = helper.drew(name) if helper and not claim(helper.board, name) else None
            if drawn[name] is None:
                drawn[name] = _save(draw(), folder.figures / name)
        stems = {folder.figures / name: draw for name, draw in drawings.items() if drawn[name]}
        written = [stem.with_suffix(suffix) for stem in stems for suffix in (".png", ".pdf")]
        captioned = [
            (stem.with_suffix(".png"), draw.func.__doc__ or "") for stem, draw in stems.items()
        ]
        for suffix, page in animated.items():
            written.append(folder.figures / f"trajectories{suffix}.gif")
            with replacing(written[-1]) as temporary:
                write_animation(page, temporary)
    folder.list_figures(written)
    return [*written, write_report(results, folder, captioned)]


def draw_from_the_end(board: Path, results: xr.DataTree, figures: Path) -> None:
    """The helper's share. It fills the claim of each figure that had something to show."""
    with _styled():
        for name, draw in reversed(_drawings(results).items()):
            if claim(board, name) and _save(draw(), figures / name):
                (board / name).write_text("drawn")


def _named_pages(results: xr.DataTree) -> list[tuple[str, Page]]:
    # Numbered, because a label could hold anything that a file name cannot.
    pages = pages_of(results)
    return [(f"_{k + 1}" if len(pages) > 1 else "", page) for k, page in enumerate(pages)]


def _drawings(results: xr.DataTree) -> dict[str, partial[Figure | None]]:
    drawings: dict[str, partial[Figure | None]] = {
        draw.__name__ + suffix: partial(draw, page)
        for draw in _PER_PAGE
        for suffix, page in _named_pages(results)
    }
    return drawings | {draw.__name__: partial(draw, results) for draw in _PER_RUN}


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
