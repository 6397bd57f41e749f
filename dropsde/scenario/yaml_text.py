"""Reading YAML into plain values with the line of each key, and writing it again."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from dropsde.errors import ScenarioError

MAX_DEPTH = 20
MAX_VALUES = 200_000
_CORE = "tag:yaml.org,2002:"
_BACKSLASH = (
    "between double quotation marks, a backslash begins an escape. Write a path without them, or "
    "with forward slashes."
)


class Document:
    """Parsed YAML: its `value`, and the `lines` of its dotted keys in lower case."""

    def __init__(self, text: bytes | str, source: str) -> None:
        self.lines: dict[str, int] = {}
        self._source = source
        self._values_read = 0
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        # YAML allows an anchor's name to be used again.
        self._yaml.composer.warn_double_anchors = False
        try:
            root = self._yaml.compose(text)
        except MaxDepthExceededError as error:
            raise self._too_deep(error.problem_mark) from None
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            raise self._unreadable(error) from None
        # The library also fails with built-in errors, as on an unknown version or a huge escape.
        except Exception as error:
            problem = f"not valid YAML ({str(error)[:100]}). Check its escapes and any % line."
            raise ScenarioError(problem, place=source) from None
        self.value: Any = None if root is None else self._read(root, ())

    def _read(self, node: Node, path: tuple[str, ...]) -> Any:
        """Return a node's value. Only plain types are allowed, so that no tag can run code."""
        # Aliases can nest and multiply far beyond the size of the text.
        self._values_read += 1
        if self._values_read > MAX_VALUES:
            raise self._error(node.start_mark, f"has over {MAX_VALUES:,} values. Use fewer.")
        if len(path) > MAX_DEPTH:
            raise self._too_deep(node.start_mark)
        tag = str(node.tag).removeprefix(_CORE)
        if tag == "map" and isinstance(node, MappingNode):
            return self._read_block(node, path)
        if tag == "seq" and isinstance(node, SequenceNode):
            self._refuse_decimal_commas(node, path)
            return [self._read(item, (*path, str(k))) for k, item in enumerate(node.value)]
        if tag in ("str", "timestamp") and isinstance(node, ScalarNode):
            # "data\new.csv" is valid YAML, with a line break in it.
            is_path = bool(path) and path[-1].lower().endswith("path")
            if is_path and node.style == '"' and min(node.value, default=" ") < " ":
                raise self._error(node.start_mark, _BACKSLASH, path)
            return node.value
        if tag not in ("int", "float", "bool", "null"):
            raise self._error(node.start_mark, f"the tag {tag} is not allowed. Remove it.", path)
        try:
            return self._yaml.constructor.construct_object(node)
        except Exception:
            raise self._error(node.start_mark, f"is not a valid {tag}. Retype it.", path) from None

    def _read_block(self, node: MappingNode, path: tuple[str, ...]) -> dict[str, Any]:
        """Return a mapping, with the keys that `<<` brings in, and note the line of each key."""
        inherited: dict[str, Any] = {}
        block: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, mark = key_node.value, key_node.start_mark
            if not isinstance(key, str):
                raise self._error(mark, "a key must be a plain word.", path)
            dotted = ".".join((*path, key)).lower()
            if key in block:
                problem = f"is already given on line {self.lines[dotted]}. Remove one."
                raise self._error(mark, problem, (*path, key))
            self.lines[dotted] = mark.line + 1
            value = self._read(value_node, (*path, key))
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            else:
                block[key] = value
        return inherited | block

    def _refuse_decimal_commas(self, node: SequenceNode, path: tuple[str, ...]) -> None:
        """[0,5, 1] is valid YAML for three numbers, but whoever spaced it so meant two."""
        pairs = list(itertools.pairwise(node.value))
        tight = [
            (left, right)
            for left, right in pairs
            if right.start_mark.index == left.end_mark.index + 1
        ]
        for left, right in tight:
            whole = str(left.value).lstrip("-").isdigit() and str(right.value).isdigit()
            if whole and len(tight) < len(pairs):
                problem = (
                    f"'{left.value},{right.value}' may be one number or two. "
                    "Write a decimal point, or a space after the comma."
                )
                raise self._error(left.start_mark, problem, path)

    def _unreadable(self, error: ReaderError) -> ScenarioError:
        if error.encoding != "unicode" or error.character == 0:
            return ScenarioError("is not UTF-8 text. Save it as UTF-8.", place=self._source)
        problem = f"holds the control character {chr(error.character)!a}. Remove it."
        return ScenarioError(problem, place=self._source)

    def _syntax_error(self, error: MarkedYAMLError) -> ScenarioError:
        problem = str(error.problem)
        if "double-quoted" in str(error.context) and "escape" in problem:
            return self._error(error.problem_mark, _BACKSLASH)
        if "\\t" in problem:
            return self._error(error.problem_mark, "YAML does not allow a tab here. Use spaces.")
        if error.context and error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        remedy = "Check the indentation, colons and brackets, and retype any pasted no-break space."
        return self._error(error.problem_mark, f"not valid YAML: {problem}. {remedy}")

    def _too_deep(self, mark: Any) -> ScenarioError:
        return self._error(mark, f"nests deeper than {MAX_DEPTH} levels. Flatten it.")

    def _error(self, mark: Any, problem: str, path: tuple[str, ...] = ()) -> ScenarioError:
        return ScenarioError(problem, ".".join(path), f"{self._source}, line {mark.line + 1}")


def write(document: dict[str, Any]) -> str:
    """Return a scenario's dicts as YAML, with the keys in the order that they have."""
    yaml = YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 100
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


@dataclass(frozen=True)
class KeyLocations:
    """The file and line of each key, for error messages.

    It is ignored when scenarios are compared.
    """

    source: str = field(default="", compare=False)
    lines: dict[str, int] = field(default_factory=dict, compare=False)
    # The keys that were set by overrides, and so have no line.
    overridden: tuple[str, ...] = field(default=(), compare=False)
    # The file that was read, if there was one.
    files: tuple[Path, ...] = field(default=(), compare=False)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Within this, an error about a key gains the place where that key was typed."""
        try:
            yield
        except ScenarioError as error:
            if error.place:
                raise
            located = ScenarioError(error.problem, error.key, self._place_of(error.key))
            raise located from error.__cause__

    def _place_of(self, key: str) -> str:
        """Return the file and the line of `key`, or of the nearest block around it."""
        key = key.lower()
        for changed in self.overridden:
            if f".{changed}." in f".{key}." or (key not in self.lines and changed.startswith(key)):
                return f"{self.source}, as overridden"
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{self.source}, line {self.lines[key]}" if key else self.source
