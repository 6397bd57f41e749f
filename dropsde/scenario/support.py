"""Which settings an engine or a theory implements. It declines every other one.

A declaration is a list of dotted keys, separated by spaces. `key` allows any value, `key=value`
allows one, and `block.*` allows a whole block. So a key that is added later is declined until
someone has declared it.
"""

from functools import cache

from dropsde.scenario.cell import Cell
from dropsde.scenario.settings import leaves

# Steps that are all the same multiple of the gradient.
PLAIN_STEPS = (
    "dynamics.kind=flow dynamics.rate dynamics.dt dynamics.duration dynamics.slow_duration "
    "dynamics.kind=descent dynamics.lr dynamics.steps dynamics.epochs dynamics.weight_decay=0.0"
)
STEP_SCHEDULE = "dynamics.warmup dynamics.decay.*"
MINIBATCHES = "dynamics.batch_size noise.per"
# A noise that multiplies the model's units, which is what most theory is about.
ON_UNITS = "noise.at=units noise.acts=scale noise.per=batch"
ANY_PLACE = "noise.at noise.acts noise.mask noise.relative"
WINDOW = "noise.from noise.until"
ANY_PROBLEM = "model.* data.*"

# They do not change the steps, or the runner deals with them.
_BOOKKEEPING = {"seed", "start", "record", "precision", "tf32", "engine", "device"}


def unimplemented(cell: Cell, *declared: str) -> str | None:
    """Return the first key that the cell sets and that is not declared, or None.

    The keys of a noise's law never count, since engines and theories get the law as numbers.
    """
    allowed = _words(declared)
    wanted = {
        name for name in Cell.model_fields.keys() - _BOOKKEEPING if f"{name}.*" not in allowed
    }
    settings = cell.model_dump(include=wanted, exclude_defaults=True)
    if "noise" in settings:
        placement = cell.noise.placement
        settings["noise"] = {
            key: each for key, each in settings["noise"].items() if key in placement
        }
    for key, value in leaves(settings).items():
        if allowed.isdisjoint([key, f"{key}={value}", f"{key.rpartition('.')[0]}.*"]):
            return "extra_noise" if key.startswith("extra_noise") else key.removesuffix(".kind")
    return None


def beyond_theory(cell: Cell, *declared: str) -> str | None:
    """Give `unimplemented` as the reason for which a theory declines the cell."""
    key = "criterion" if cell.criterion.code else unimplemented(cell, *declared)
    return key and f"the theory does not cover this {key}"


@cache
def _words(declared: tuple[str, ...]) -> frozenset[str]:
    return frozenset(" ".join(declared).split())
