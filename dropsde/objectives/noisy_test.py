"""Testing with the noise on: under the mask of the moment, or averaged over fresh draws.

Only noise inside the model takes part. The test's labels stay clean, and noise on the gradient
has no place in a forward pass. Where no noise acts, as in a baseline, both ways give the test loss.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, measured_tensors
from dropsde.objectives.examples import ExampleObjective, SampledObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.pieces import Piece
from dropsde.objectives.places import of_weights
from dropsde.objectives.sites import Eta, Site
from dropsde.scenario.measurements import SAMPLED_DRAWS


def inside_the_model(objective: Objective, eta: Eta) -> Eta:
    """Return the noise that a test meets, or () if there is none."""
    pairs = zip(objective.sites, eta, strict=False)
    inside = [values if _is_inside(site) else None for site, values in pairs]
    return inside if any(values is not None for values in inside) else ()


def masked_loss(objective: ExampleObjective, weights: Tensor, eta: Eta, buffers: Tensors) -> Tensor:
    """Return the test loss (cell, replica) under noise that all examples share."""
    if isinstance(objective, SampledObjective):
        return _population_loss(objective, weights, eta)

    def measure(piece: Piece) -> Tensors:
        return {"loss": objective.mean_loss(piece, *objective.eval_outputs(piece))}

    return objective.eval_pieces(weights, eta, buffers, held_out=True).mean(measure)["loss"]


def sampled_scores(
    objective: ExampleObjective, weights: Tensor, draws: Eta, buffers: Tensors
) -> tuple[Tensor, Tensor]:
    """Return the test loss of the mean prediction, and the predictions' root mean variance.

    `draws` has (cell, replica, draw, value) for each site, and all examples share each draw. A
    prediction is what the criterion makes of the outputs, which for classes is their probabilities.
    The variance over the draws is unbiased, and is averaged over the examples and the outputs.
    """
    if isinstance(objective, SampledObjective):
        return _sampled_on_population(objective, weights, draws)
    criterion = objective.criterion

    def measure(piece: Piece) -> Tensors:
        # Welford's running mean and sum of squares, so that one prediction is held at a time.
        mean = squares = weights.new_zeros(())
        for count in range(1, SAMPLED_DRAWS + 1):
            eta = [None if values is None else values[:, :, count - 1 : count] for values in draws]
            outputs, targets = objective.eval_outputs(piece._replace(eta=eta))
            deviation = criterion.predictions(outputs.double()) - mean
            mean, squares = mean + deviation / count, squares + deviation**2 * (1 - 1 / count)
        loss = objective.mean_loss(piece, criterion.outputs_for(mean).to(outputs.dtype), targets)
        by_example = squares.mean(-1) if objective.output_shape else squares
        return {"loss": loss, "variance": piece.mean(by_example) / (SAMPLED_DRAWS - 1)}

    scores = objective.eval_pieces(weights, (), buffers, held_out=True).mean(measure)
    return scores["loss"], scores["variance"].sqrt()


def _population_loss(objective: SampledObjective, weights: Tensor, eta: Eta) -> Tensor:
    """Return a population's loss under noise that scales the units or acts on the weights."""
    tensors, on_units = measured_tensors(objective, weights), None
    for site, values in zip(objective.sites, eta, strict=False):
        if values is not None and site.scales_units:
            on_units = values if on_units is None else on_units + values + on_units * values
        elif values is not None:
            # The mean of a mask that is not rescaled is in the tensors already.
            name = site.place.name.removeprefix(of_weights(""))
            tensors[name] = replace(site, mean_scale=1).apply(tensors[name], values)
    return objective.population.exact_loss(tensors, on_units) + objective.label_variance


def _sampled_on_population(
    objective: SampledObjective, weights: Tensor, draws: Eta
) -> tuple[Tensor, Tensor]:
    """Do the same for a population's squared loss, under noise that scales the units.

    The outputs are linear in the units' gains, so the mean prediction is that of the mean gains.
    The draws' mean loss exceeds its loss by the variance of the predictions.
    """
    acting = {site: values for site, values in enumerate(draws) if values is not None}
    gains = torch.stack([1 + values.double() for values in acting.values()]).prod(0)

    def loss(gain: Tensor) -> Tensor:
        eta = [None] * min(acting) + [gain - 1]
        return _population_loss(objective, weights.double(), eta)

    of_mean = loss(gains.mean(2, keepdim=True))
    excess = torch.stack([loss(gain) - of_mean for gain in gains.split(1, 2)]).sum(0)
    return of_mean, (excess / (SAMPLED_DRAWS - 1)).clamp_min(0).sqrt()


def values_of_draws(objective: Objective) -> int:
    """Return how many numbers one path's fresh draws hold while they are made."""
    return 2 * SAMPLED_DRAWS * sum(site.place.width for site in objective.sites)


def check_noisy_test(word: str, objectives: Iterable[Objective]) -> None:
    """Raise a `ScenarioError` unless `masked` or `sampled` makes sense for these cells' runs.

    A cell without noise in its model is welcome beside others, as the one to compare them with.
    """
    has_noise = False
    for objective in objectives:
        sites = _acting_sites(objective)
        if objection := _objection(word, objective, sites):
            raise ScenarioError(f"{word} {objection}", "record.also")
        has_noise |= bool(sites)
    if not has_noise:
        problem = f"{word} needs noise inside the model, and this scenario has none there."
        raise ScenarioError(f"{problem} Remove it.", "record.also")


def _objection(word: str, objective: Objective, sites: Sequence[Site]) -> str | None:
    """Say why one cell cannot be tested in this way, in words that follow the way's name."""
    if not objective.sample:
        remedy = "Remove it" if objective.cell.model.code else "Set model.samples, or remove it"
        return f"needs a test loss, and this loss has no examples to hold out. {remedy}."
    if objective.cell.is_online:
        problem = "needs a test loss, and online SGD has only the population's `noisy_loss`."
        return f"{problem} Set model.samples, or remove it."
    on_population = isinstance(objective, SampledObjective)
    if not (on_population or objective.sample.shape.test):
        return "needs a test set. Raise data.test_fraction, or remove it."
    for site in sites:
        if word == "masked" and site.per_example:
            remedy = f"Set {site.key}.per: batch, or use sampled."
            return f"needs one mask for all examples, and here each has its own. {remedy}"
        on_weights = word == "masked" and site.place.role == "weights"
        if on_population and not (site.scales_units or on_weights):
            covered = "scales the units" + (", or acts on weights" if word == "masked" else "")
            problem = f"needs the population's loss under the {site.name}"
            return f"{problem}, which is known only for noise that {covered}. Remove it."
    return None


def _acting_sites(objective: Objective) -> list[Site]:
    noises = objective.cell.noises
    return [site for site in objective.sites if _is_inside(site) and not noises[site.key].is_none]


def _is_inside(site: Site) -> bool:
    return site.place.role != "labels" and not site.on_gradient
