"""Sites, which are a cell's noises at their places, and the forward pass that they act in.

`sites_of` turns the words of each noise's `at` into sites. A model then calls a `Pass` at each of
its places, which applies the sites' eta.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, repeat

from torch import Tensor

from dropsde.errors import ScenarioError, suggest
from dropsde.noise.process import Process
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import SITES, Replicas
from dropsde.objectives.places import UNITS, Place, dropout, of_dropout, of_weights
from dropsde.registry import PLACES
from dropsde.scenario import Cell
from dropsde.scenario.cell import completed
from dropsde.scenario.noise import DROPOUT, GRADIENT, Noise

# The noise of one step, site by site, each as (cell, replica, example or 1, value). None is no
# noise at that site, and so is an entry that is left off the end.
Eta = Sequence[Tensor | None]


@dataclass(frozen=True)
class Site:
    """One noise at one place. `number` is its address in the random stream."""

    key: str  # of the noise in the scenario
    place: Place
    number: int
    adds: bool
    per_example: bool
    # Whether a value stays with its example from batch to batch, and not with a position.
    follows_examples: bool
    # A relative noise's variance counts in units of this, and its eta in units of the root.
    unit_variance: float = 1.0
    # A mask that is not rescaled is this times 1 + eta. The factor stays when the noise is off.
    mean_scale: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.key} at {self.place.name}"

    @property
    def scales_units(self) -> bool:
        """Whether it multiplies the units, as plain dropout does."""
        return self.place.name == UNITS and not self.adds

    @property
    def on_gradient(self) -> bool:
        """Whether it is added to the gradient, and takes no part in the forward pass."""
        return self.place.role == GRADIENT

    def sampler(
        self, processes: Sequence[Process], dt: float, replicas: Replicas, masks: int = 1
    ) -> NoiseSampler:
        """Return the sampler that draws this site's eta for several cells."""
        width = self.place.width
        return NoiseSampler(
            processes,
            dt,
            replicas,
            width,
            masks,
            self.number,
            self.unit_variance,
        )

    def apply(self, values: Tensor, eta: Tensor | None) -> Tensor:
        """Return `values` with the noise eta (..., example or 1, value): scaled by 1 + eta, or
        added to.
        """
        if self.mean_scale != 1:
            values = self.mean_scale * values
        if eta is None:
            return values
        if self.place.role == "weights":
            eta = eta[..., 0, :]
        if len(self.place.shape) != 1:
            eta = eta.reshape(eta.shape[:-1] + self.place.shape)
        return values + eta if self.adds else values * (1 + eta)


class Pass:
    """The noise of one forward pass. A model calls it at each place, and goes on with the result.

    `paths` is the (cell, replica) of the one path that is run, or () for all paths at once.
    A site without eta still applies its `mean_scale`, so a clean pass needs the sites too.
    """

    def __init__(
        self, sites: Sequence[Site], eta: Eta, paths: tuple[int, ...] = (), training: bool = True
    ) -> None:
        self.training, self.paths = training, paths
        # The units as the model gave them, before any site.
        self.bare_units: Tensor | None = None
        # By place, the sites that change anything, each with its eta if it has any.
        self.noise: dict[str, list[tuple[Site, Tensor | None]]] = {}
        for site, values in zip(sites, chain(eta, repeat(None)), strict=False):
            if values is not None and not site.on_gradient:
                self.noise.setdefault(site.place.name, []).append((site, of_paths(values, paths)))
            elif site.mean_scale != 1:
                self.noise.setdefault(site.place.name, []).append((site, None))

    @property
    def units(self) -> Tensor | None:
        """The units at eta = 0, from which R has a closed form."""
        scale = mean_scale_at((site for site, _ in self.noise.get(UNITS, ())), UNITS)
        return self.bare_units if scale == 1 or self.bare_units is None else scale * self.bare_units

    def __call__(self, place: str, values: Tensor) -> Tensor:
        if place == UNITS:
            self.bare_units = values
        for site, eta in self.noise.get(place, ()):
            values = site.apply(values, eta)
        return values


def mean_scale_at(sites: Iterable[Site], *places: str) -> float:
    """Return the constant factor that masks of zeros and ones leave at these places."""
    return math.prod(site.mean_scale for site in sites if site.place.name in places)


