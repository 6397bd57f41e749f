"""One simulation to run for each replica. Many cells and baselines can share it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from dropsde.data.source import load_data
from dropsde.engines.choice import choose
from dropsde.scenario import Cell
from dropsde.scenario.noise import NO_NOISE, Gaussian

# Raise this when the same settings give other numbers, so that stored cells are not reused.
NUMERICS_VERSION = 1


@dataclass(frozen=True)
class Job:
    """`cell` names its engine and device outright. `variance` adds variance * R to the loss."""

    cell: Cell
    variance: float = 0.0
    # The name of a slow-flow baseline, which is computed and not simulated.
    theory: str = ""

    @classmethod
    def noisy(cls, cell: Cell) -> "Job":
        cell = cell.in_real_time()
        if cell.noise.variance == 0 and not cell.noise.correlated:
            cell = cell.model_copy(update={"noise": NO_NOISE})
        by_default = cell.model_copy(
            update={"noise": cell.noise.model_copy(update={"per": "auto"})}
        )
        return cls(
            _placed(by_default if by_default.noise_per_example == cell.noise_per_example else cell)
        )

    @classmethod
    def baseline(cls, name: str, cell: Cell) -> "Job":
        cell = cell.in_real_time()
        if name in ("katzenberger", "limit"):
            averaged = Gaussian(kind="gaussian", sigma=cell.noise.variance**0.5)
            exact = {"precision": "float64", "engine": "torch", "device": "cpu"}
            noise = cell.noise if name == "limit" else averaged
            return cls(cell.model_copy(update=exact | {"noise": noise}), theory=name)
        # Without noise there is no SDE to integrate.
        engine = "torch" if cell.engine == "torchsde" else cell.engine
        quiet = _placed(cell.model_copy(update={"noise": NO_NOISE, "engine": engine}))
        return cls(quiet, cell.noise.variance if name == "averaged" else 0.0)

    @cached_property
    def key(self) -> str:
        """Names the job's files. Defaults are left out, so that a new setting changes no key."""
        settings = self.cell.model_dump(mode="json", exclude_defaults=True)
        settings["device"] = self.cell.device.partition(":")[0]
        if self.cell.data:
            where = {"path": None, "name": None, "columns": None, "decimal": None}
            settings["data"] |= where | {"checksum": load_data(self.cell.data).checksum}
        if code := self.cell.model.code_file:
            settings["code"] = hashlib.sha256(code.read_bytes()).hexdigest()
        return digest([NUMERICS_VERSION, settings, self.variance, self.theory])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _placed(cell: Cell) -> Cell:
    choice = choose(cell)
    return cell.model_copy(update={"engine": choice.engine, "device": choice.device})
