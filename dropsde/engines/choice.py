"""Which engine and device run a cell, and why."""

from dataclasses import dataclass

import torch

from dropsde.engines.base import Engine
from dropsde.errors import ScenarioError
from dropsde.registry import ENGINES, KERNELS
from dropsde.scenario import Cell

FUSED, GENERAL = "fused", "torch"


@dataclass(frozen=True)
class Choice:
    engine: str
    device: str
    reason: str

    def __str__(self) -> str:
        return f"{self.engine} on {self.device} ({self.reason})"


def engine_class(engine: str, cell: Cell, device: str) -> type[Engine]:
    if engine == FUSED:
        return KERNELS[torch.device(device).type][cell.model.kind]
    return ENGINES[engine]


def engine_of(cell: Cell) -> type[Engine]:
    """Return the engine of a cell that names its engine and its device outright."""
    return engine_class(cell.engine, cell, cell.device)


def probing_engine(cell: Cell) -> type[Engine]:
    """Return the cell's own engine, or the general one in place of one that draws its noise."""
    own = engine_of(cell)
    draws_noise = own.integrates_noise or (own.draws_own_masks and cell.per_example(cell.noise))
    return ENGINES[GENERAL] if draws_noise else own


def placed(cell: Cell) -> Cell:
    """Return the cell with its engine and its device named outright."""
    choice = choose(cell)
    return cell.but(engine=choice.engine, device=choice.device)


def choose(cell: Cell) -> Choice:
    devices = _devices(cell)
    if cell.engine != "auto":
        objections = [_objection(cell.engine, cell, device) for device in devices]
        if all(objections):
            problem = f"{cell.engine} cannot run this: {objections[-1]}. Use engine: auto."
            raise ScenarioError(problem, "engine")
        return Choice(cell.engine, devices[objections.index(None)], "as asked")
    passed_over: list[str] = []
    for device in devices:
        if not (objection := _objection(FUSED, cell, device)):
            return Choice(FUSED, device, "; ".join(passed_over) or "the fastest for this model")
        passed_over.append(objection)
    if objection := _objection(GENERAL, cell, devices[0]):
        raise ScenarioError(f"none can run this. Even for {GENERAL}, {objection}.", "engine")
    return Choice(GENERAL, devices[0], f"not fused, because {passed_over[0]}")


def _objection(engine: str, cell: Cell, device: str) -> str | None:
    if engine == FUSED and cell.model.kind not in KERNELS[torch.device(device).type]:
        return f"{cell.model.kind} has no fused kernel on {device}"
    candidate = engine_class(engine, cell, device)
    return candidate.declines(cell) or candidate.fails_on(cell, device)


def _devices(cell: Cell) -> list[str]:
    """List the devices to consider, fastest first."""
    if cell.device == "cpu":
        return ["cpu"]
    available = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if cell.device == "auto":
        return ["cuda", "cpu"] if available else ["cpu"]
    if (torch.device(cell.device).index or 0) >= available:
        found = f"only {available} GPU(s)" if available else "no GPU"
        problem = f"torch {torch.__version__} finds {found}, so {cell.device} cannot be used."
        raise ScenarioError(f"{problem} Use device: cpu or auto.", "device")
    return [cell.device]