def split_off_gradient_noise(sites: Sequence[Site], eta: Eta) -> tuple[Eta, Tensor | None]:
    """Return the eta that acts in the loss, and the sum of that which is added to the gradient.

    The sum is (cell, replica, parameter), or None if there is no such noise.
    """
    in_loss, added = list(eta), None
    for position, (site, values) in enumerate(zip(sites, eta, strict=False)):
        if site.on_gradient and values is not None:
            in_loss[position] = None
            added = values[:, :, 0] if added is None else added + values[:, :, 0]
    return in_loss, added


def of_paths(tensor: Tensor, paths: tuple[int, ...]) -> Tensor:
    """Index a tensor by a cell and a replica. No index means all paths, and costs no time."""
    return tensor[paths] if paths else tensor


def sites_of(cell: Cell, offered: list[Place]) -> list[Site]:
    """Return the sites of all of a cell's noises, those of `noise` first."""
    sites: list[Site] = []
    for key, noise in cell.noises.items():
        noise = completed(noise, cell.model)
        for place in _places_of(key, noise, cell.model.default_place, offered):
            on_labels = place.role == "labels"
            if place.role == "weights" and noise.per == "example":
                problem = "all examples of a batch share the weights. Use per: batch."
                raise ScenarioError(problem, f"{key}.per")
            per_example = noise.per != "batch" if on_labels else cell.per_example(noise)
            per_example &= not place.is_shared and not noise.is_none
            number = _number(key, place, {site.number for site in sites})
            adds = noise.acts == "add" if noise.acts else on_labels or noise.on_gradient
            follows_examples = on_labels and per_example and noise.correlated
            if follows_examples and cell.is_online:
                problem = "a fresh example is seen once, so its own noise can have no memory."
                raise ScenarioError(f"{problem} Use per: batch, or a fresh noise.", f"{key}.per")
            if not (noise.rescale or noise.is_none):
                _check_unrescaled(key, place, adds)
            if place.role == "dropout":
                place = _as_masked(place, noise, per_example, key)
            unit = place.p / (1 - place.p) if noise.relative else 1.0
            sites.append(
                Site(
                    key, place, number, adds, per_example, follows_examples, unit, noise.mean_scale
                )
            )
    return sites


def _check_unrescaled(key: str, place: Place, adds: bool) -> None:
    """Refuse a mask of zeros and ones at a place where its mean would have no meaning."""
    if place.role == "dropout":
        problem = "a module's dropouts always rescale, as torch's do. Remove it, or name submodules"
        raise ScenarioError(f"{problem} in {key}.at.", f"{key}.rescale")
    if adds or place.role == "labels":
        problem = "is only for a mask that scales the model's inputs, layers or weights. Remove it."
        raise ScenarioError(problem, f"{key}.rescale")


def _as_masked(place: Place, noise: Noise, per_example: bool, key: str) -> Place:
    """Return a dropout's place with the shape of the noise's mask, if it can have such a mask."""
    acts = not noise.is_none
    if place.varies and acts and (per_example or noise.mask != "unit"):
        problem = f"{place.name} does not grow in step with the batch, so its entries have no"
        remedy = "fixed number. Use per: batch, or name the other dropouts by their paths."
        raise ScenarioError(f"{problem} {remedy}", f"{key}.at")
    if noise.mask != "unit":
        return replace(place, shape=place.entries, by_entry=True)
    if place.width == 1 < math.prod(place.entries) and acts and place.unit != "head":
        problem = f"{place.name} has one {place.unit}, so a mask would drop all or nothing."
        remedy = "Use mask: entry, or choose the axis with a dropsde.NoiseLayer and its dim."
        raise ScenarioError(f"{problem} {remedy}", f"{key}.at")
    return place


def words_for(offered: list[Place]) -> dict[str, list[Place]]:
    """Return every word that `noise.at` may be, with the places that it stands for."""
    words = {word: places for word, pick in PLACES.items() if (places := pick(offered))}
    layers = (place for place in _layers(offered) if not place.objection)
    return words | {place.name: [place] for place in layers if place.name not in words}


