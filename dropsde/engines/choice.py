"""Which engine and device run a cell, and why.

The device is chosen first, for all cells that differ only in noise and speed, since they advance
together and share their baselines. Each cell then gets the fastest engine on that device.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.filesize import decimal

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch
from dropsde.engines.devices import fault_of, free_bytes, noise_kernel_fault, settings_for
from dropsde.errors import Failure, ScenarioError
from dropsde.objectives.base import build_objective
from dropsde.objectives.measurements import measurements_of
from dropsde.objectives.optional import step_operations, working_values
from dropsde.objectives.snapshot import Snapshot
from dropsde.registry import ENGINES, MODELS, load
from dropsde.runtime.torch_settings import usual_settings
from dropsde.scenario import Cell

FUSED, GENERAL = "fused", "torch"
# However little a step does, it takes a GPU some time: a few microseconds in a fused kernel, and
# above a hundred for the torch engine's dozens of kernels. A CPU kernel does about so many
# operations meanwhile. These are estimates, which no GPU has confirmed.
_LEAST_OPERATIONS = {FUSED: 1e6, GENERAL: 2e7}


class Placement(NamedTuple):
    """An engine and a device. Any two such pairs give the same paths, up to rounding."""

    engine: str
    device: str

    def __str__(self) -> str:
        return f"{self.engine} on {self.device}"

    @classmethod
    def read(cls, text: str) -> "Placement":
        return cls(*text.split(" on "))


@dataclass(frozen=True)
class Choice:
    """The engine and device that were chosen for a cell, and the reason that the plan gives."""

    engine: str
    device: str
    reason: str

    def __str__(self) -> str:
        return f"{self.engine} on {self.device} ({self.reason})"


def engine_class(engine: str, cell: Cell, device: str) -> type[Engine]:
    """Return the class behind an engine's name. "fused" is the model's kernel for the device."""
    if engine == FUSED:
        return load(MODELS[cell.model.kind].kernels[torch.device(device).type])
    return ENGINES[engine]


def engine_of(cell: Cell) -> type[Engine]:
    """Return the engine of a cell that names its engine and its device outright."""
    return engine_class(cell.engine, cell, cell.device)


def engine_for_given_noise(cell: Cell) -> type[Engine]:
    """Return an engine that runs the cell on whatever noise its batch hands over.

    That is the cell's own engine, unless it draws some noise itself. Checks that replace the noise,
    or compare two runs on one noise, need this.
    """
    engine = engine_of(cell)
    draws_masks = engine.draws_own_masks and cell.per_example(cell.noise)
    return ENGINES[GENERAL] if engine.integrates_noise or draws_masks else engine


def placed_without_sde(cell: Cell) -> Cell:
    """Place a cell whose OU noise was taken away, which leaves torchsde nothing to integrate."""
    integrates = cell.engine in ENGINES and ENGINES[cell.engine].integrates_noise
    return placed(cell.but(engine=GENERAL) if integrates else cell)


def placed(cell: Cell) -> Cell:
    """Return the cell with its engine and its device named outright."""
    choice = choose(cell)
    return cell.but(engine=choice.engine, device=choice.device)


def placements_allowed(asked: Cell, cell: Cell) -> list[Placement]:
    """List every engine and type of device that `asked` admits, given that it became `cell`."""
    engines = [FUSED, *ENGINES] if asked.engine == "auto" else [cell.engine]
    devices = ["cpu", "cuda"] if asked.device == "auto" else [torch.device(cell.device).type]
    return [Placement(engine, device) for engine in engines for device in devices]


def choose(cell: Cell) -> Choice:
    """Choose the engine and device for one path of a cell, as `choose_for_run` does."""
    device, reasons = _device_for([cell], 1)
    return _choice_on(device, cell, reasons)


def choose_for_run(cells: Iterable[Cell], replicas: int) -> dict[Cell, Choice]:
    """Choose the fastest engine and device for each cell of a run, among those that it allows.

    Raises a `ScenarioError` with the last objection if a cell has none.
    """
    groups: dict[Cell, list[Cell]] = defaultdict(list)
    for cell in dict.fromkeys(cells):
        at_unit_speed = cell.with_dynamics(**{cell.dynamics.speed_key: 1.0})
        groups[at_unit_speed.but(noise=None, extra_noise=None)].append(cell)
    choices: dict[Cell, Choice] = {}
    for group in groups.values():
        device, reasons = _device_for(group, replicas)
        choices |= {cell: _choice_on(device, cell, reasons) for cell in group}
    return choices


def _choice_on(device: str, cell: Cell, reasons_for_device: list[str]) -> Choice:
    """Choose a cell's engine on a device, and put together what the plan says about both."""
    engine, objection = _engine_on(device, cell)
    if engine is None and cell.engine == "auto":
        raise ScenarioError(f"none can run this. Even for {GENERAL}, {objection}.", "engine")
    if engine is None:
        problem = f"{cell.engine} cannot run this: {objection}."
        raise ScenarioError(f"{problem} Use engine: auto.", "engine")
    reasons = ["as asked"] if cell.engine != "auto" else []
    if objection:
        reasons.append(f"not fused, because {objection}")
    reasons = [*reasons, *reasons_for_device] or ["the fastest for this model"]
    if device != "cpu" and (fault := noise_kernel_fault(device)):
        reasons.append(f"noise takes several launches a step, because {fault}")
    return Choice(engine, device, "; ".join(reasons))


