"""Turning pydantic's findings into one plain sentence about one key."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dropsde.errors import ScenarioError

_NEEDS = {
    "bool": "true or false",
    "dict": "a block of keys",
    "finite": "a finite number",
    "float": "a number",
    "int": "a whole number",
    "model": "a block of keys",
    "string": "text",
    "tuple": "a list, such as [1, 2]",
}


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _explain(finding: ErrorDetails) -> ScenarioError:
    path = [str(part) for part in finding["loc"]]
    cause = finding.get("ctx", {}).get("error")
    if isinstance(cause, ScenarioError):
        return ScenarioError(cause.problem, ".".join(filter(None, [*path, cause.key])))

    given = "an empty value" if finding["input"] is None else reprlib.repr(finding["input"])
    if finding["type"] == "missing":
        problem = "is missing. Add it."
    elif finding["type"] == "too_short":
        problem = "has too few values. Add some."
    elif finding["type"] == "too_long":
        problem = f"has too many values. Give at most {finding['ctx']['max_length']:,}."
    elif needed := _NEEDS.get(finding["type"].partition("_")[0]):
        problem = f"needs {needed}, not {given}."
        if isinstance(finding["input"], list) and "number" in needed:
            problem += " To run several values, put the key under sweep."
    else:
        problem = f"{finding['msg'].replace('Input should', 'must')}, not {given}."
    return ScenarioError(problem, ".".join(path))
