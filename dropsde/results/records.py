"""The small files in which a folder notes which run it holds, and what that run wrote."""

import json
from contextlib import suppress
from pathlib import Path

from dropsde.files import checksum_of, replacing

Record = dict[str, str]


def write_record(path: Path, record: Record) -> None:
    with replacing(path) as temporary:
        sealed = record | {"checksum": _checksum(record)}
        temporary.write_text(json.dumps(sealed, indent=1), encoding="utf-8")


def read_record(path: Path) -> Record:
    """Return what was written, or nothing if the file is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and all(isinstance(text, str) for text in record.values()):
            # Format 1 wrote just these two, with no checksum.
            is_older = record.keys() == {"scenario", "cell_keys"}
            if is_older or record.pop("checksum", None) == _checksum(record):
                return record
    return {}


def _checksum(record: Record) -> str:
    return checksum_of([json.dumps(record, sort_keys=True).encode()])
