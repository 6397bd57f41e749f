"""The `Objective` protocol, which is all that engines and theory see of a learning problem.

An objective works on many paths at once. A path is one replica of one cell, so most tensors here
begin with the axes (cell, replica). What only some objectives offer is in `optional.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from dropsde.noise.stream import Replicas
from dropsde.objectives.model import Model, Tensors, initial_buffers
from dropsde.objectives.places import Place, of_weights
from dropsde.objectives.sample import Sample
from dropsde.objectives.sites import Eta, Site, sites_of, split_off_gradient_noise
from dropsde.registry import DATA, MODELS, load
from dropsde.scenario import Cell
from dropsde.scenario.noise import GRADIENT


class Objective(ABC):
    """A loss L(w, eta) of weights and noise, with its gradient and its regularizer R.

    The protocol is `init`, `places`, `loss`, `gradient`, `evaluate` and `regularizer`. The other
    attributes only say what the objective was built from. The methods share these arguments:

    - `weights` is (cell, replica, parameter).
    - `eta` holds one tensor (cell, replica, example or 1, value) for each of the `sites`. Noise on
      the gradient is no part of the loss, so the caller adds it: see `split_off_gradient_noise`.
    - `rows` is a minibatch of example numbers, (replica, example). None is the whole training set.
    - `buffers` holds tensors (cell, replica, ...) by name. Left out, the initial ones are used.
    """

    # The training and test examples, or None for a loss that is not a mean over examples.
    sample: Sample | None = None

    def __init__(self, cell: Cell, model: Model) -> None:
        self.cell = cell
        self.model = model
        self.replicas = model.replicas

    def init(self, cells: int) -> tuple[Tensor, Tensors]:
        """Return new tensors of the initial weights and buffers. All cells start alike."""
        weights = self.model.initial_weights().expand(cells, -1, -1)
        weights = weights.clone(memory_format=torch.contiguous_format)
        return weights, initial_buffers(self.model, cells)

    @property
    def places(self) -> list[Place]:
        """Every place at which a noise could act."""
        tensors = self.model.layout.items()
        weights = [Place(of_weights(name), tuple(shape), "weights") for name, shape in tensors]
        return [*self.model.places, *weights, Place(GRADIENT, (self.model.size,), "gradient")]

    @abstractmethod
    def loss(self, weights: Tensor, eta: Eta = (), rows: Tensor | None = None) -> Tensor:
        """Return the loss that training descends on, as (cell, replica)."""

    @abstractmethod
    def gradient(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        variance: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensor:
        """Return the gradient of L(w, eta) + variance * R(w) in the weights, and update `buffers`.

        `variance` is (cell, 1). It may be given only where `averages_exactly` holds.
        """

    @abstractmethod
    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        """Measure the `loss` and the `noisy_loss`, each (cell, replica), in eval mode.

        A model with units also gives their `energies` (cell, replica, unit), which are their mean
        squared outputs, and the `unit_regularizer`, which is the R of a noise that scales them.
        """

    @abstractmethod
    def regularizer(
        self,
        weights: Tensor,
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
        evaluated: Tensors | None = None,
    ) -> Tensor:
        """Return R (cell, replica): half the trace of the loss's Hessian in the eta of `noise`.

        `evaluated` may hand over what `evaluate` has returned for these weights, to save a pass.
        """

    @cached_property
    def sites(self) -> list[Site]:
        """The cell's noises at their places, in the order of `eta`."""
        return sites_of(self.cell, self.places)

    @property
    def examples(self) -> int | None:
        """The number of training examples, or None if there is no sample."""
        return self.sample.shape.train if self.sample else None


def main_sites(objective: Objective) -> list[Site]:
    """Return the sites of `noise`, to which R belongs. They precede those of `extra_noise`.

    Noise on the gradient has none, and so has R = 0.
    """
    return [site for site in objective.sites if site.key == "noise" and not site.on_gradient]


def scales_units(objective: Objective) -> bool:
    """Tell whether `noise` multiplies the units and acts nowhere else, as plain dropout does."""
    return [site.scales_units for site in main_sites(objective)] == [True]


def measured_tensors(objective: Objective, weights: Tensor) -> Tensors:
    """Return the model's tensors by name, with the means of masks that are not rescaled in them.

    With these, the bare model gives the outputs that are measured. Only the `unabsorbed_sites` are
    left out.
    """
    tensors = objective.model.all_tensors(weights)
    for site in _unrescaled_sites(objective):
        for name, power in _absorbing(objective.model, site).items():
            tensors[name] = tensors[name] * site.mean_scale**power
    return tensors


def measured_weights(objective: Objective, weights: Tensor) -> Tensor:
    """Return `measured_tensors` as flat weights, for a model that trains all its tensors."""
    if objective.cell.is_rescaled:
        return weights
    return objective.model.pack(measured_tensors(objective, weights))


def unabsorbed_sites(objective: Objective) -> list[Site]:
    """Return the sites of the masks whose mean no tensor of the model can take over."""
    return [site for site in _unrescaled_sites(objective) if not _absorbing(objective.model, site)]


def _unrescaled_sites(objective: Objective) -> list[Site]:
    return [site for site in objective.sites if site.mean_scale != 1]


def _absorbing(model: Model, site: Site) -> dict[str, float]:
    if site.place.role == "weights":
        return {site.place.name.removeprefix(of_weights("")): 1}
    return model.absorbing(site.place.name)


def build_objective(
    cell: Cell, replicas: Sequence[int], device: str = "cpu", sample: Sample | None = None
) -> Objective:
    """Build a cell's objective for the replicas with these numbers. `sample` replaces its data."""
    chosen = Replicas(cell.seed, replicas, getattr(torch, cell.precision), torch.device(device))
    if cell.data and sample is None:
        sample = load(DATA[cell.data.kind].sample)(cell, chosen)
    return load(MODELS[cell.model.kind].objective)(cell, chosen, sample)


def flat_loss(
    objective: Objective, shapes: Sequence[tuple[int, int]] = ()
) -> Callable[..., Tensor]:
    """Return the loss of an objective's one path, as a function of flat weights and a flat eta.

    This is the form that the theory takes. `shapes` has each site's (masks, width), in the order
    in which eta holds them. Noise on the gradient becomes the term eta . w.
    """

    def loss(weights: Tensor, eta: Tensor | None = None) -> Tensor:
        parts = () if eta is None else eta.split([masks * width for masks, width in shapes])
        by_site = [part.reshape(1, 1, *shape) for part, shape in zip(parts, shapes, strict=False)]
        in_loss, added = split_off_gradient_noise(objective.sites, by_site)
        value = objective.loss(weights.reshape(1, 1, objective.model.size), in_loss)[0, 0]
        return value if added is None else value + (added[0, 0] * weights).sum()

    # An objective cannot set itself up under a transform of torch.func, so it is called once now.
    loss(objective.model.initial_weights()[0])
    return loss
