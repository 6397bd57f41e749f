"""The command `dropsde plot`: drawing stored results again, into their own folder."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from dropsde.errors import InputError, printable
from dropsde.report.figures.gallery import animations_of, files_of, plot
from dropsde.report.figures.rendered import on_missing_letters
from dropsde.report.figures.style import missing_letters
from dropsde.report.overview import Overview
from dropsde.report.publish import Publisher
from dropsde.results import ownership
from dropsde.results.folder import ResultsFolder
from dropsde.results.netcdf import open_results
from dropsde.results.verdicts import Mark, Verdict


def redraw(
    path: Path,
    only: Sequence[str],
    width: float | None,
    against: str,
    minus: str | None,
    animate: bool,
) -> list[Path]:
    """Write the report with its figures, or else just the figures asked for, and list the files."""
    results = open_results(path)
    folder = ResultsFolder(path.parent if path.is_file() else path)
    if (minus or against != "time") and not only:
        option = "--minus" if minus else "--against"
        raise InputError(f"{option} is for a variable. Name one with --only.")
    files = animations_of(results) if animate else {}
    if animate and not files:
        raise InputError(
            f"{folder.path} has no weights that a figure could animate. Leave out --animate."
        )
    if not only and width is None:
        folder.refuse_foreign(folder.report, ownership.is_report)
        overview = Overview(results)
        earlier = overview.doubts
        written = [*folder.figures.write(files), *Publisher().publish(overview, folder)]
        _warn([verdict for verdict in overview.doubts if verdict not in earlier])
        return written
    # These get names of their own, so that the report's own figures stay as they are.
    ending = f"_minus_{minus}" if minus else ""
    if against != "time":
        ending += f"_against_{against}"
    if width:
        ending += f"_{width:g}in"
    figures = plot(results, only or None, width, against, minus)
    _warn(on_missing_letters(map(missing_letters, figures.values())))
    for name, figure in figures.items():
        stem = re.sub(r"[^\w.-]", "_", name + ending)
        files |= {stem + suffix: content for suffix, content in files_of(figure).items()}
    return folder.figures.write(files)


def _warn(verdicts: list[Verdict]) -> None:
    """Print the warnings, and end the command with status 1 if a figure could not be drawn."""
    for verdict in verdicts:
        click.echo(printable(str(verdict)), err=True)
    if any(verdict.mark == Mark.PROBLEM for verdict in verdicts):
        raise click.ClickException("Only the report and the other figures were written.")
