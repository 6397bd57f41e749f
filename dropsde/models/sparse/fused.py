"""Sparse regression on its CPU kernel, with the inputs along the vector lanes."""

from typing import Any, NamedTuple

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.engines.compiled import RULES, LoopKernel
from dropsde.engines.step_loop import Steps, step_loop
from dropsde.objectives.places import LABELS
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned, inline
from dropsde.simd.matrices import add_inner_products, multiply
from dropsde.simd.vector import LANES, WIDE, load, load_wide, padded, store


class Problem(NamedTuple):
    inputs: np.ndarray  # (replica, example, padded input)
    labels: np.ndarray  # (replica, example)
    mean_squares: np.ndarray  # (replica, padded input)
    on_labels: bool  # whether the noise is there, or on the units
    draws: int


class Workspace(NamedTuple):
    gains: np.ndarray  # (padded input)
    coefficients: np.ndarray  # the same
    residuals: np.ndarray  # (example)


@inline
def _gradient(
    problem: Problem, work: Workspace, steps: Steps, at: Any, weights: Any, out: Any
) -> None:
    (cell, replica, _, step), (gains, coefficients, residuals) = at, work
    inputs, eta = problem.inputs[replica], steps.eta[cell, replica, step]
    (count, row), masks = inputs.shape, len(eta) // problem.draws
    for example in range(count):
        residuals[example] = -problem.labels[replica, example]
    if problem.on_labels:
        # The loss is quadratic, so its mean over the draws has the gradient of their mean label.
        for draw in range(problem.draws):
            for example in range(count):
                noise = eta[draw * masks + min(example, masks - 1), 0]
                residuals[example] -= noise * (1 / problem.draws)
    else:
        for i in range(0, eta.shape[1], LANES):
            store(gains, i, 1 + load(eta, (0, i)))
    for i in range(0, row, WIDE):
        v = load_wide(weights, i)
        store(coefficients, i, v * v * load_wide(gains, i))
    factors = (inputs, 0, row, WIDE), (coefficients, 0, 0, WIDE)
    add_inner_products((residuals, 0, 1), *factors, (count, 1, row // WIDE))
    multiply((out, 0, 0), (residuals, 0, 0, 1), (inputs, 0, WIDE, row), (1, row // WIDE, count))
    for i in range(0, row, WIDE):
        v, pull = load_wide(weights, i), load_wide(out, i) * load_wide(gains, i) * (1 / count)
        if steps.is_averaged:
            pull += v * v * load_wide(problem.mean_squares, (replica, i)) * steps.variances[cell]
        store(out, i, 4 * v * pull)


class FusedSparse(LoopKernel):
    implements = (
        support.PLAIN_STEPS,
        support.STEP_SCHEDULE,
        support.WINDOW,
        RULES,
        "noise.at=units noise.at=labels noise.per",
        "model.kind model.width model.support model.samples model.init",
    )
    kernel = staticmethod(step_loop(_gradient))

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        train, width, dtype = batch.objective.sample.train, batch.model.width, batch.cell.precision
        inputs = aligned((*train.inputs.shape[:2], padded(width, WIDE)), dtype)
        inputs[..., :width] = train.inputs.numpy()
        labels, on_labels = train.targets[..., 0].numpy().copy(), batch.cell.noise.at == LABELS
        self.problem = Problem(inputs, labels, np.square(inputs).mean(1), on_labels, batch.draws)
        self.template, self.slots = np.zeros(inputs.shape[2], dtype), np.arange(width)

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if cell.noise.at != LABELS and cell.per_example(cell.noise):
            return "on the units, it does not implement this noise.per"
        return super().declines(cell)

    def workspace(self) -> Workspace:
        _, count, row = self.problem.inputs.shape
        work = Workspace(*(aligned((n,), self.template.dtype) for n in (row, row, count)))
        work.gains[:] = 1
        return work
