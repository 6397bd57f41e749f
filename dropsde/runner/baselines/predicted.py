"""The baseline `predicted`: the whole run from its initial weights, by theory alone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.registry import MODELS, load
from dropsde.results.cells import Arrays
from dropsde.runner.baselines.ranges import as_flags
from dropsde.runner.baselines.slow_flow import NO_HEUN, in_float64
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.scenario import Cell, support


class Prediction(NamedTuple):
    variables: Arrays  # each (cell, replica, snapshot)
    flags: Arrays  # by the reason to doubt a path, each (cell, replica)


@dataclass(frozen=True)
class Predicted(Method):
    """A family of models with such a theory subclasses this. As it is, it declines every job."""

    name = "predicted"
    implements: ClassVar[tuple[str, ...]] = ()

    def objection(self, job: Job) -> str | None:
        if not self.implements:
            kind = job.cell.model.kind
            return f"no theory predicts a whole run of {kind}; the crossover analysis covers it"
        if job.origin:
            return "the theory begins at the initial weights, and not where another run ended"
        if job.cell.holds_fresh_noise:
            return NO_HEUN
        return support.beyond_theory(job.cell, *self.implements)

    def doubt(self, job: Job) -> str | None:
        return None

    def predict(self, batch: Batch) -> Prediction:
        raise NotImplementedError

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        shape = len(task.jobs), len(task.replicas)
        if objection := self.objection(task.jobs[0]):
            return {"declined": np.full(shape, objection)}
        variables, flags = self.predict(task.batch())
        reasons = np.full(shape, "")
        for reason, applies in reversed(flags.items()):
            reasons = np.where(applies, reason, reasons)
        from_settings = np.array([[self.doubt(job) or ""] for job in task.jobs])
        return variables | as_flags(np.where(from_settings != "", from_settings, reasons))


def predicted(cell: Cell) -> Job:
    theory = MODELS[cell.model.kind].prediction
    return Job(in_float64(cell), method=load(theory)() if theory else Predicted())
