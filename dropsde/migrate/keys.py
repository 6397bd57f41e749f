"""The keys under which format 1 stored the cells of a job.

This is a frozen copy of the key function of 44a2393, which gives the keys of 2cfe619 too. It lists
the settings and defaults of that release itself, so today's may grow and change. Do not edit it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from dropsde.data.source import load_data
from dropsde.scenario import Cell

KEY_LENGTH = 16

# The settings whose default was null, or which had none.
_WITHOUT_DEFAULT = {
    "": "model data extra_noise dynamics start",
    "record.": "measure",
    "model.": "kind width teacher init samples target depth hidden features loss module",
    "model.teacher.": "angles weights dim",
    "model.init.": "std weights u v",
    "model.target.": "matrix shape rank singular_values",
    "model.sampling.": "rows columns",
    "criterion.": "kind",
    "data.": "kind train_limit test_limit center target inputs x y",
    "noise.": "kind until at acts p sigma gamma",
    "dynamics.": "kind slow_duration weight_decay dt duration lr steps epochs batch_size warmup "
    "decay max_norm",
    "dynamics.decay.": "factor every",
}
# The default of a block is written without those of its own keys that are at their defaults.
_DEFAULTS: dict[str, object] = {
    **{block + key: None for block, keys in _WITHOUT_DEFAULT.items() for key in keys.split()},
    "seed": 0,
    "precision": "float32",
    "tf32": False,
    "record": {},
    "record.points": 200,
    "record.spacing": "log",
    "record.weights": False,
    "criterion": {"kind": "squared"},
    "criterion.smoothing": 0.0,
    "model.dim": 2,
    "model.beta": "sqrt_n",
    "model.mirrored": False,
    "model.label_noise": 0.0,
    "model.sampling": {},
    "model.sampling.skew": 0.0,
    "model.bias": False,
    "model.teacher.units": 3,
    "model.teacher.outputs": 1,
    "model.teacher.scale": 1.0,
    "model.teacher.inputs": "gaussian",
    "model.teacher.correlation": 0.0,
    "model.teacher.label_noise": 0.0,
    "model.test_samples": 2000,
    "model.activation": "relu",
    "model.batch_norm": False,
    "model.support": 5,
    "model.layers": 2,
    "model.heads": 4,
    "model.dropout": 0.1,
    "data.test_fraction": 0.1,
    "data.standardize": False,
    "data.context": 64,
    "noise": {"kind": "none"},
    "noise.from": 0.0,
    "noise.per": "auto",
    "noise.mask": "auto",
    "noise.relative": False,
    "dynamics.rate": 1.0,
    "dynamics.method": "euler",
    "dynamics.optimizer": "sgd",
    "dynamics.momentum": 0.0,
    "dynamics.nesterov": False,
    "dynamics.betas": [0.9, 0.999],
    "dynamics.eps": 1e-8,
}
# Where a kind of model or of data had defaults of its own.
_DEFAULTS_BY_KIND: dict[str, dict[str, object]] = {
    "student_teacher": {
        "model.teacher": {"units": 3},
        "model.teacher.units": None,
        "model.init": {"std": 0.2},
    },
    "matrix_sensing": {"model.init": {}},
    "matrix_completion": {"model.init": {}},
    "sparse_regression": {"model.init": 1.0},
    "ratings": {"data.center": True},
    "table": {"data.standardize": True},
}
# The checksum of the data stood for how it was read. The first four were in the key as nulls.
_NULL_DATA_KEYS = "path", "name", "columns", "decimal"
_UNKEYED_DATA_KEYS = "separator", "header", "skip", "missing", "repeats", "row_numbers"


class _Keyed(Protocol):
    @property
    def key(self) -> str: ...


class JobLike(_Keyed, Protocol):
    """What the migration reads of a `Job`, which is defined in a layer above it."""

    @property
    def cell(self) -> Cell: ...
    @property
    def variance(self) -> float: ...
    @property
    def method(self) -> _Keyed: ...
    @property
    def origin(self) -> _Keyed | None: ...
    @property
    def substeps(self) -> int: ...


def is_format_1(key: str) -> bool:
    """Tell a key of format 1 from one of today, which is longer."""
    return len(key) == KEY_LENGTH


def format_1_keys(
    job: JobLike,
    placements: Iterable[tuple[str, str]],
    stored_names: Mapping[str, str] | None = None,
    *,
    method: str | None = None,
    cell: Cell | None = None,
) -> dict[str, tuple[str, str]]:
    """Return the job's key on each (engine, type of device), mapped to that pair.

    `stored_names` maps today's names of Python objects and code files to those that a folder has
    for them. `method` and `cell` replace the name of the job's method, and its cell.
    """
    settings = _settings_of(cell or job.cell)
    for name, stored_name in (stored_names or {}).items():
        text = json.dumps(settings).replace(json.dumps(name), json.dumps(stored_name))
        settings = json.loads(text)
    rest = [job.variance, job.method.key if method is None else method]
    if job.origin:
        rest.append(job.origin.key)
    keys = {}
    for engine, device in placements:
        text = json.dumps(
            [1, settings | {"engine": engine, "device": device}, *rest], sort_keys=True
        )
        keys[hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]] = engine, device
    return keys


def _settings_of(cell: Cell) -> dict[str, Any]:
    """Return a cell's settings as they went into the key."""
    defaults = _DEFAULTS | _DEFAULTS_BY_KIND.get(cell.model.kind, {})
    if cell.data:
        defaults |= _DEFAULTS_BY_KIND.get(cell.data.kind, {})
    changed = cell.model_dump(mode="json", exclude_defaults=True)
    settings = _without_defaults(cell.model_dump(mode="json"), changed, defaults, "")
    if cell.data:
        data, block = load_data(cell.data), settings["data"]
        for key in _UNKEYED_DATA_KEYS:
            block.pop(key, None)
        if cell.data.kind in ("table", "arrays") and not block.get("center"):
            block.pop("center", None)
        block |= dict.fromkeys(_NULL_DATA_KEYS) | {"checksum": data.checksum}
        if cell.model.kind in ("module", "transformer"):
            block["integers"] = getattr(data, "integer_inputs", False)
    for key, file in cell.code_files.items():
        name = "code" if key.startswith("model.") else key
        settings[name] = hashlib.sha256(file.read_bytes()).hexdigest()
    return settings


def _without_defaults(
    block: dict[str, Any], changed: dict[str, Any], defaults: Mapping[str, object], prefix: str
) -> dict[str, Any]:
    """Leave out the settings that are at their `defaults`, from a block at the dotted `prefix`.

    A later setting has no entry there. It is left out unless it is in `changed`, the block without
    today's defaults. If it is, no stored key will match, which is right.
    """
    kept = {}
    for name, value in block.items():
        key = prefix + name
        if key not in defaults and name not in changed:
            continue
        if isinstance(value, dict):
            inner_prefix = "noise." if prefix == "extra_noise." else f"{key}."
            value = _without_defaults(value, changed.get(name) or {}, defaults, inner_prefix)
        if key not in defaults or value != defaults[key]:
            kept[name] = value
    return kept