def _places_of(key: str, noise: Noise, default: str, offered: list[Place]) -> list[Place]:
    """Return the places that a noise names, and refuse those at which it cannot act."""
    named: list[Place] = []
    for word in noise.words or [default]:
        places = _dropouts(word, noise, offered) or _others(word, offered)
        if not places and (noise.at or not noise.is_none):
            raise ScenarioError(_no_place(word, noise, offered), f"{key}.at")
        for place in places:
            if place.objection:
                raise ScenarioError(f"{place.name} {place.objection}", f"{key}.at")
        named += places
    others = [place for place in named if place.role != "dropout"]
    if noise.relative:
        return _with_own_variance(key, noise, named, others)
    if noise.mask != "auto" and others == named and DROPOUT not in (noise.words or [DROPOUT]):
        problem = "is only for a module's dropouts. Name them as dropout:PATH, or remove it."
        raise ScenarioError(problem, f"{key}.mask")
    return list(dict.fromkeys(named))


def _with_own_variance(
    key: str, noise: Noise, named: list[Place], others: list[Place]
) -> list[Place]:
    """Return the places of a relative noise, which must be dropouts with a p of their own."""
    places = [place for place in dict.fromkeys(named) if place.p]
    if others or not (places or noise.is_none):
        reason = f"{others[0].name} is no dropout" if others else "the dropouts all have p = 0"
        if noise.strength is None:
            raise ScenarioError(f"is missing, and {reason}. Add it.", f"{key}.{noise.strength_key}")
        raise ScenarioError(f"cannot hold, since {reason}. Remove it.", f"{key}.relative")
    return places


def _no_place(word: str, noise: Noise, offered: list[Place]) -> str:
    """Return the error message for a word that names no place."""
    problem = f"this model has no place '{word}'."
    if word.startswith(DROPOUT) and dropout(offered) and noise.acts == "add":
        return "a dropout only scales. To add noise, name a submodule, or else remove `acts`."
    if not noise.at:
        problem = (
            "this module has no dropout of its own that acts in training. Call .train() on any "
            "that is in eval mode, or name another place."
        )
    words = [*words_for(offered), *(place.name for place in dropout(offered))]
    return f"{problem} {suggest(word, words)} `dropsde check` lists them."


def _dropouts(word: str, noise: Noise, offered: list[Place]) -> list[Place]:
    """Find the module's own dropouts that a word names, if it names any."""
    if noise.acts == "add" or (not noise.at and noise.mask == "auto"):
        return []
    if word == DROPOUT:
        return dropout(offered)
    if word.startswith(of_dropout("")) or noise.relative:
        pattern, endings = of_dropout(word.removeprefix(of_dropout(""))), ["", "#*", ".*"]
    elif any(place.objection for place in _others(word, offered)):
        # A bare path means the submodule's output, unless that can take no noise.
        pattern, endings = of_dropout(word), ["", "#*"]
    else:
        return []
    places = dropout(offered)
    return [
        candidate
        for candidate in places
        if any(fnmatchcase(candidate.name, pattern + ending) for ending in endings)
    ]


def _others(word: str, offered: list[Place]) -> list[Place]:
    """Find the places other than dropouts that a word names, as a known word or as a glob."""
    picked = PLACES[word](offered) if word in PLACES and word != DROPOUT else []
    return picked or _matching(word, offered)


def _layers(offered: list[Place]) -> list[Place]:
    """Return the places that are the outputs of layers."""
    return [place for place in offered if place.role in ("hidden", "layer") and place.name != UNITS]


def _matching(pattern: str, offered: list[Place]) -> list[Place]:
    """Find submodules or tensors by a glob. One that lies inside another match is left out."""
    among = offered if pattern.startswith(of_weights("")) else _layers(offered)
    matches = [place for place in among if fnmatchcase(place.name, pattern)]
    outer = tuple(f"{place.name}." for place in matches)
    return [place for place in matches if not place.name.startswith(outer)]


def _number(key: str, place: Place, taken: set[int]) -> int:
    """Return a site's address in the random stream.

    It is a hash of the site's name, so that cells with other sites still share this one's draws.
    """
    if (key, place.name) == ("noise", UNITS):
        return 0
    if len(taken) >= SITES - 1:
        raise ScenarioError(f"has over {SITES - 1:,} places. Name fewer.", f"{key}.at")
    number = zlib.crc32(f"{key} at {place.name}".encode()) % SITES
    while number == 0 or number in taken:
        number = (number + 1) % SITES
    return number
