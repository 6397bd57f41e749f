"""Fetching a named data set once, into the user's cache."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pooch
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from dropsde.errors import InputError

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Remote:
    url: str
    checksum: str
    subfolder: str = ""


def fetch(remote: Remote) -> Path:
    folder = Path(os.environ.get("DROPSDE_CACHE") or pooch.os_cache("dropsde")) / remote.subfolder
    target = folder / remote.url.rpartition("/")[2]
    if not (target.exists() and _matches(target, target.stat().st_mtime_ns, remote.checksum)):
        remedy = f"Get {remote.url} yourself and put it at {target}, or set data.path to a copy."
        pooch.get_logger().setLevel("WARNING")
        bar = _Bar(target.name)
        try:
            downloader = pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
            pooch.retrieve(remote.url, remote.checksum, target.name, folder, downloader=downloader)
        except OSError as error:
            raise InputError(f"Could not download ({type(error).__name__}). {remedy}") from None
        except ValueError:
            raise InputError(f"The download has the wrong checksum. {remedy}") from None
        finally:
            bar.close()
    return target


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
