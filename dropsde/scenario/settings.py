"""The base of all settings, and the value types that they share."""

import re
from pkgutil import resolve_name
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from dropsde.errors import ScenarioError, suggest

Block = dict[str, Any]


def _as_number(value: object) -> object:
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
Count = Annotated[Whole, Field(ge=1, le=10**12)]
Matrix = Annotated[tuple[tuple[Number, ...], ...], AfterValidator(_rectangular)]


class Settings(BaseModel):
    """One block of a scenario."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # Keys of which exactly one is given. An override that sets one of them drops the others.
    alternatives: ClassVar[tuple[str, ...]] = ()
    # Further keys, separated by spaces, that an override of a key drops.
    displaces: ClassVar[dict[str, str]] = {}

    @classmethod
    def variant(cls, block: Block) -> type[Self]:
        """The class that will read `block`."""
        return cls

    @classmethod
    def types_of(cls, key: str) -> list[Any]:
        """The types that `key` may have."""
        annotation = cls.model_fields[key].annotation if key in cls.model_fields else None
        options = (
            get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
        )
        return [get_args(each)[0] if get_origin(each) is Annotated else each for each in options]

    @classmethod
    def nested(cls, key: str) -> "type[Settings] | None":
        """The class of the block under `key`, if a block belongs there."""
        classes = (each for each in cls.types_of(key) if isinstance(each, type))
        return next((each for each in classes if issubclass(each, Settings)), None)

    @classmethod
    def refuse_unknown_keys(cls, block: Block) -> None:
        for key, value in block.items():
            if key in cls.model_fields:
                continue
            if key.isdigit() and value is None:
                raise ScenarioError("a comma splits a number here. Write a decimal point.", key)
            if ":" in key:
                raise ScenarioError("put a space after the colon.", key)
            owner = f" for kind {block['kind']}" if issubclass(cls, Family) else ""
            raise ScenarioError(f"unknown key{owner}. {suggest(key, cls.model_fields)}", key)

    @model_validator(mode="before")
    @classmethod
    def _read_words(cls, block: object) -> object:
        if not isinstance(block, dict):
            return block
        cls.refuse_unknown_keys(block)
        block = dict(block)
        for key, value in block.items():
            words = [each for each in cls.types_of(key) if get_origin(each) is Literal]
            if words and value is not None and float not in cls.types_of(key):
                block[key] = read_word(value, get_args(words[0]), key)
        return block

    @model_validator(mode="after")
    def _has_one_alternative(self) -> Self:
        given = [key for key in self.alternatives if getattr(self, key) is not None]
        if self.alternatives and len(given) != 1:
            keys = ", ".join(self.alternatives)
            raise ScenarioError(f"give exactly one of: {keys}.", given[-1] if given else "")
        return self


class Family(Settings):
    """A block whose `kind` chooses its class."""

    # Named, not imported, so that reading one kind never loads the libraries of another.
    kinds: ClassVar[dict[str, str]]

    kind: str

    @classmethod
    def variant(cls, block: Block) -> type[Self]:
        name = cls.kinds.get(str(block.get("kind")).lower())
        return resolve_name(name) if name else cls

    @classmethod
    def read(cls, value: object) -> object:
        block = {"kind": value} if isinstance(value, str) else value
        if not isinstance(block, dict):
            return block
        if "kind" not in block:
            raise ScenarioError(f"is missing. Choose from: {', '.join(cls.kinds)}.", "kind")
        block = block | {"kind": read_word(block["kind"], tuple(cls.kinds), "kind")}
        return cls.variant(block).model_validate(block)


def read_word(value: object, options: tuple[str, ...], key: str = "") -> str:
    """One of `options`, in any letter case."""
    word = str(value).lower()
    if word not in options:
        raise ScenarioError(f"unknown value '{value}'. {suggest(word, options)}", key)
    return word
