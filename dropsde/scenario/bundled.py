"""The example scenarios that come with the package."""

from pathlib import Path

from dropsde.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries them inside the package; a checkout has them beside it.
FOLDER = (_PACKAGE if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent) / "scenarios"


def descriptions() -> dict[str, str]:
    """Each scenario's name and its first comment line."""
    return {
        path.stem: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(FOLDER.glob("*.yaml"))
    }


def copy_here(name: str) -> Path:
    name = name.lower().removesuffix(".yaml")
    if name not in descriptions():
        raise InputError(f"no bundled scenario is called '{name}'. {suggest(name, descriptions())}")
    target = Path(f"{name}.yaml")
    text = (FOLDER / target).read_bytes()
    if target.exists() and target.read_bytes() != text:
        raise InputError(f"{target} exists here and differs. Move it away first.")
    target.write_bytes(text)
    return target
