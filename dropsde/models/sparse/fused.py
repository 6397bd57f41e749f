"""The fused CPU kernel of sparse regression, with the inputs along the vector lanes."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dropsde.engines.batch import Batch
from dropsde.engines.compiled import RULES, LoopKernel
from dropsde.engines.step_loop import Steps, step_loop
from dropsde.noise.cpu_paths import MaskSource
from dropsde.noise.laws import GaussianProcess
from dropsde.noise.philox import GROUP, fill_first_lanes, in_groups, words_to_normals
from dropsde.noise.sampler import NoiseSampler
from dropsde.objectives.places import LABELS
from dropsde.scenario import Cell, support
from dropsde.simd.kernel import aligned, inline
from dropsde.simd.matrices import add_inner_column, multiply_row
from dropsde.simd.vector import LANES, WIDE, load, load_wide, padded, store


class Problem(NamedTuple):
    """What stays fixed during a run."""

    inputs: np.ndarray  # (replica, example, padded input)
    labels: np.ndarray  # (replica, padded example)
    mean_squares: np.ndarray  # (replica, padded input): each input's mean square over the examples
    on_labels: bool  # whether the noise is on the labels, and not on the units
    draws: int  # the number of draws of the noise, over which the loss is averaged
    source: MaskSource
    draws_noise: bool  # whether the kernel draws the labels' noise, or reads the block of eta


class Workspace(NamedTuple):
    """One thread's working memory."""

    gains: np.ndarray  # (padded input): 1 + eta
    coefficients: np.ndarray  # (padded input): (1 + eta) v^2
    residuals: np.ndarray  # (padded example)
    label_noise: np.ndarray  # (padded example): one draw of one cell's
    normals: np.ndarray  # (draw, padded example): the standard normals behind it
    # The same step's random numbers in the order of `fill_first_lanes`.
    fresh_words: np.ndarray
    fresh_normals: np.ndarray


@inline
def _prepare(problem: Problem, work: Workspace, steps: Steps, replica: int, step: int) -> None:
    """Draw the normals of a step's label noise, which the cells of a replica share."""
    if not (problem.draws_noise and steps.is_noisy):
        return
    source, count = problem.source, problem.inputs.shape[1]
    address = source.seed, source.purpose, source.replicas[replica], steps.first + step
    fill_first_lanes(work.fresh_words, *address)
    words_to_normals(work.fresh_words, work.fresh_normals)
    for draw in range(problem.draws):
        for example in range(count):
            mask = draw * count + example
            position = (mask & -GROUP) + (mask & 3) * LANES + (mask & GROUP - 1) // 4
            work.normals[draw, example] = work.fresh_normals[np.uint64(position)]


@inline
def _subtract_label_noise(problem: Problem, work: Workspace, eta: np.ndarray, sigma: float) -> None:
    """Take the labels' noise off the residuals. Drawn or read from `eta`, it has the same bits.

    The loss is quadratic, so its mean over the draws has the gradient of their mean label.
    """
    residuals, noise, masks = work.residuals, work.label_noise, len(eta) // problem.draws
    for draw in range(problem.draws):
        if problem.draws_noise:
            for i in range(0, len(noise), WIDE):
                store(noise, i, load_wide(work.normals, (draw, i)) * sigma)
        else:
            for example in range(problem.inputs.shape[1]):
                noise[example] = eta[np.uint64(draw * masks + min(example, masks - 1)), 0]
        for i in range(0, len(noise), WIDE):
            store(residuals, i, load_wide(residuals, i) - load_wide(noise, i) * (1 / problem.draws))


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
    (cell, replica, step, noise_step), (gains, coefficients, residuals) = at, work[:3]
    inputs, eta = problem.inputs[replica], steps.eta[cell, replica, noise_step]
    count, length = inputs.shape
    for i in range(0, len(residuals), WIDE):
        store(residuals, i, 0 - load_wide(problem.labels, (replica, i)))
    if problem.on_labels and steps.is_noisy:
        _subtract_label_noise(problem, work, eta, steps.masks[step, 1, cell])
    elif not problem.on_labels:
        for i in range(0, eta.shape[1], LANES):
            store(gains, i, 1 + load(eta, (0, i)))
    for i in range(0, length, WIDE):
        v = load_wide(weights, i)
        store(coefficients, i, v * v * load_wide(gains, i))
    operands = (inputs, 0, length, WIDE), (coefficients, 0, 0, WIDE)
    add_inner_column((residuals, 0, 1), *operands, (count, 1, length // WIDE))
    multiply_row(
        (out, 0, 0), (residuals, 0, 0, 1), (inputs, 0, WIDE, length), (1, length // WIDE, count)
    )
    variance = steps.variances[step, cell]
    for i in range(0, length, WIDE):
        v, gradient = load_wide(weights, i), load_wide(out, i) * load_wide(gains, i) * (1 / count)
        if steps.is_averaged:
            gradient += v * v * load_wide(problem.mean_squares, (replica, i)) * variance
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
    kernel = staticmethod(step_loop(_gradient, _prepare))

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        assert batch.objective.sample
        train, width, dtype = batch.objective.sample.train, batch.model.width, batch.cell.precision
        inputs = aligned((*train.inputs.shape[:2], padded(width, WIDE)), dtype)
        inputs[..., :width] = train.inputs.numpy()
        labels = aligned((len(inputs), padded(inputs.shape[1], WIDE)), dtype)
        labels[:, : inputs.shape[1]] = train.targets[..., 0].numpy()
        self.problem = Problem(
            inputs,
            labels,
            np.square(inputs).mean(1),
            batch.cell.noise.at == LABELS,
            batch.passes.draws,
            batch.samplers[0].mask_source(),
            self.makes_masks,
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

    @cached_property
    def makes_masks(self) -> bool:
        """Whether the batch has plain, fresh Gaussian noise on each label, which the kernel draws.

        A block of eta would pad each label's value to a whole vector. Other noise comes that way.
        """
        (sampler,), (site,) = self.batch.samplers, self.batch.objective.sites
        return (
            type(sampler) is NoiseSampler
            and sampler.process_type is GaussianProcess
            and site.per_example
            and not sampler.correlated
            and not any(cell.noise.schedules for cell in self.batch.cells)
        )

    def workspace(self) -> Workspace:
        _, count, row = self.problem.inputs.shape
        examples, draws, dtype = padded(count, WIDE), self.problem.draws, self.template.dtype
        fresh = (in_groups(draws * count),)
        work = Workspace(
            gains=aligned((row,), dtype),
            coefficients=aligned((row,), dtype),
            residuals=aligned((examples,), dtype),
            label_noise=aligned((examples,), dtype),
            normals=aligned((draws, examples), dtype),
            fresh_words=aligned(fresh, np.int32),
            fresh_normals=aligned(fresh, dtype),
        )
        work.gains[:] = 1
        return work
