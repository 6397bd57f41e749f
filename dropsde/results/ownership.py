"""Telling the files that a run wrote from those that only have the same names."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from dropsde.errors import InputError
from dropsde.results.netcdf import attribute_names, has_checksum
from dropsde.scenario import Scenario
from dropsde.scenario.loading import MAX_BYTES, parse
from dropsde.scenario.paths import relative_to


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
    """Tell whether a run wrote a results.nc. One too damaged to open counts beside cells/ only."""
    if has_checksum(path):
        return True
    try:
        with path.open("rb") as file:
            return "format_version" in attribute_names(file)
    except Exception:
        return path.with_name("cells").is_dir()


def is_blank(path: Path) -> bool:
    """Tell whether a file is empty or all zeros, as a crash can leave it."""
    with path.open("rb") as file:
        return not any(chunk.strip(b"\0") for chunk in iter(lambda: file.read(2**20), b""))


def is_scenario(path: Path, stored: Iterable[str]) -> bool:
    """Tell whether it is one of the `stored` texts, or is in the form in which runs write one."""
    text = _start_of(path, MAX_BYTES)
    if text in stored:
        return True
    with suppress(InputError):
        in_full = parse(text, "", {}, path.parent).to_yaml()
        return text in (in_full, relative_to(path.parent, in_full))
    return False


def _begins_with(words: str) -> Callable[[Path], bool]:
    return lambda path: words in _start_of(path, 4096)


is_summary = _begins_with("time,replicas,diverged")
is_comparison = _begins_with("first,second,difference")
is_report = _begins_with("· dropsde</title>")


def _start_of(path: Path, length: int) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(length)
