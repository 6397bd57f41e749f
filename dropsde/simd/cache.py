"""A cache of machine code on disk, whose file names change with every source of the code.

numba itself watches only a kernel's own file, and pip leaves its cache behind on an upgrade.
"""

import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from dropsde.files import CHECKSUM_LENGTH, checksum_of, replacing

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^(?:from|import) dropsde\b([\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)


class SourceKeyedCache(FunctionCache):
    """The cache of `function`, which is filed under the name and the sources of `owner`."""

    def __init__(self, function: Callable[..., Any], owner: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path), function, owner)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return _digest(repr((signature, codegen.magic_tuple())).encode())


class _Files:
    """A kernel's cached files: one for each signature and processor.

    There is no index, over which two processes could race.
    """

    def __init__(self, folder: Path, function: Any, owner: Any) -> None:
        self._folder, self._name = folder, f"{owner.__module__}.{owner.__name__}"
        # Read now, since a file may be replaced while this process still runs the old code.
        sources = _with_imports({Path(inspect.getfile(code)) for code in (function, owner)})
        versions = f"{numba.__version__} {sys.implementation.cache_tag}".encode()
        self._sources = _digest(b"".join(sorted(_read(source)[0] for source in sources)))
        self._stem = f"{self._name}-{self._sources}-{_digest(versions)}"

    def load(self, key: str) -> Any:
        """Return the stored code, or None. Damaged machine code must never run."""
        with suppress(OSError):
            content = (self._folder / f"{self._stem}-{key}.nbc").read_bytes()
            checksum, pickled = content[:CHECKSUM_LENGTH], content[CHECKSUM_LENGTH:]
            if checksum == checksum_of([pickled]).encode():
                return pickle.loads(pickled)
        return None

    def save(self, key: str, code: Any) -> None:
        """Store the code, and delete what was compiled from other sources."""
        # A full disk costs only a compilation next time.
        with suppress(OSError):
            for other in self._folder.glob(f"{self._name}-*.nbc"):
                if self._sources not in other.name:
                    other.unlink(missing_ok=True)
            with replacing(self._folder / f"{self._stem}-{key}.nbc") as path:
                pickled = dumps(code)
                path.write_bytes(checksum_of([pickled]).encode() + pickled)


def _with_imports(files: set[Path]) -> set[Path]:
    """Return the files, and every file of the package that they import, however indirectly."""
    reached = files.union(*(_read(file)[1] for file in files))
    return reached if reached == files else _with_imports(reached)


@cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """Return a file's hash, and the files of the package that it imports."""
    text = file.read_bytes()
    imported: list[Path] = []
    for module, names in _IMPORT.findall(text.decode()):
        path = _PACKAGE.joinpath(*module.split("."))
        for candidate in (path, *(path / name for name in re.findall(r"\w+", names))):
            imported += filter(
                Path.is_file, (candidate.with_suffix(".py"), candidate / "__init__.py")
            )
    return hashlib.sha256(text).digest(), imported


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
