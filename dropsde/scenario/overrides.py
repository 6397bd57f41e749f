"""Setting dotted keys in a scenario that has not been validated yet."""

from collections.abc import Iterator

from dropsde.scenario.settings import Block, Family, Settings


def merged(family: type[Settings], block: Block, changes: Block) -> Block:
    """`block` with `changes` applied. Unknown keys are kept, for validation to refuse."""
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
        elif nested and isinstance(value, dict):
            same_kind = nested.variant(current | value) is nested.variant(current)
            result[name] = merged(nested, current if same_kind else {}, value)
        else:
            result[key] = value
    return result


def accepts(family: type[Settings], block: Block, key: str) -> bool:
    """Whether the kinds chosen in `block` have a setting called `key`."""
    settings = family.variant(block)
    name, _, rest = key.partition(".")
    if rest and (nested := settings.nested(name)):
        return accepts(nested, _as_block(nested, block.get(name)), rest)
    return not rest and (settings.takes_any_key or name in settings.keys_of(block))


def known_keys(family: type[Settings], block: Block) -> Iterator[str]:
    settings = family.variant(block)
    for name in settings.keys_of(block):
        yield name
        if nested := settings.nested(name):
            inner = known_keys(nested, _as_block(nested, block.get(name)))
            yield from (f"{name}.{key}" for key in inner)


def takes_whole_numbers(family: type[Settings], block: Block, key: str) -> bool:
    settings = family.variant(block)
    name, _, rest = key.partition(".")
    if rest and (nested := settings.nested(name)):
        return takes_whole_numbers(nested, _as_block(nested, block.get(name)), rest)
    return int in settings.types_of(key)


def leaves(block: Block) -> Block:
    """The values of a nested block by their dotted keys."""
    found: Block = {}
    for key, value in block.items():
        if isinstance(value, dict):
            found |= {f"{key}.{inner}": leaf for inner, leaf in leaves(value).items()}
        else:
            found[key] = value
    return found


def is_within(key: str, outer: str) -> bool:
    return f"{key}.".startswith(f"{outer}.")


def _as_block(family: type[Settings] | None, value: object) -> Block:
    if isinstance(value, str) and family and issubclass(family, Family):
        return {"kind": value}
    return value if isinstance(value, dict) else {}
