"""The files in figures/, of which only some are dropsde's own."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from dropsde.errors import InputError
from dropsde.files import replacing


class FigureFiles:
    """Two lists name the files drawn here: of the present results, and of earlier ones."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._present, self._outdated = path / ".drawn", path / ".outdated"

    @property
    def has_outdated(self) -> bool:
        return bool(_read(self._outdated))

    def write(self, files: Mapping[str, bytes]) -> list[Path]:
        present, outdated = _read(self._present), _read(self._outdated)
        for name in files.keys() - present - outdated:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path / name} was not written by dropsde, as far as the list "
                    f"{self._present.name} there tells, so it is not replaced. The results are "
                    "saved. Move that file, and draw them with `dropsde plot`."
                )
        # Listed first, so that a file is known as dropsde's however the run ends.
        _write(self._outdated, outdated | files.keys() - present)
        for name, content in files.items():
            with replacing(self.path / name) as temporary:
                temporary.write_bytes(content)
        kept = {name for name in present if (self.path / name).exists()}
        _write(self._present, kept | files.keys())
        _write(self._outdated, outdated - files.keys())
        return [self.path / name for name in files]

    def adopt(self, names: set[str]) -> None:
        """Note that these files were drawn here, in case damage has taken them off the lists."""
        present = _read(self._present)
        if unlisted := names - present - _read(self._outdated):
            _write(self._present, present | unlisted)

    def outdate(self) -> None:
        """Note that the figures no longer show the results. They stay until others are drawn."""
        _write(self._outdated, _read(self._outdated) | _read(self._present))
        _write(self._present, ())

    def remove_outdated(self) -> None:
        for name in _read(self._outdated) - _read(self._present):
            (self.path / name).unlink(missing_ok=True)
        _write(self._outdated, ())


def _read(listing: Path) -> set[str]:
    lines = listing.read_text("utf-8", "replace").splitlines() if listing.exists() else []
    return {Path(line).name for line in lines if line.isprintable() and len(line) < 256} - {
        "",
        "..",
    }


def _write(listing: Path, names: Iterable[str]) -> None:
    if text := "\n".join(sorted(names)):
        with replacing(listing) as temporary:
            temporary.write_text(text, encoding="utf-8")
    else:
        listing.unlink(missing_ok=True)
