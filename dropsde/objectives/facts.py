"""What theory needs to know about any objective's loss: its mean over the noise, and its minimum.

Each answer depends on whether the objective is a formula or has examples.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from dropsde.noise.stream import Purpose, Stream
from dropsde.objectives.base import Objective, main_sites, scales_units
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.formula import loss_in_float64
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import impurity_of
from dropsde.objectives.sites import Eta

# Where R has no closed form, its exact value costs a backward pass for each output.
_MOST_EXACT_OUTPUTS = 32


def averages_exactly(objective: Objective) -> bool:
    """Tell whether the mean of the loss over `noise` is L + vR, and not just to second order.

    That holds for the squared error of outputs that are linear in eta.
    """
    if not objective.cell.criterion.is_quadratic:
        return False
    if scales_units(objective):
        return True
    return isinstance(objective, ExampleObjective) and _is_linear_in_noise(objective)


@torch.no_grad()
def _is_linear_in_noise(objective: ExampleObjective) -> bool:
    """Tell whether the outputs are linear in eta, by a trial at random weights with large eta."""
    sites, model, tensor = main_sites(objective), objective.model, objective.replicas.tensor
    on_activations = all(site.place.role not in ("weights", "labels") for site in sites)
    if not (sites and on_activations and objective.sample.shape.outputs <= _MOST_EXACT_OUTPUTS):
        return False
    if model.mixes_examples or impurity_of(objective) or any(site.place.varies for site in sites):
        return False
    if not all(site.place.has_examples for site in sites):
        return False
    stream = Stream(objective.cell.seed, Purpose.PROBE)
    weights = model.initial_weights()[None] + 0.1 * tensor(stream.normal(model.size))
    rows = torch.arange(min(4, objective.sample.shape.train), device=weights.device)
    draws = [tensor(stream.normal(site.place.width, step=1 + k)) for k, site in enumerate(sites)]

    def outputs_at(size: float) -> Tensor:
        eta = [(size * draw).expand(*weights.shape[:2], 1, -1) for draw in draws]
        return next(objective.training_outputs(weights, eta, rows.expand(weights.shape[1], -1)))

    at_rest, near = outputs_at(0), outputs_at(1)
    gaps = (outputs_at(size) - at_rest - size * (near - at_rest) for size in (-30, 30))
    return all(gap.norm() < 1e-3 * (near - at_rest).norm() for gap in gaps)


def precise_loss(
    objective: Objective, weights: Tensor, eta: Eta, rows: Tensor | None, buffers: Tensors | None
) -> Tensor:
    """Return the noisy loss of `evaluate` in float64, so that differences of it keep digits."""
    if not isinstance(objective, ExampleObjective):
        return loss_in_float64(objective, weights, eta)
    return objective.precise_loss(weights, eta, rows, buffers)


def has_minimum(objective: Objective) -> bool:
    """Tell whether finite weights can fit the examples, which they cannot under hard labels."""
    return not isinstance(objective, ExampleObjective) or objective.criterion.has_minimum()


def least_loss(objective: Objective, replica: int = 0) -> float | None:
    """Return the loss at which all of a replica's examples are fitted.

    It is 0 for a population, and None for a loss that the user wrote.
    """
    if not isinstance(objective, ExampleObjective):
        return None if objective.cell.model.code else 0.0
    if objective.cell.criterion.code:
        return None
    targets, shape = objective.sample.train.take(slice(None), replica)[1], objective.output_shape
    if not targets.is_floating_point():
        targets = one_hot(targets.clamp_min(0), shape[-1]).to(objective.replicas.dtype)
    least = objective.criterion.least_losses(targets.reshape(-1, *shape))
    return None if least is None else float(least.mean())
