"""Downloading a named data set once, into the user's cache."""

import os
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from dropsde.errors import InputError

_TIMEOUT_SECONDS = 30
# The time of the last change of each file whose checksum this process has found right.
_checked: dict[Path, int] = {}


@dataclass(frozen=True)
class Remote:
    """A file to download. Its `checksum` begins with the algorithm, as in "sha256:"."""

    url: str
    checksum: str
    # Where it goes within the cache.
    subfolder: str = ""


def fetch(remote: Remote) -> Path:
    """Return the file's path in the cache. Download it first, unless a sound copy is there."""
    folder = Path(os.environ.get("DROPSDE_CACHE") or pooch.os_cache("dropsde")) / remote.subfolder
    site, _, name = remote.url.rpartition("/")
    target = folder / name
    if target.exists() and _checked.get(target) == target.stat().st_mtime_ns:
        return target
    cache = pooch.Pooch(folder, f"{site}/", {name: remote.checksum}, retry_if_failed=2)
    try:
        cache.fetch(name, downloader=_download)
    except OSError as error:
        remedy = f"Get {remote.url} yourself and put it at {target}, or set data.path to a copy"
        raise InputError(f"Could not download ({type(error).__name__}). {remedy}.") from None
    except ValueError:
        problem = f"{remote.url} has the wrong checksum, and may have been changed."
        raise InputError(f"{problem} Set data.path to a copy that you trust.") from None
    _checked[target] = target.stat().st_mtime_ns
    return target


def _download(url: str, temporary: str, cache: pooch.Pooch) -> None:
    """Make one of pooch's attempts, with a progress bar."""
    # pooch's temporary file is private. A new one follows the umask, so a cache can be shared.
    Path(temporary).unlink()
    with closing(_Bar(url.rpartition("/")[2])) as bar:
        pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)(url, temporary, cache)


class _Bar:
    """A progress bar of rich, behind the part of tqdm's interface that pooch uses."""

    def __init__(self, name: str) -> None:
        self.total = 0
        columns = *Progress.get_default_columns(), DownloadColumn()
        self._progress = Progress(
            *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
        )
        self._task = self._progress.add_task(name)
        self._progress.start()

    def update(self, size: int) -> None:
        self._progress.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        if not self._progress.disable:
            self._progress.stop()
