"""The base classes of all settings, and what can be done with them before validation.

A block is a dict of keys as the user typed them, and a `Settings` class validates it. The functions
at the end set and look up dotted keys, such as noise.sigma, in blocks that are not yet validated.
"""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from dropsde.errors import ScenarioError, suggest
from dropsde.registry import MODEL_SETTINGS

Block = dict[str, Any]


def _as_number(value: object) -> object:
    """Refuse true and false as numbers, and read a decimal comma where it is unambiguous."""
    if isinstance(value, bool):
        raise ScenarioError(f"needs a number, not {str(value).lower()}.")
    if isinstance(value, str) and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", value):
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value):
            thousands, decimal = value.replace(",", ""), value.replace(",", ".")
            raise ScenarioError(
                f"the comma in {value} is ambiguous. Write {thousands} or {decimal}."
            )
        return float(value.replace(",", "."))
    return value


def _rectangular(rows: tuple[tuple[float, ...], ...]) -> tuple[tuple[float, ...], ...]:
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        raise ScenarioError("needs rows of equal length, such as [[1, 0], [0, 1]].")
    return rows


Number = Annotated[float, BeforeValidator(_as_number)]
Whole = Annotated[int, BeforeValidator(_as_number)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Count = Annotated[Whole, Field(ge=1, le=10**12)]
Matrix = Annotated[tuple[tuple[Number, ...], ...], AfterValidator(_rectangular)]


class Settings(BaseModel):
    """One validated block of a scenario. It is frozen, and refuses keys that it does not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    # Keys of which exactly one is given. An override that sets one of them drops the others.
    alternatives: ClassVar[tuple[str, ...]] = ()
    # Further keys, separated by spaces, that an override of a key drops.
    displaces: ClassVar[dict[str, str]] = {}
    # Kinds that take no other key in a block nested here. Setting one drops the block's others.
    bare_kinds: ClassVar[tuple[str, ...]] = ()
    # Whether a sweep or an override may add a key of any name.
    takes_any_key: ClassVar[bool] = False

    @classmethod
    def variant(cls, block: Block) -> type[Self]:
        """Return the class that will read `block`, which in a `Family` depends on its kind."""
        return cls

    @classmethod
    def keys_of(cls, block: Block) -> Iterable[str]:
        """Return the keys that `block` may have."""
        return cls.model_fields

    @classmethod
    def is_replaced_by(cls, block: Block) -> bool:
        """Tell whether an override with `block` replaces such a block, and is not merged in."""
        return False

    @classmethod
    def types_of(cls, key: str) -> list[Any]:
        """Return the types that `key` may have, without their annotations."""
        annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
        options = (
            get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        )
        return [
            get_args(option)[0] if get_origin(option) is Annotated else option for option in options
        ]

    @classmethod
    def nested(cls, key: str) -> "type[Settings] | None":
        """Return the class of the block under `key`, or None if no block belongs there."""
        classes = (option for option in cls.types_of(key) if isinstance(option, type))
        return next((option for option in classes if issubclass(option, Settings)), None)

    @classmethod
    def refuse_unknown_keys(cls, block: Block) -> None:
        """Raise an error at the first unknown key, with the slip that may have caused it."""
        for key, value in block.items():
            if key in cls.model_fields:
                continue
            if key.isdigit() and value is None:
                raise ScenarioError("a comma splits a number here. Write a decimal point.", key)
            if ":" in key:
                raise ScenarioError("put a space after the colon.", key)
            raise ScenarioError(cls._unknown(key, block), key)

    @classmethod
    def _unknown(cls, key: str, block: Block) -> str:
        """Return the message for an unknown key."""
        return f"unknown key. {suggest(key, cls.model_fields)}"

    @model_validator(mode="before")
    @classmethod
    def _read_words(cls, block: object) -> object:
        """Check the keys, and accept the values of each `Literal` in any letter case."""
        if not isinstance(block, dict):
            return block
        cls.refuse_unknown_keys(block)
        block = dict(block)
        for key, value in block.items():
            words = [option for option in cls.types_of(key) if get_origin(option) is Literal]
            if words and value is not None and not {float, bool} & set(cls.types_of(key)):
                block[key] = read_word(value, get_args(words[0]), key)
        return block

    @model_validator(mode="after")
    def _has_one_alternative(self) -> Self:
        present = [key for key in self.alternatives if getattr(self, key) is not None]
        if self.alternatives and len(present) != 1:
            keys = ", ".join(self.alternatives)
            raise ScenarioError(f"give exactly one of: {keys}.", present[-1] if present else "")
        return self


class Family(Settings):
    """A block whose `kind` chooses its class among `kinds`, as a noise's or a model's does."""

    kinds: ClassVar[Mapping[str, Any]]

    kind: str

    @classmethod
    def variant(cls, block: Block) -> type[Self]:
        return cls.kinds.get(str(block.get("kind")).lower(), cls)

    @classmethod
    def _unknown(cls, key: str, block: Block) -> str:
        remedy = suggest(key, cls.model_fields)
        # Looking through all kinds would load the libraries of a model that is a single file.
        others = [kind for kind in cls.kinds if cls.kinds is not MODEL_SETTINGS]
        if owners := [kind for kind in others if key in cls.kinds[kind].model_fields]:
            remedy = f"Remove it, or use kind: {' or '.join(owners)}."
        return f"unknown key for kind {block['kind']}. {remedy}"

    @classmethod
    def read(cls, value: object) -> object:
        """Validate a block with the class of its kind. A bare word stands for {kind: word}."""
        block = {"kind": value} if isinstance(value, str) else value
        if not isinstance(block, dict):
            return block
        if "kind" not in block:
            raise ScenarioError(f"is missing. Choose from: {', '.join(cls.kinds)}.", "kind")
        block = block | {"kind": read_word(block["kind"], tuple(cls.kinds), "kind")}
        return cls.variant(block).model_validate(block)


class Named(Settings):
    """A block whose keys are names that the user chooses. A subclass types its values."""

    model_config = ConfigDict(extra="allow")
    # The class of each value, if the values are blocks.
    block: ClassVar[type[Settings] | None] = None

    @classmethod
    def keys_of(cls, block: Block) -> Iterable[str]:
        return block

    @classmethod
    def nested(cls, key: str) -> type[Settings] | None:
        return cls.block

    @classmethod
    def refuse_unknown_keys(cls, block: Block) -> None:
        for name in block:
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
                problem = "a name has up to 64 letters, digits and _, and begins with a letter."
                raise ScenarioError(f"{problem} Rename it.", name)

    @model_validator(mode="before")
    @classmethod
    def _leave_out_nulls(cls, block: object) -> object:
        """Let an override remove a name, by setting it to null."""
        if not isinstance(block, dict):
            return block
        return {name: value for name, value in block.items() if value is not None}

    def __hash__(self) -> int:
        return hash(frozenset(self))


def word_from(options: Iterable[str]) -> BeforeValidator:
    """Return a validator that accepts one of the options, in any letter case."""
    return BeforeValidator(lambda value: read_word(value, tuple(options)))


def read_word(value: object, options: tuple[str, ...], key: str = "") -> str:
    """Return a value in lower case, or raise an error unless it is one of the options."""
    word = str(value).lower()
    if word not in options:
        raise ScenarioError(f"unknown value '{value}'. {suggest(word, options)}", key)
    return word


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
    """Within this, an error of pydantic becomes a `ScenarioError`: one sentence about one key."""
    try:
        yield
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _explain(details: ErrorDetails) -> ScenarioError:
    path = [str(part) for part in details["loc"]]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, ScenarioError):
        return ScenarioError(cause.problem, ".".join(filter(None, [*path, cause.key])))

    typed = "an empty value" if details["input"] is None else reprlib.repr(details["input"])
    if details["type"] == "missing":
        problem = "is missing. Add it."
    elif details["type"] == "too_short":
        problem = "has too few values. Add some."
    elif details["type"] == "too_long":
        problem = f"has too many values. Give at most {details['ctx']['max_length']:,}."
    elif needed := _NEEDS.get(details["type"].partition("_")[0]):
        problem = f"needs {needed}, not {typed}."
        if isinstance(details["input"], list) and "number" in needed:
            problem += " To run several values, put the key under sweep."
        elif isinstance(details["input"], dict) and "schedule" in details["input"]:
            problem += " Only p, sigma, gamma and lr take a schedule."
    else:
        problem = f"{details['msg'].replace('Input should', 'must')}, not {typed}."
    return ScenarioError(problem, ".".join(path))


def merged(family: type[Settings], block: Block, changes: Block) -> Block:
    """Return `block` with `changes`, whose keys may be dotted. `family` is the block's class.

    A change also drops what it makes obsolete: its alternatives, and the keys that only the former
    kind had. Unknown keys are kept, for validation to refuse.
    """
    settings = family.variant(block | changes)
    displaced: set[str] = set()
    if any(key.partition(".")[0] in settings.alternatives for key in changes):
        displaced |= set(settings.alternatives)
    for key in changes:
        displaced |= set(settings.displaces.get(key, "").split())
    if "kind" in changes:
        displaced |= family.variant(block).model_fields.keys() - settings.model_fields.keys()
    result = {key: value for key, value in block.items() if key not in displaced}

    for key, value in changes.items():
        name, _, rest = key.partition(".")
        nested = settings.nested(name)
        current = _as_block(nested, result.get(name))
        if rest == "kind" and str(value).lower() in settings.bare_kinds:
            result[name] = {"kind": value}
        elif nested and rest:
            result[name] = merged(nested, current, {rest: value})
        elif nested and isinstance(value, dict) and not nested.is_replaced_by(value):
            same_kind = nested.variant(current | value) is nested.variant(current)
            result[name] = merged(nested, current if same_kind else {}, value)
        else:
            result[key] = value
    return result


def accepts(family: type[Settings], block: Block, key: str) -> bool:
    """Tell whether the kinds chosen in `block` have a setting with this dotted key."""
    settings = family.variant(block)
    name, _, rest = key.partition(".")
    if rest and (nested := settings.nested(name)):
        return accepts(nested, _as_block(nested, block.get(name)), rest)
    return not rest and (settings.takes_any_key or name in settings.keys_of(block))


def known_keys(family: type[Settings], block: Block) -> Iterator[str]:
    """Yield every dotted key that the kinds chosen in `block` have."""
    settings = family.variant(block)
    for name in settings.keys_of(block):
        yield name
        if nested := settings.nested(name):
            inner = known_keys(nested, _as_block(nested, block.get(name)))
            yield from (f"{name}.{key}" for key in inner)


def takes_whole_numbers(family: type[Settings], block: Block, key: str) -> bool:
    """Tell whether the setting with this dotted key is an integer."""
    settings = family.variant(block)
    name, _, rest = key.partition(".")
    if rest and (nested := settings.nested(name)):
        return takes_whole_numbers(nested, _as_block(nested, block.get(name)), rest)
    return int in settings.types_of(key)


def leaves(block: Block) -> Block:
    """Return the values of a nested block by their dotted keys."""
    values: Block = {}
    for key, value in block.items():
        if isinstance(value, dict):
            values |= {f"{key}.{inner}": leaf for inner, leaf in leaves(value).items()}
        else:
            values[key] = value
    return values


def is_within(key: str, outer: str) -> bool:
    """Tell whether a dotted key is `outer`, or lies in the block of that name."""
    return f"{key}.".startswith(f"{outer}.")


def _as_block(family: type[Settings] | None, value: object) -> Block:
    if isinstance(value, str) and family and issubclass(family, Family):
        return {"kind": value}
    return value if isinstance(value, dict) else {}
