"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dropsde.errors import InputError, printable
from dropsde.report.printing import show
from dropsde.version import VERSION

if TYPE_CHECKING:
    from dropsde.scenario import Scenario

# The exit statuses. A problem is a failed cell or a diverged replica, and the rest is then saved.
PROBLEM, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    """The group of all commands. It turns the errors that a user can mend into one line."""

    def invoke(self, context: click.Context) -> Any:
        # A scheduler ends a job with SIGTERM, which should be as tidy as Ctrl-C.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except InputError as error:
            _stop(f"Error: {error}", BAD_INPUT)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone.
        except OSError as error:
            remedy = (
                "Check the path, its permissions and the free space. Stored results are intact."
            )
            _stop(f"Error: {error}. {remedy}", BAD_INPUT)
        except KeyboardInterrupt:
            _stop("Interrupted. The same command resumes.", INTERRUPTED)
        finally:
            signal.signal(signal.SIGTERM, previous)
            gc.unfreeze()


def _stop(message: str, status: int) -> NoReturn:
    click.echo(printable(message), err=True)
    sys.exit(status)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keep the garbage collector from searching the libraries that this block imports.

    They have very many objects and no garbage, so that saves time at the start and at exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


def _scenario_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument and the options that `run` and `check` share."""
    for option in (
        click.option(
            "--allow-code", is_flag=True, help="Let the scenario run its own Python file."
        ),
        click.option("--device", metavar="D", help="auto, cpu, cuda or cuda:N."),
        click.option("--engine", metavar="E", help="auto, fused, torch or torchsde."),
        click.option(
            "--set",
            "assignments",
            metavar="KEY=VALUE",
            multiple=True,
            help="Override a dotted key, such as noise.sigma=0.5. Repeatable.",
        ),
        click.argument("file", type=click.Path(path_type=Path)),
    ):
        command = option(command)
    return command


def _load(file: Path, assignments: tuple[str, ...], **flags: str | None) -> "Scenario":
    """Read a scenario file, with the overrides of --set, --engine and --device."""
    from dropsde.scenario.loading import load, parse_assignments

    overrides = {key: value for key, value in flags.items() if value is not None}
    return load(file, parse_assignments(assignments) | overrides)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="dropsde")
def main() -> None:
    """Simulate dropout as a noise process, beside what theory predicts."""


@main.command()
@_scenario_options
@click.option("--out", metavar="DIR", help="The results folder.  [default: runs/<file stem>]")
@click.option("--no-figures", is_flag=True, help="Save the results and draw nothing.")
@click.option("--overwrite", is_flag=True, help="Replace the results of other settings.")
@click.option("--workers", metavar="N", type=click.IntRange(1), help="Start N Dask workers here.")
@click.option("--scheduler", metavar="ADDRESS", help="Use the workers of a running Dask scheduler.")
def run(
    file: Path,
    assignments: tuple[str, ...],
    engine: str | None,
    device: str | None,
    out: str | None,
    no_figures: bool,
    **options: Any,
) -> None:
    """Run a scenario, or resume it."""
    folder = out or Path("runs") / file.stem
    with _without_garbage_collection():
        scenario = _load(file, assignments, engine=engine, device=device)
        from dropsde.results.stored_answer import stored_answer

    # These options ask for work, or for a cluster that may be refused.
    may_skip = not (options["overwrite"] or options["workers"] or options["scheduler"] is not None)
    if may_skip and (answer := stored_answer(scenario, Path(folder), not no_figures)):
        show(f"{answer.text}\n\nSaved in {folder}")
        sys.exit(PROBLEM if answer.has_problems else 0)

    with _without_garbage_collection():
        from dropsde.report.figures.process import drawing_process, has_spare_core

    # Between operations, torch's idle threads would spin on the core that draws the figures.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    with drawing_process(not no_figures and has_spare_core()):
        with _without_garbage_collection():
            from dropsde import api
        results = api.run(scenario, folder, figures=not no_figures, **options)
    sys.exit(PROBLEM if results.attrs["problems"] else 0)


@main.command()
@_scenario_options
def check(file: Path, allow_code: bool, **options: Any) -> None:
    """Validate a scenario and print its plan."""
    scenario = _load(file, **options)
    from dropsde import api

    api.check(scenario, allow_code=allow_code)


@main.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--only", metavar="NAME", multiple=True, help="A figure or a variable. Repeatable.")
@click.option("--width", metavar="INCHES", type=float, help="Lay figures out for print this wide.")
@click.option("--against", metavar="KEY", default="time", help="A swept key or a variable, as x.")
@click.option("--minus", metavar="BASELINE", help="Draw paired differences from this baseline.")
@click.option("--animate", is_flag=True, help="Also write the weights' motion as a GIF.")
def plot(folder: Path, only: tuple[str, ...], **options: Any) -> None:
    """Redraw the figures and the report from stored results, or draw some of the figures."""
    from dropsde.report.redraw import redraw

    for path in redraw(folder, only, **options):
        show(str(path))


@main.command()
@click.argument("folders", metavar="DIR DIR", nargs=2, type=click.Path(path_type=Path))
@click.option("--out", metavar="DIR", help="Where to write.  [default: <second>-vs-<first>]")
def compare(folders: tuple[Path, Path], out: str | None) -> None:
    """Compare two runs: the settings that differ, paired differences, and overlaid figures."""
    from dropsde.report import comparison

    compared = comparison.compare(*folders)
    show(str(compared))
    first, second = ((path.parent if path.is_file() else path).resolve() for path in folders)
    page = compared.save(out or second.with_name(f"{second.name}-vs-{first.name}"))
    show(f"\nThe figures are in {page}")


@main.command()
@click.argument("name", required=False)
def scenarios(name: str | None) -> None:
    """List the bundled scenarios, or copy one here."""
    from dropsde.scenario import loading

    if name:
        copy = loading.copy_here(name)
        click.echo(f"Wrote {copy}. Run it with: dropsde run {copy}")
        return
    for stem, description in loading.descriptions().items():
        click.echo(f"{stem:<24}{description}")


@main.command()
def schema() -> None:
    """Print the scenario format as a JSON Schema, for editors."""
    import json

    from dropsde.scenario.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=1))
