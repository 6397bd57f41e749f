"""Drawing stored results again, into their own folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from dropsde.errors import InputError
from dropsde.report.gallery import animations_of, files_of, plot
from dropsde.report.press import Press
from dropsde.results import ownership
from dropsde.results.folder import ResultsFolder
from dropsde.results.netcdf import open_results
from dropsde.results.overview import Overview


def redraw(
    path: Path, only: Sequence[str], width: float | None, against: str, animate: bool
) -> list[Path]:
    """Write the report with its figures, or else just the figures asked for, and list the files."""
    results = open_results(path)
    folder = ResultsFolder(path.parent if path.is_file() else path)
    if against != "time" and not only:
        raise InputError("--against is for a variable. Name one with --only.")
    files = animations_of(results) if animate else {}
    if animate and not files:
        raise InputError(f"{folder.path} has no student weights to animate. Leave out --animate.")
    if not only and width is None:
        folder.refuse_foreign(folder.report, ownership.is_report)
        return [*folder.figures.write(files), *Press().publish(Overview(results), folder)]
    # Named apart, so that the report's own figures stay as they are.
    ending = f"_against_{against}" * (against != "time") + (f"_{width:g}in" if width else "")
    for name, figure in plot(results, only or None, width, against).items():
        stem = re.sub(r"[^\w.-]", "_", name + ending)
        files |= {stem + suffix: content for suffix, content in files_of(figure).items()}
    return folder.figures.write(files)