def _engine_on(device: str, cell: Cell) -> tuple[str | None, str | None]:
    """Return the fastest engine that can run a cell on a device, if any, and the last objection."""
    last_objection = None
    for engine in (FUSED, GENERAL) if cell.engine == "auto" else (cell.engine,):
        if engine == FUSED and torch.device(device).type not in MODELS[cell.model.kind].kernels:
            last_objection = f"{cell.model.kind} has no fused kernel on {device}"
        elif objection := engine_class(engine, cell, device).declines(cell.but(device=device)):
            last_objection = objection
        else:
            return engine, last_objection
    return None, last_objection


def _device_for(cells: Sequence[Cell], replicas: int) -> tuple[str, list[str]]:
    """Return the device for some cells that advance together, and the reasons for it."""
    if cells[0].device != "auto":
        _refuse_unusable(cells[0].device)
        return cells[0].device, []
    if not _gpus():
        return "cpu", []
    if fault := fault_of("cuda"):
        return "cpu", [f"not on cuda, because {fault}"]
    on_gpu = dict(_engine_on("cuda", cell) for cell in cells)
    if None in on_gpu:
        return "cpu", [f"not on cuda, because {on_gpu[None]}"]
    engine = FUSED if on_gpu.keys() == {FUSED} else GENERAL
    strongest = max(cells, key=lambda cell: cell.noise.variance).but(engine=engine)
    objective = build_objective(strongest, [0])
    needed, free = working_values(objective) * objective.replicas.dtype.itemsize, free_bytes("cuda")
    if needed > free:
        lack = f"one path needs {decimal(needed)} and {decimal(free)} is free"
        return "cpu", [f"not on cuda, because {lack}"]
    if all(_engine_on("cpu", cell)[0] == FUSED for cell in cells):
        paths = len(cells) * replicas
        operations, least = paths * step_operations(objective), _LEAST_OPERATIONS[engine]
        work = f"a step of {paths:,} path{'s' if paths > 1 else ''} is {operations:.1e} operations"
        if operations < least:
            verdict = f"not on cuda, because {work}, and a GPU pays from {least:.0e}"
            has_kernel = "cuda" in MODELS[strongest.model.kind].kernels
            if has_kernel and engine == GENERAL:
                verdict += f" without its kernel: {on_gpu[GENERAL]}"
            return "cpu", [verdict]
        reason = f"{work}, and a GPU pays from {least:.0e}"
    else:
        reason = "on cuda at any size, because the CPU would not run it all fused"
    if strongest.code and (fault := _fault_of_own_code(strongest.but(device="cuda"))):
        return "cpu", [f"not on cuda, because {fault}"]
    return "cuda", [reason]


@usual_settings()
def _fault_of_own_code(cell: Cell) -> str | None:
    """Take a step and all measurements of one path on the cell's GPU, and say how that fails.

    Code that was written without a GPU may keep tensors on the CPU, or hand them to NumPy.
    """
    try:
        with settings_for(cell), torch.no_grad():
            batch = Batch([cell], [0], cell.device)
            state = batch.start()
            ENGINES[GENERAL](batch).advance(state, 1)
            state = batch.start()  # The step may have diverged.
            eta = batch.noise_at(state)
            snapshot = Snapshot(batch.measured, state.weights, eta, state.buffers)
            for measurement in measurements_of(batch.measured)[0].values():
                measurement.compute(snapshot)
    except Exception as error:  # If the CPU meets the same fault, it reports it in full.
        cause = Failure.of(error.__cause__ or error).summary.partition(". ")[0]
        return f"{getattr(error, 'key', None) or 'your code'} fails there ({cause})"
    return None


def _refuse_unusable(device: str) -> None:
    """Raise a `ScenarioError` if a device that the scenario names is missing or fails its trial."""
    if device == "cpu":
        return
    fault: str | None
    if (torch.device(device).index or 0) >= (available := _gpus()):
        cards = f"only {available} GPU(s)" if available else "no GPU"
        fault = f"torch {torch.__version__} finds {cards}"
    elif not (fault := fault_of(device)):
        return
    raise ScenarioError(f"{fault}, so {device} cannot be used. Use device: cpu or auto.", "device")


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
