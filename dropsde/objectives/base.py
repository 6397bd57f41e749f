"""The interface between a learning problem and all that trains it or reasons about it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dropsde.noise.stream import Replicas
from dropsde.objectives.model import Model, Tensors
from dropsde.objectives.places import Place, of_weights
from dropsde.objectives.regularizer import NUDGE, Probes
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Eta, Site, sites_of
from dropsde.registry import DATA, MODELS, load
from dropsde.scenario import Cell
from dropsde.theory import Bound


class ShortcutError(Exception):
    """A faster way through an objective gave other numbers. Built again, it will not take it."""


class Objective(ABC):
    """The loss, its gradient and the regularizer R, for many paths at once.

    Weights are (cell, replica, parameter), and losses are (cell, replica). `rows` is a minibatch
    of example numbers as (replica, example), or None for the whole training set. Where `buffers`
    is left out, the initial ones stand in.
    """

    # None for a loss that is not a mean over examples.
    sample: Sample | None = None
    # Why the loss lacks the three derivatives that the slow flow needs, if it does.
    roughness: str | None = None

    def __init__(self, cell: Cell, model: Model) -> None:
        self.cell = cell
        self.model = model
        self.replicas = model.replicas

    @abstractmethod
    def loss(self, weights: Tensor, eta: Eta = (), rows: Tensor | None = None) -> Tensor:
        """Return the loss that training descends on."""

    @abstractmethod
    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        """Return the gradient of L(w, eta) + variance * R(w), and update `buffers`.

        `variance` is (cell, 1), and is given only where `averages_exactly` holds.
        """

    @abstractmethod
    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        """Measure the `loss` and the `noisy_loss`, as a trained model would be evaluated.

        A model with units also gives their `energies`, which are their mean squared outputs, and
        the `unit_regularizer`, which is the R of a noise that scales them.
        """

    @contextmanager
    def at_step(self, step: int, is_repeat: bool) -> Iterator[None]:
        """Within this, a gradient is that of a step of training, and not one that examines a run.

        `is_repeat` says that the step has asked for a gradient before.
        """
        yield

    def skipped(self, weights: Tensor) -> Tensor | None:
        """Return which tensors got no gradient in the last step, as (cell, replica, tensor)."""
        return None

    def refuse_what_cannot_be_run(self) -> None:
        """Raise a `ScenarioError` for settings that this objective could not train rightly."""
        return

    @property
    def remark(self) -> str:
        """What the plan should tell the user about how the model is run."""
        return ""

    def held_out(self, weights: Tensor, buffers: Tensors | None = None) -> Tensors:
        """Measure the `loss` on what was not trained on, if there is any such thing."""
        return {}

    def descend(self, weights: Tensor, step_size: Tensor, *conditions: Any) -> None:
        """Take one step along `gradient` in place. `step_size` is (cell, 1, 1)."""
        weights.addcmul_(step_size, self.gradient(weights, *conditions), value=-1)

    def regularizer(
        self,
        weights: Tensor,
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
        evaluated: Tensors | None = None,
    ) -> Tensor:
        """Return R: half the trace of the loss's second derivative in the eta of `noise`."""
        if self.scales_units:
            evaluated = evaluated or self.evaluate(weights, (), rows, buffers)
            if "unit_regularizer" in evaluated:
                return evaluated["unit_regularizer"]
        probes = self._probes if rows is None else Probes(self, rows)
        return probes.estimate(weights, buffers)

    def precise_loss(
        self, weights: Tensor, eta: Eta, rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        """Return the noisy loss of `evaluate` in float64, for taking differences."""
        return self.loss(
            weights.double(), [each if each is None else each.double() for each in eta]
        )

    def curvature_along(
        self, weights: Tensor, eta: list[Tensor], rows: Tensor | None, buffers: Tensors | None
    ) -> Tensor:
        """Return half the second derivative of `precise_loss` along `eta`, from a difference."""
        ahead, here, behind = (
            self.precise_loss(weights, [k * NUDGE * each for each in eta], rows, buffers)
            for k in (1, 0, -1)
        )
        return (ahead + behind - 2 * here) / (2 * NUDGE**2)

    def closed_form_optimum(
        self, weights: Tensor, variance: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the least L + vR, and the relative distance of each path's function from it."""
        return None

    def fitted_by(self, weights: Tensor, most_examples: int) -> "Objective":
        """Return the objective whose targets are the outputs of one path's weights.

        Its Hessian there is this one's Gauss-Newton matrix. A loss without outputs stays as it is.
        """
        return self

    def least_loss(self, replica: int = 0) -> float | None:
        """Return the loss at which all of a replica's examples are fitted, if that is known."""
        return 0.0

    def bounds(self, measured: dict[str, Any]) -> list[Bound]:
        """Return the generalization bounds that apply to one path's final measurements."""
        return []

    @property
    def examples(self) -> int | None:
        """The number of training examples, or None if the loss is no mean over examples."""
        return self.sample.shape.train if self.sample else None

    @property
    def has_minimum(self) -> bool:
        """Whether finite weights can fit the examples, which they cannot under hard labels."""
        return True

    @property
    def places(self) -> list[Place]:
        tensors = self.model.layout.items()
        weights = [Place(of_weights(name), tuple(shape), "weights") for name, shape in tensors]
        return self.model.places + weights

    @cached_property
    def sites(self) -> list[Site]:
        return sites_of(self.cell, self.places)

    @property
    def own_sites(self) -> list[Site]:
        """The sites of `noise`, to which R belongs. They come first among the sites."""
        return [site for site in self.sites if site.key == "noise"]

    @property
    def scales_units(self) -> bool:
        return [site.scales_units for site in self.own_sites] == [True]

    @property
    def averages_exactly(self) -> bool:
        """Whether the mean of the loss over `noise` is L + vR, and not just to second order."""
        return self.scales_units and self.cell.criterion.is_quadratic

    @cached_property
    def extents(self) -> dict[str, int]:
        """The length of each dimension that the measurements name."""
        kept = {"parameter": self.model.size} if self.cell.record.weights else {}
        return self.model.extents | kept

    @property
    def working_values(self) -> int:
        """Roughly how many numbers one path needs for a step or a measurement."""
        return 8 * self.model.size

    def initial_buffers(self, cells: int) -> Tensors:
        return {
            name: each.expand(cells, *each.shape).clone(memory_format=torch.contiguous_format)
            for name, each in self.model.initial_buffers().items()
        }

    @cached_property
    def _probes(self) -> Probes:
        return Probes(self)


def build_objective(
    cell: Cell, replicas: Sequence[int], device: str = "cpu", sample: Sample | None = None
) -> Objective:
    """Build a cell's objective for some replicas. `sample` replaces the cell's data."""
    some = Replicas(cell.seed, replicas, getattr(torch, cell.precision), torch.device(device))
    if cell.data and sample is None:
        sample = load(DATA[cell.data.kind].sample)(cell, some)
    return load(MODELS[cell.model.kind].objective)(cell, some, sample)
