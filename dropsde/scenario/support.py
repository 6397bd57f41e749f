"""Which settings an engine or a theory implements. It declines every other one.

A declaration is a list of dotted keys, separated by spaces. `key` allows any value, `key=value`
allows one, and `block.*` allows a whole block. `process=NAME` allows the noise process of that
name, and `process` allows any. So a key or a process that is added later is declined until someone
has declared it. A noise with a schedule needs the word `noise_schedules`.
"""

from functools import cache

from dropsde.noise.laws import GaussianProcess, MaskProcess
from dropsde.noise.moving_sum import MovingSumProcess
from dropsde.scenario.cell import Cell
from dropsde.scenario.settings import leaves

# Steps that are all the same multiple of the gradient.
PLAIN_STEPS = (
    "dynamics.kind=flow dynamics.rate dynamics.dt dynamics.duration dynamics.slow_duration "
    "dynamics.kind=descent dynamics.lr dynamics.steps dynamics.epochs dynamics.weight_decay=0.0"
)
STEP_SCHEDULE = "dynamics.warmup dynamics.decay.*"
MINIBATCHES = "dynamics.batch_size noise.per"
# Minibatches of fresh examples. The tensors of the sample are then overwritten between two blocks.
ONLINE = "online"
# A noise that multiplies the model's units, which is what most theory is about.
ON_UNITS = "noise.at=units noise.acts=scale noise.per=batch"
ANY_PLACE = "noise.at noise.acts noise.mask noise.relative"
# Masks of zeros and ones. The objective applies their mean, so whatever uses it alone has them.
NOT_RESCALED = "noise.rescale"
WINDOW = "noise.from noise.until"
_NOISE_SCHEDULES = "noise_schedules"
# {schedule: VALUES} for the step size, and for the keys of a noise's process.
SCHEDULES = f"dynamics.lr.* {_NOISE_SCHEDULES}"
ANY_PROBLEM = "model.* data.*"
# For what gets eta as numbers, or needs only its variance.
ANY_PROCESS = "process"
# The processes for which the theories of correlated noise were derived, and their ranges measured.
GAUSSIAN_OR_MASK = f"process={GaussianProcess.name} process={MaskProcess.name}"
LAGS = f"process={MovingSumProcess.name}"

# They do not change the steps, or the runner deals with them.
_BOOKKEEPING = {"seed", "start", "record", "precision", "tf32", "engine", "device"}


def unimplemented(cell: Cell, *declared: str) -> str | None:
    """Return the first key that the cell sets and that is not declared, or None.

    The keys of a noise's kind count only through the process that they describe.
    """
    allowed = _words(declared)
    wanted = {
        name for name in Cell.model_fields.keys() - _BOOKKEEPING if f"{name}.*" not in allowed
    }
    settings = cell.model_dump(include=wanted, exclude_defaults=True)
    if "noise" in settings:
        counted = cell.noise.where_and_when
        settings["noise"] = {
            key: value for key, value in settings["noise"].items() if key in counted
        }
    for key, value in leaves(settings).items():
        if allowed.isdisjoint([key, f"{key}={value}", f"{key.rpartition('.')[0]}.*"]):
            return "extra_noise" if key.startswith("extra_noise") else key.removesuffix(".kind")
    if cell.is_online and ONLINE not in allowed:
        return "dynamics.batch_size without samples"
    for key, noise in cell.noises.items():
        if not noise.is_none and allowed.isdisjoint([ANY_PROCESS, f"process={noise.process.name}"]):
            return f"{key}.{noise.process_key}"
        if noise.schedules and _NOISE_SCHEDULES not in allowed:
            return f"{key}.{next(iter(noise.schedules))}.schedule"
    return None


def beyond_theory(cell: Cell, *declared: str) -> str | None:
    """Say why a theory with these declarations declines the cell, or return None if it does not."""
    key = "criterion" if cell.criterion.code else unimplemented(cell, *declared)
    return key and f"the theory does not cover this {key}"


@cache
def _words(declared: tuple[str, ...]) -> frozenset[str]:
    return frozenset(" ".join(declared).split())
