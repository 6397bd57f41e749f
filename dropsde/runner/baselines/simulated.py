"""The baselines that are simulated: `noiseless`, and one for each part of the noise's effect.

`averaged` trains on the mean loss, and so has the noise's penalty without its jitter. `implicit`
has the jitter without the penalty. To first order in the variance, their effects add up.
"""

from dataclasses import dataclass

from dropsde.engines.choice import GENERAL, placed_without_sde
from dropsde.engines.passes import Passes
from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, build_objective, main_sites, scales_units
from dropsde.objectives.facts import averages_exactly
from dropsde.objectives.places import UNITS, of_weights
from dropsde.runner.job import Job, Simulation
from dropsde.scenario import Cell
from dropsde.scenario.noise import Noise

# The draws that stand for the mean over a noise, where that has no closed form.
AVERAGED_DRAWS = 4


@dataclass(frozen=True)
class AveragedOverMasks(Simulation):
    """Train on the loss averaged over fresh draws of the noise, several for each of the run's."""

    name = "averaged over masks"

    def passes(self, cell: Cell) -> Passes:
        return Passes(AVERAGED_DRAWS * cell.dynamics.draws)


@dataclass(frozen=True)
class JitterOnly(Simulation):
    """Train on the clean gradient, plus a difference of noisy ones that has the run's scatter."""

    name = "jitter only"
    why_it_diverges = (
        "Without the penalty, its loss has no lower bound while a noise lasts, so a smaller step "
        "may not help. Make the noise weaker or faster."
    )

    def passes(self, cell: Cell) -> Passes:
        return Passes(cell.dynamics.draws, jitter_only=True)


def noiseless(cell: Cell) -> Job:
    """Return the job that trains the cell without any noise. R is still measured."""
    return Job(placed_without_sde(_with_only(cell.noise.silenced(), cell)))


def without_noise(cell: Cell) -> Cell:
    """Return the cell with no noise, but with the same clean loss.

    Unlike in `noiseless`, masks that are not rescaled leave their factor 1 - p behind.
    """
    quiet = noiseless(cell).cell.but(noise=cell.noise.at_its_mean(), extra_noise=cell.extra_noise)
    return quiet.with_extra_noise(lambda key, noise: None if noise.rescale else noise.at_its_mean())


def implicit(cell: Cell) -> Job:
    """Return the job that has the jitter of the cell's noises, and not their penalty."""
    if not any(noise.variance for noise in cell.noises.values()):
        return noiseless(cell)
    if not cell.is_rescaled:
        raise ScenarioError(
            "implicit needs rescaled masks, since the mean 1 - p of the others has an effect that "
            "is neither penalty nor jitter. Remove it, or rescale: false.",
            "baselines",
        )
    # No kernel takes differences of gradients.
    return Job.noisy(cell.but(engine=GENERAL)).by(JitterOnly())


def averaged(cell: Cell) -> Job:
    """Return the job that descends on the mean of the loss over the noise.

    That is L + vR under the squared loss, if the outputs are linear in eta. Elsewhere L + vR is
    only its second order, which can even get the sign of the effect wrong, so masks are sampled.
    """
    objective = build_objective(cell, [0])
    averaged_keys = [key for key in cell.noises if _moves_the_mean(key, objective)]
    if not averaged_keys:
        return noiseless(cell)
    if averaged_keys == ["noise"] and _averages_like_the_units(objective):
        objective = build_objective(cell := _on_the_units(cell), [0])
    if averaged_keys == ["noise"] and averages_exactly(objective):
        quiet = _with_only(cell.noise.as_penalty(), cell)
        # The kernels know only the units' R.
        quiet = quiet if scales_units(objective) else quiet.but(engine=GENERAL)
        return Job(placed_without_sde(quiet), cell.noise.variance)

    def fresh(key: str, noise: Noise) -> Noise | None:
        return _fresh(key, objective) if key in averaged_keys else None

    sampled = cell.but(noise=fresh("noise", cell.noise) or cell.noise.silenced())
    method, sampled = AveragedOverMasks(), sampled.with_extra_noise(fresh)
    # The engine must be one that implements several draws.
    chosen = placed_without_sde(sampled.with_dynamics(draws=method.passes(sampled).draws))
    return Job(sampled.but(engine=chosen.engine, device=chosen.device), method=method)


def _with_only(silent: Noise, cell: Cell) -> Cell:
    """Return the cell with a silent noise in place of all of its noises, and so nothing to draw."""
    return cell.but(noise=silent, extra_noise=None).with_dynamics(draws=1)


def _averages_like_the_units(objective: Objective) -> bool:
    """Tell whether the noise scales the readout's weights alone, whose R is that of the units."""
    places = [site.place.name for site in main_sites(objective) if not site.adds]
    has_units = any(place.name == UNITS for place in objective.places)
    is_alone = len(main_sites(objective)) == 1 and objective.cell.criterion.is_quadratic
    return is_alone and has_units and places == [of_weights("readout.weight")]


def _on_the_units(cell: Cell) -> Cell:
    """Move the cell's noise to the model's units."""
    return cell.but(noise=cell.noise.model_copy(update={"at": None, "acts": None}))


def _moves_the_mean(key: str, objective: Objective) -> bool:
    """Tell whether a noise changes the mean gradient, as noise on the labels may not."""
    cell = objective.cell
    if cell.noises[key].on_gradient:
        return False
    on_labels = all(site.place.role == "labels" for site in objective.sites if site.key == key)
    return cell.noises[key].variance > 0 and not (on_labels and cell.criterion.averages_label_noise)


def _fresh(key: str, objective: Objective) -> Noise:
    """Return a cell's noise as it is sampled: afresh at each step.

    Each example gets its own draw wherever that has the same mean, which lowers the scatter.
    """
    noise = objective.cell.noises[key]
    per_example = objective.cell.per_example(noise)
    if any(site.place.role == "weights" for site in objective.sites if site.key == key):
        per = "auto" if per_example else "batch"
    else:
        are_independent = objective.examples and not objective.model.mixes_examples
        per = "example" if per_example or are_independent else "batch"
    return noise.refreshed().model_copy(update={"per": per})
