"""Which engine and device run a cell, and why."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from rich.filesize import decimal

from dropsde.engines.base import Engine
from dropsde.engines.devices import fault_of, free_bytes, noise_kernel_fault
from dropsde.errors import ScenarioError
from dropsde.objectives.base import build_objective
from dropsde.objectives.optional import working_values
from dropsde.registry import ENGINES, MODELS, load
from dropsde.scenario import Cell

FUSED, GENERAL = "fused", "torch"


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
    """Choose the fastest engine and device that can run a cell, among those that it allows.

    Raises a `ScenarioError` with the last objection if there is none.
    """
    devices, remarks = _devices(cell)
    if cell.engine == "auto":
        candidates = [(engine, device) for engine in (FUSED, GENERAL) for device in devices]
    else:
        candidates = [(cell.engine, device) for device in devices]
    passed_over: dict[tuple[str, str], str] = {}
    for engine, device in candidates:
        if objection := _objection(engine, cell, device):
            passed_over[engine, device] = objection
            continue
        if device != "cpu" and (fault := noise_kernel_fault(device)):
            remarks.append(f"noise takes several launches a step, because {fault}")
        reasons = _reasons(cell, Placement(engine, device), passed_over)
        return Choice(engine, device, "; ".join(reasons + remarks))
    if cell.engine == "auto":
        raise ScenarioError(f"none can run this. Even for {GENERAL}, {objection}.", "engine")
    raise ScenarioError(f"{cell.engine} cannot run this: {objection}. Use engine: auto.", "engine")


def _reasons(cell: Cell, chosen: Placement, passed_over: dict[tuple[str, str], str]) -> list[str]:
    """Say why neither a faster engine on this device was chosen, nor this engine on a GPU."""
    reasons = ["as asked"] if cell.engine != "auto" else []
    if objection := passed_over.get((FUSED, chosen.device)):
        reasons.append(f"not fused, because {objection}")
    if objection := passed_over.get((chosen.engine, "cuda")):
        reasons.append(f"not on cuda, because {objection}")
    return reasons or ["the fastest for this model"]


def _objection(engine: str, cell: Cell, device: str) -> str | None:
    """Say why an engine cannot run the cell on a device, or return None if it can."""
    if engine == FUSED and torch.device(device).type not in MODELS[cell.model.kind].kernels:
        return f"{cell.model.kind} has no fused kernel on {device}"
    reason = engine_class(engine, cell, device).declines(cell.but(device=device))
    return reason or _lack_of_room(cell.but(engine=engine), device)


def _lack_of_room(cell: Cell, device: str) -> str | None:
    """Object to a GPU that `auto` would take, if even one path would not fit on it."""
    if cell.device != "auto" or device == "cpu":
        return None
    objective = build_objective(cell, [0])
    needed, free = working_values(objective) * objective.replicas.dtype.itemsize, free_bytes(device)
    return (
        f"one path needs {decimal(needed)} and {decimal(free)} is free" if needed > free else None
    )


def _devices(cell: Cell) -> tuple[list[str], list[str]]:
    """List the devices to consider, fastest first, and say why a GPU is not among them."""
    if cell.device == "cpu":
        return ["cpu"], []
    available = _gpus()
    if cell.device == "auto":
        if available and (fault := fault_of("cuda")):
            return ["cpu"], [f"not on cuda, because {fault}"]
        return ["cuda", "cpu"] if available else ["cpu"], []
    if (torch.device(cell.device).index or 0) >= available:
        cards = f"only {available} GPU(s)" if available else "no GPU"
        fault = f"torch {torch.__version__} finds {cards}"
    elif not (fault := fault_of(cell.device)):
        return [cell.device], []
    problem = f"{fault}, so {cell.device} cannot be used."
    raise ScenarioError(f"{problem} Use device: cpu or auto.", "device")


def _gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0
