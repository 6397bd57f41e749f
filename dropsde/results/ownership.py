"""Telling the files that a run wrote from those that only have the same names."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import h5netcdf

from dropsde.errors import InputError
from dropsde.scenario import Scenario
from dropsde.scenario.loading import MAX_BYTES, parse


def inputs_of(scenario: Scenario) -> set[Path]:
    """Return the files and folders that a run reads, apart from its scenario file."""
    found: set[Path] = set()
    for cell in scenario.cells.values():
        data_files = [getattr(cell.data, key, None) for key in ("path", "test_path")]
        found |= {Path(path) for path in (*cell.code_files.values(), *data_files) if path}
    return found


def is_among(path: Path, others: Iterable[Path]) -> bool:
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def is_results(path: Path) -> bool:
    """A file too damaged to open counts only if the run's cells lie beside it."""
    try:
        with h5netcdf.File(path, "r") as file:
            return "format_version" in file.attrs
    except (OSError, KeyError, ValueError, RuntimeError):
        return path.with_name("cells").is_dir()


def is_scenario(path: Path, stored: Iterable[str]) -> bool:
    """Tell whether it is one of the `stored` texts, or is in the form in which runs write one."""
    text = _start_of(path, MAX_BYTES)
    if text in stored:
        return True
    with suppress(InputError):
        return parse(text, "", {}).to_yaml() == text
    return False


def _begins_with(words: str) -> Callable[[Path], bool]:
    return lambda path: words in _start_of(path, 4096)


is_summary = _begins_with("time,replicas,diverged")
is_comparison = _begins_with("first,second,difference")
is_report = _begins_with("· dropsde</title>")


def _start_of(path: Path, length: int) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(length)
