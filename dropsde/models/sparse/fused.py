"""The fused CPU kernel of sparse regression, with the inputs along the vector lanes."""

from typing import NamedTuple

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
    """What stays fixed during a run."""

    inputs: np.ndarray  # (replica, example, padded input)
    labels: np.ndarray  # (replica, example)
    mean_squares: np.ndarray  # (replica, padded input): each input's mean square over the examples
    on_labels: bool  # whether the noise is on the labels, and not on the units
    draws: int  # the number of draws of the noise, over which the loss is averaged


class Workspace(NamedTuple):
    """One thread's working memory."""

    gains: np.ndarray  # (padded input): 1 + eta
    coefficients: np.ndarray  # (padded input): (1 + eta) v^2
    residuals: np.ndarray  # (example)


@inline
def _gradient(
    problem: Problem,
    work: Workspace,
    steps: Steps,
    at: tuple[int, ...],
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    """Overwrite `out` (padded input) with the gradient of L + variance * R on the whole sample.

    With the residual r = sum_j (1 + eta_j) v_j^2 x_j - y, the gradient in v_j is

        4 v_j ((1 + eta_j) mean(r x_j) + variance v_j^2 mean(x_j^2)).

    Noise on the labels is added to y, and leaves the factors 1 + eta_j at 1.
    """
    (cell, replica, _, noise_step), (gains, coefficients, residuals) = at, work
    inputs, eta = problem.inputs[replica], steps.eta[cell, replica, noise_step]
    (count, length), masks = inputs.shape, len(eta) // problem.draws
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
    for i in range(0, length, WIDE):
        v = load_wide(weights, i)
        store(coefficients, i, v * v * load_wide(gains, i))
    operands = (inputs, 0, length, WIDE), (coefficients, 0, 0, WIDE)
    add_inner_products((residuals, 0, 1), *operands, (count, 1, length // WIDE))
    multiply(
        (out, 0, 0), (residuals, 0, 0, 1), (inputs, 0, WIDE, length), (1, length // WIDE, count)
    )
    for i in range(0, length, WIDE):
        v, gradient = load_wide(weights, i), load_wide(out, i) * load_wide(gains, i) * (1 / count)
        if steps.is_averaged:
            gradient += (
                v * v * load_wide(problem.mean_squares, (replica, i)) * steps.variances[cell]
            )
        store(out, i, 4 * v * gradient)


class FusedSparse(LoopKernel):
    """The engine that runs sparse regression on that kernel."""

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
        self.problem = Problem(
            inputs, labels, np.square(inputs).mean(1), on_labels, batch.passes.draws
        )
        self.template, self.slots = np.zeros(inputs.shape[2], dtype), np.arange(width)

    @classmethod
    def implemented_for(cls, cell: Cell) -> tuple[str, ...]:
        return (*cls.implements, "dynamics.draws") if cell.noise.at == LABELS else cls.implements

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
