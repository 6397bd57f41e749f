"""Loading and calling a user's code, and reporting its exceptions as errors in the scenario."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dropsde.data.source import existing
from dropsde.errors import InputError, ScenarioError
from dropsde.files import checksum_of
from dropsde.scenario.contents import is_users_file
from dropsde.scenario.objects import file_of, object_called

# What trials have shown about users' code, by the settings tried. Each plan starts afresh.
TRIAL_RESULTS: dict[Any, Any] = {}


def load_code(reference: str, key: str) -> Any:
    """Return the object that `reference` names, in Python or in a file. `key` is its setting."""
    if (file := file_of(reference)) is None:
        return object_called(reference)
    name = reference.rpartition(":")[2]
    with blamed_on(key):
        names = _executed(existing(str(file), key))
    if name not in names:
        raise ScenarioError(
            f"{file} does not define '{name}'. Check the name after the colon.", key
        )
    return names[name]


@contextmanager
def blamed_on(key: str, hint: str = "") -> Iterator[None]:
    """Return a context in which an exception becomes a short error about the code under `key`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        problem = f"your code raised {type(error).__name__}: {cause}. Mend it, and run again."
        raise ScenarioError(f"{problem} {hint}".strip(), key) from error


def is_out_of_memory(error: Exception) -> bool:
    """Tell whether an error means a lack of memory. Libraries have many words for that."""
    wordings = "can't allocate memory", "not enough memory", "ALLOC_FAILED", "out of memory"
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(words in str(error) for words in wordings)


def imported_files() -> dict[str, Path]:
    """Return the file of each of the user's own Python modules that is imported, by its name."""
    files = {
        name: vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, type(sys))
    }
    users_files = {name: file for name, file in files.items() if file and is_users_file(file)}
    return {name: Path(file) for name, file in users_files.items() if Path(file).is_file()}


def file_checksum(file: Path) -> str:
    """Return the checksum of a file's bytes, or "" if it is gone."""
    return checksum_of([file.read_bytes()]) if file.is_file() else ""


class MatchPrecision(TorchFunctionMode):
    """A context that brings each tensor of a user's function to the run's precision and device.

    It covers the tensors that the function makes or closes over. Each is converted once, and the
    copy then stands for it. Otherwise a write in place would go into a copy that the next operation
    no longer sees.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        # With the originals, so that their ids are not used again.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = {name: self._matched(value) for name, value in (options or {}).items()}
        return self._matched(function(*self._matched(arguments), **options))

    def _matched(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._matched, value))
        if not isinstance(value, Tensor):
            return value
        dtype = self._dtype if value.is_floating_point() else value.dtype
        if (value.dtype, value.device) == (dtype, self._device):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(self._device, dtype)
        return self._copies[id(value)][1]


@dataclass
class _Execution:
    """A scenario's file that has been run, with the user's files that it has imported since."""

    file: Path
    names: dict[str, Any]
    imported_before: set[str]
    imported: dict[str, Path] = field(default_factory=dict)
    checksums: dict[Path, str] = field(default_factory=dict)

    def note_imports(self, late: bool = True) -> None:
        """Record the user's files that have been imported since the file was run, with checksums.

        A builder may import a neighbour of the file only when it is called. Such a `late` import
        counts only if it lies in the file's folder, since other code has run meanwhile.
        """
        for name, path in imported_files().items():
            if name not in self.imported_before and (not late or self.file.parent in path.parents):
                self.imported.setdefault(name, path)
        for path in {self.file, *self.imported.values()} - self.checksums.keys():
            self.checksums[path] = file_checksum(path)

    @property
    def is_current(self) -> bool:
        """Whether the file and all that it imported are unchanged."""
        return all(file_checksum(path) == checksum for path, checksum in self.checksums.items())


_executions: dict[Path, _Execution] = {}
_added_to_path: list[str] = []


def _executed(file: Path) -> dict[str, Any]:
    """Run a file as Python would run a script, and return the names that it defines.

    It is not run again while it and the files that it imports are unchanged.
    """
    if file in _executions and _executions[file].is_current:
        return _executions[file].names
    # Python would keep what was imported before, though it has changed or lies in another folder.
    for earlier in _executions.values():
        for name in earlier.imported:
            sys.modules.pop(name, None)
    sys.path[:] = [folder for folder in sys.path if folder not in _added_to_path]
    _added_to_path[:] = {str(file.parent)} - {*sys.path}
    sys.path[:0] = _added_to_path
    before = set(imported_files())
    _executions[file] = execution = _Execution(file, runpy.run_path(str(file)), before)
    execution.note_imports(late=False)
    return execution.names


def files_imported_by(file: Path) -> dict[str, Path]:
    """Return the user's modules that a scenario's file has imported, and track their changes."""
    if file not in _executions:
        return {}
    _executions[file].note_imports()
    return _executions[file].imported
