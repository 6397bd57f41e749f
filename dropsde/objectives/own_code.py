"""Loading a user's code, and telling its faults from ours."""

import runpy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dropsde.data.source import existing, until_changed
from dropsde.errors import InputError, ScenarioError
from dropsde.scenario.objects import file_of, object_called


def load_code(reference: str, key: str) -> Any:
    """Return the object that the setting `key` names, from Python or from a file."""
    if (file := file_of(reference)) is None:
        return object_called(reference)
    name = reference.rpartition(":")[2]
    with blamed_on(key):
        names = _executed((existing(str(file), key),))
    if name not in names:
        raise ScenarioError(
            f"{file} does not define '{name}'. Check the name after the colon.", key
        )
    return names[name]


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    """Within this, an exception becomes a short error about the code under `key`."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        problem = f"your code raised {type(error).__name__}: {cause}. Mend it, and run again."
        raise ScenarioError(problem, key) from error


@until_changed
def _executed(files: tuple[Path]) -> dict[str, Any]:
    return runpy.run_path(str(files[0]))
