"""Reading a scenario file, a user's own or a bundled one, with errors that name the line."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dropsde.errors import InputError, ScenarioError, suggest
from dropsde.scenario.objects import plain
from dropsde.scenario.overrides import overridden
from dropsde.scenario.paths import absolute, map_paths
from dropsde.scenario.scenario import Scenario
from dropsde.scenario.yaml_text import Document, KeyLocations

MAX_BYTES = 2**20


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Read and validate a scenario file. `overrides` sets dotted keys, as `--set` does."""
    source = os.fspath(path)
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Check the path, or copy a bundled scenario here with `dropsde scenarios NAME`."
        raise ScenarioError(f"{error.strerror}. {remedy}", place=source) from None
    if len(text) > MAX_BYTES:
        raise ScenarioError("is over 1 MiB, the limit for a scenario. Shorten it.", place=source)
    scenario = parse(text, source, overrides or {}, Path(path).parent)
    scenario._locations = replace(scenario._locations, files=(Path(path).absolute(),))
    return scenario


def parse(
    text: bytes | str, source: str, overrides: Mapping[str, Any], folder: Path = Path()
) -> Scenario:
    """Validate a scenario's text. `source` names it in errors, and its paths start at `folder`."""
    document = Document(text, source)
    if not isinstance(document.value, dict):
        remedy = "`dropsde scenarios student_teacher` writes an example."
        raise ScenarioError(f"a scenario needs the keys model and dynamics. {remedy}", place=source)
    locations = KeyLocations(source, document.lines, tuple(key.lower() for key in overrides))
    with locations.locating_errors():
        # A path typed in a shell is usually meant from there, if there is such a file.
        changes = map_paths(
            plain(overrides),
            lambda path: absolute(path, Path() if os.path.lexists(path) else folder),
        )
        anchored = map_paths(plain(document.value), lambda path: absolute(path, folder))
        scenario = Scenario(**overridden(anchored, changes))
    scenario._locations = locations
    return scenario


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Return the overrides that the texts of `--set KEY=VALUE` options stand for."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        source = f"--set {assignment}"
        if not (equals and key.strip() and text.strip()):
            raise ScenarioError("write KEY=VALUE, such as noise.sigma=0.5.", place=source)
        if re.fullmatch(r"[\d.eE+-]+(, ?[\d.eE+-]+)+", text.strip()):
            raise ScenarioError(f"write a decimal point, or a list as [{text}].", place=source)
        overrides[key.strip()] = Document(text, source).value
    return overrides


_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
BUNDLED_FOLDER = (_PACKAGE if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent) / "scenarios"


def descriptions() -> dict[str, str]:
    """Return the first comment line of each bundled scenario, by its name."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(BUNDLED_FOLDER.glob("*.yaml"))
    }


def copy_here(name: str) -> Path:
    """Copy a bundled scenario into the working folder, and never over a file that differs."""
    name = name.lower().removesuffix(".yaml")
    if name not in descriptions():
        raise InputError(f"no bundled scenario is called '{name}'. {suggest(name, descriptions())}")
    target = Path(f"{name}.yaml")
    text = (BUNDLED_FOLDER / target).read_bytes()
    if target.exists() and target.read_bytes() != text:
        raise InputError(f"{target} exists here and differs. Move it away first.")
    target.write_bytes(text)
    return target
