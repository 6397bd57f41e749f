"""Fetching a named data set once, into the user's cache."""

import os
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from dropsde.errors import InputError
from dropsde.files import replacing

_TIMEOUT_SECONDS = 30
# The seconds to wait before each further attempt.
_RETRY_PAUSES = (0.5, 2.0)


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str
    subfolder: str = ""


def fetch(remote: Remote) -> Path:
    folder = Path(os.environ.get("DROPSDE_CACHE") or pooch.os_cache("dropsde")) / remote.subfolder
    target = folder / remote.url.rpartition("/")[2]
    if not (target.exists() and _matches(target, target.stat().st_mtime_ns, remote.checksum)):
        try:
            with replacing(target) as temporary:
                _download(remote.url, temporary, target.name)
                if not _matches(temporary, 0, remote.checksum):
                    problem = f"{remote.url} has the wrong checksum, and may have been changed."
                    raise InputError(f"{problem} Set data.path to a copy that you trust.")
        except OSError as error:
            remedy = f"Get {remote.url} yourself and put it at {target}, or set data.path to a copy"
            raise InputError(f"Could not download ({type(error).__name__}). {remedy}.") from None
    return target


def _download(url: str, path: Path, name: str) -> None:
    for pause in (*_RETRY_PAUSES, None):
        try:
            with closing(_Bar(name)) as bar:
                downloader = pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
                downloader(url, str(path), None)
            return
        except OSError:
            if pause is None:
                raise
            time.sleep(pause)


@cache
def _matches(path: Path, modified: int, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    return pooch.file_hash(str(path), algorithm) == expected


class _Bar:
    """The part of tqdm's interface that pooch uses."""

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
