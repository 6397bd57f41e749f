"""The version of dropsde, of its numbers, and of its source code."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
# Part of every job's key. Raise it when the same settings give other numbers, so that stored cells
# are not reused.
NUMERICS_VERSION = 1

_CODE_SUFFIXES = ".py", ".jinja", ".js", ".css"


@cache
def source_digest() -> str:
    """Return a hash of the package's code, which tells apart two copies with one version number."""
    paths = (path for path in Path(__file__).parent.rglob("*") if path.suffix in _CODE_SUFFIXES)
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]
