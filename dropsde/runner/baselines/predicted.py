"""The baseline `predicted`: the whole run from its initial weights, by theory alone."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.registry import MODELS, load
from dropsde.results.cells import Arrays
from dropsde.runner.baselines.theories import NO_HEUN, as_flags, in_float64
from dropsde.runner.job import Job, Method, Simulate, Task
from dropsde.scenario import Cell, support


class Prediction(NamedTuple):
    """What a theory predicts for a batch.

    Each of the `variables` is (cell, replica, snapshot). `flags` maps each reason to doubt a path
    to where it applies, as (cell, replica).
    """

    variables: Arrays
    flags: Arrays


@dataclass(frozen=True)
class Predicted(Method):
    """The method of a theory that predicts a whole run.

    A model family with such a theory subclasses this, declares the settings that it `implements`,
    and writes `predict`. This class itself declines every job.
    """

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

    def predict(self, batch: Batch) -> Prediction:
        """Integrate the theory for each path of the batch."""
        raise NotImplementedError

    def run(self, task: Task, simulate: Simulate) -> Arrays:
        shape = len(task.jobs), len(task.replicas)
        if objection := self.objection(task.jobs[0]):
            return {"declined": np.full(shape, objection)}
        variables, flags = self.predict(task.batch())
        # A path gets the first reason that applies, and one from the settings comes before all.
        reasons = np.full(shape, "")
        for reason, applies in reversed(flags.items()):
            reasons = np.where(applies, reason, reasons)
        from_settings = np.array([[self.doubt(job) or ""] for job in task.jobs])
        return variables | as_flags(np.where(from_settings != "", from_settings, reasons))


def predicted(cell: Cell) -> Job:
    """Return the job that predicts the cell by its model family's theory."""
    theory = MODELS[cell.model.kind].prediction
    return Job(in_float64(cell), method=load(theory)() if theory else Predicted())
