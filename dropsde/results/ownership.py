"""Telling the files that dropsde wrote from a user's own files of the same names.

A run replaces only the former. Most are recognised by their contents, and figures by a list.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from dropsde.errors import InputError
from dropsde.files import replacing
from dropsde.results.netcdf import attribute_names, has_checksum
from dropsde.scenario import Scenario
from dropsde.scenario.loading import MAX_BYTES, parse
from dropsde.scenario.paths import relative_to


def inputs_of(scenario: Scenario) -> set[Path]:
    """Return the files and folders that a run reads, apart from its scenario file."""
    inputs: set[Path] = set()
    for cell in scenario.cells.values():
        data_files = [getattr(cell.data, key, None) for key in ("path", "test_path")]
        inputs |= {Path(path) for path in (*cell.code_files.values(), *data_files) if path}
    return inputs


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Tell whether a file is one of the others, under whatever name or link."""
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)


def is_results(path: Path) -> bool:
    """Tell whether a run wrote a results.nc. One that cannot be opened needs cells/ beside it."""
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
    """Tell whether a file has one of the `stored` texts, or the form in which runs write one."""
    text = _start_of(path, MAX_BYTES)
    if text in stored:
        return True
    with suppress(InputError):
        in_full = parse(text, "", {}, path.parent).to_yaml()
        return text in (in_full, relative_to(path.parent, in_full))
    return False


def _begins_with(words: str) -> Callable[[Path], bool]:
    """Return a test of whether these words are near the start of a file."""
    return lambda path: words in _start_of(path, 4096)


is_summary = _begins_with("time,replicas,diverged")
is_comparison = _begins_with("first,second,difference")
is_report = _begins_with("· dropsde</title>")


def _start_of(path: Path, length: int) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(length)


class FigureFiles:
    """The folder figures/, which may also hold a user's own files.

    Two hidden lists name the files that dropsde drew: those of the present results, and those of
    earlier ones.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._present, self._outdated = path / ".drawn", path / ".outdated"

    @property
    def has_outdated(self) -> bool:
        """Whether some figures show earlier results."""
        return bool(_read_names(self._outdated))

    def write(self, files: Mapping[str, bytes]) -> list[Path]:
        """Write files by name and return their paths. A user's file in the way is an error."""
        present, outdated = _read_names(self._present), _read_names(self._outdated)
        for name in files.keys() - present - outdated:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path / name} was not written by dropsde, as far as the list "
                    f"{self._present.name} there tells, so it is not replaced. The results are "
                    "saved. Move that file, and draw them with `dropsde plot`."
                )
        # Listed first, so that a file is known as dropsde's however the run ends.
        _write_names(self._outdated, outdated | files.keys() - present)
        for name, content in files.items():
            with replacing(self.path / name) as temporary:
                temporary.write_bytes(content)
        kept = {name for name in present if (self.path / name).exists()}
        _write_names(self._present, kept | files.keys())
        _write_names(self._outdated, outdated - files.keys())
        return [self.path / name for name in files]

    def adopt(self, names: set[str]) -> None:
        """Note that these files were drawn here, in case damage has taken them off the lists."""
        present = _read_names(self._present)
        if unlisted := names - present - _read_names(self._outdated):
            _write_names(self._present, present | unlisted)

    def outdate(self) -> None:
        """Note that the figures no longer show the results. They stay until others are drawn."""
        _write_names(self._outdated, _read_names(self._outdated) | _read_names(self._present))
        _write_names(self._present, ())

    def remove_outdated(self) -> None:
        """Delete the figures of earlier results that have not been drawn again."""
        for name in _read_names(self._outdated) - _read_names(self._present):
            (self.path / name).unlink(missing_ok=True)
        _write_names(self._outdated, ())


def _read_names(listing: Path) -> set[str]:
    """Return the file names in a list. A damaged line must not lead out of the folder."""
    lines = listing.read_text("utf-8", "replace").splitlines() if listing.exists() else []
    names = {Path(line).name for line in lines if line.isprintable() and len(line) < 256}
    return names - {"", ".."}


def _write_names(listing: Path, names: Iterable[str]) -> None:
    if text := "\n".join(sorted(names)):
        with replacing(listing) as temporary:
            temporary.write_text(text, encoding="utf-8")
    else:
        listing.unlink(missing_ok=True)
