"""The scenario format as a JSON Schema, for an editor's completion and checking."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import TypeAdapter

from dropsde.registry import ANALYSES, BASELINES
from dropsde.scenario.scenario import Scenario
from dropsde.scenario.schedule import Scheduled
from dropsde.scenario.settings import Family, Named, Settings

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}

_COMPANION = {
    "properties": {
        "with": {"type": "string", "description": "The swept key along whose axis this one moves."},
        "values": {"description": "A list or a range, with one value for each of that key's."},
    },
    "required": ["values"],
    "additionalProperties": False,
}


def json_schema() -> dict[str, Any]:
    """Return the schema. It requires no key but `kind`, since a sweep or a case may give any."""
    schema = _block(Scenario)
    for key, words in {"baselines": BASELINES, "analyses": ANALYSES}.items():
        schema["properties"][key]["items"] = {"enum": list(words)}
    schema["properties"]["cases"]["additionalProperties"] = True
    schema["properties"]["sweep"]["additionalProperties"] = {
        "if": {"type": "object", "required": ["with"]},
        "then": _COMPANION,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "dropsde scenario",
    } | schema


def all_settings(settings: type[Settings] = Scenario) -> Iterator[type[Settings]]:
    """Yield every class that a block of a scenario can have."""
    for variant in settings.kinds.values() if issubclass(settings, Family) else [settings]:
        yield variant
        for nested in filter(None, map(variant.nested, variant.model_fields)):
            yield from all_settings(nested)


def _block(settings: type[Settings]) -> dict[str, Any]:
    """Return the schema of a block with one class."""
    if issubclass(settings, Named):
        values = _any_kind(settings.block) if settings.block else {"type": "string"}
        return {"type": "object", "additionalProperties": settings.takes_any_key or values}
    properties: dict[str, Any] = {}
    for key, field in settings.model_fields.items():
        if nested := settings.nested(key):
            properties[key] = _any_kind(nested)
            if nested is Scheduled:
                number = TypeAdapter(get_args(field.annotation)[0]).json_schema()
                properties[key] = {"anyOf": [_with_standard_bounds(number), properties[key]]}
        else:
            properties[key] = _with_standard_bounds(
                TypeAdapter(field.rebuild_annotation()).json_schema()
            )
            if isinstance(field.default, bool | int | float | str):
                properties[key]["default"] = field.default
        properties[key]["description"] = " ".join((field.description or "").split())
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _any_kind(settings: type[Settings]) -> dict[str, Any]:
    """Return the schema of a block that may be any kind of its family, or that kind's bare name."""
    if not issubclass(settings, Family):
        return _block(settings)
    blocks = list(map(_block, settings.kinds.values()))
    for kind, block in zip(settings.kinds, blocks, strict=True):
        block["properties"]["kind"] = {
            "const": kind,
            "description": "The kind of this block, which decides its other keys.",
        }
        block["required"] = ["kind"]
    return {"anyOf": [{"enum": list(settings.kinds)}, *blocks]}


def _with_standard_bounds(schema: Any) -> Any:
    """Give bounds their standard names. Behind a validator, pydantic leaves its own, as `ge`."""
    if isinstance(schema, dict):
        return {
            _BOUNDS.get(key, key): _with_standard_bounds(value) for key, value in schema.items()
        }
    return list(map(_with_standard_bounds, schema)) if isinstance(schema, list) else schema
