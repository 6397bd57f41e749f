"""Which engine and device run a cell, and why."""

from dataclasses import dataclass
from pkgutil import resolve_name

import torch

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch
from dropsde.errors import ScenarioError
from dropsde.scenario import Cell

# Named, not imported: each brings a compiler or a library that most runs do not need.
_GENERAL = {
    "torch": "dropsde.engines.torch_engine:TorchEngine",
    "torchsde": "dropsde.engines.torchsde_engine:TorchsdeEngine",
}
_FUSED = {
    ("student_teacher", "cpu"): "dropsde.engines.fused_student_teacher:FusedStudentTeacher",
    ("matrix_completion", "cpu"): "dropsde.engines.fused_completion:FusedCompletion",
    ("student_teacher", "cuda"): "dropsde.engines.fused_triton:FusedTriton",
}


@dataclass(frozen=True)
class Choice:
    engine: str
    device: str
    reason: str

    def __str__(self) -> str:
        return f"{self.engine} on {self.device} ({self.reason})"


def engine_class(engine: str, cell: Cell, device: str) -> type[Engine]:
    if engine == "fused":
        return resolve_name(_FUSED[cell.model.kind, torch.device(device).type])
    return resolve_name(_GENERAL[engine])


def probing_engine(batch: Batch) -> Engine:
    """The batch's own engine, or torch in place of one that draws its noise itself."""
    cell = batch.cell
    own = engine_class(cell.engine, cell, cell.device)
    draws_noise = cell.engine == "torchsde" or (own.draws_own_masks and cell.noise_per_example)
    return (engine_class("torch", cell, cell.device) if draws_noise else own)(batch)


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
        if not (objection := _objection("fused", cell, device)):
            return Choice("fused", device, "; ".join(passed_over) or "the fastest for this model")
        passed_over.append(objection)
    return Choice("torch", devices[0], f"not fused, because {passed_over[0]}")


def _objection(engine: str, cell: Cell, device: str) -> str | None:
    if engine == "fused" and (cell.model.kind, torch.device(device).type) not in _FUSED:
        return f"{cell.model.kind} has no fused kernel on {device}"
    candidate = engine_class(engine, cell, device)
    return candidate.declines(cell) or candidate.fails_on(cell, device)


def _devices(cell: Cell) -> list[str]:
    """The devices to consider, fastest first."""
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
