"""The headline values of a run, and the records of what they show."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.effects import Accuracy, Effect, accuracy_of, as_json, effect_along
from dropsde.results.statistics import mostly_diverged
from dropsde.results.tails import run_ends, tail_mean, tail_start
from dropsde.results.tree import (
    baselines_of,
    cells_of,
    flagged,
    headline_of,
    mean_of,
    own_scalars,
    prediction_of,
    scenario_of,
)
from dropsde.scenario import Cell
from dropsde.scenario.sweep import Axis
from dropsde.wording import in_words

NOISELESS = "noiseless"
# A quantity that has fallen to this share of its start counts as zero beside a prediction.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Quantity:
    """One variable's tail means, by cell and replica. The tail begins at the share `start`."""

    results: xr.DataTree
    name: str
    start: float

    @cached_property
    def values(self) -> xr.DataArray:
        return self.values_in(self.results.to_dataset())

    @cached_property
    def estimates(self) -> xr.Dataset:
        return self.mean(self.values)

    def mean(self, values: xr.DataArray) -> xr.Dataset:
        return mean_of(self.results, self.name, values)

    @property
    def words(self) -> str:
        return f"the {in_words(self.results[self.name].attrs['long_name'])}"

    def values_in(self, group: xr.Dataset) -> xr.DataArray:
        """Return the tail means of the runs or of a baseline, with NaN for what is not finite."""
        means = tail_mean(group, self.name, self.start).transpose(..., "replica")
        # In the precision of the run, which tells what is only a difference in rounding.
        precision = np.promote_types(group[self.name].dtype, np.float32)
        return means.where(np.isfinite(means)).astype(precision).rename(self.name)

    def change(self, before: xr.DataArray, after: xr.DataArray, cause: str) -> Effect:
        """Find in which cells this quantity is higher or lower `after` than `before`."""
        sides = xr.DataArray(["before", "after"], dims="side of the change")
        both = xr.concat([each.reset_coords(drop=True) for each in (before, after)], sides)
        return effect_along(both.rename(self.name), self.mean, str(sides.dims[0]), cause)


class Shortfall(NamedTuple):
    """The cells in which a quantity's mean rests on fewer replicas than were run."""

    quantity: str
    cells: int
    fewest: int


def quantities_of(results: xr.DataTree) -> list[Quantity]:
    """List the headline quantities that have any value, the most telling first."""
    return Headline(results).quantities


@dataclass(frozen=True)
class Headline:
    """The records that the answer puts into words.

    They follow from the recordings alone, so results of any release have them, and so does a
    selection from a sweep.
    """

    results: xr.DataTree

    @cached_property
    def start(self) -> float:
        return tail_start(self.results)

    @cached_property
    def quantities(self) -> list[Quantity]:
        """Those that have any value. The first is the most telling of those that most cells have.

        Cases of different models may have only a later quantity in common.
        """
        cells = [int(each.values.notnull().any("replica").sum()) for each in self._candidates]
        quantities = [each for each, count in zip(self._candidates, cells, strict=True) if count]
        if quantities:
            leading = self._candidates[cells.index(max(cells))]
            quantities.sort(key=lambda quantity: quantity is not leading)
        return quantities

    @cached_property
    def axes(self) -> list[Axis]:
        """The axes along which these results have more than one value."""
        sizes = self.results.dataset["diverged"].sizes
        return [axis for axis in scenario_of(self.results).axes if sizes.get(axis.name, 1) > 1]

    @cached_property
    def effects(self) -> list[Effect]:
        """What each swept key does to each quantity, and what the noise does at all."""
        effects = [_along(quantity, axis) for axis in self.axes for quantity in self.quantities]
        baseline = baselines_of(self.results).get(NOISELESS)
        if baseline is None or not (acts := self._noise_acts()).any():
            return effects
        for quantity in self.quantities:
            if quantity.name in baseline:
                # Where no noise acts, a difference could only be an error of the solver.
                without = quantity.values_in(baseline).where(acts, quantity.values)
                effects.append(quantity.change(without, quantity.values, NOISELESS))
        return effects

    @cached_property
    def accuracies(self) -> list[Accuracy]:
        """How near the prediction comes in each quantity that it predicts, within its range."""
        if (theory := prediction_of(self.results)) is None:
            return []
        runs, inside = self.results.to_dataset(), ~flagged(theory)
        # The penalty is a multiple of R, and says nothing more.
        names = [
            name
            for name in dict.fromkeys([*headline_of(self.results), *map(str, theory.data_vars)])
            if name in theory and name in runs and name != "penalty"
            if theory[name].dims[-1] == "snapshot"
        ]
        accuracies = []
        for name in names:
            quantity = Quantity(self.results, name, self.start)
            at_first = abs(runs[name].isel(snapshot=0, drop=True)).mean("replica")
            predicted = quantity.values_in(theory).where(inside)
            comparisons = len(names) * int(inside.sum())
            accuracies.append(
                accuracy_of(quantity.values, predicted, _NEGLIGIBLE * at_first, comparisons)
            )
        return [accuracy for accuracy in accuracies if accuracy]

    @cached_property
    def shortfalls(self) -> list[Shortfall]:
        """The quantities that are not a number in some replicas that did not diverge."""
        runs, shortfalls = self.results.to_dataset(), []
        sound = (~runs["diverged"]).sum("replica").where(~mostly_diverged(runs), 0)
        for quantity in self._candidates:
            counts = quantity.values.count("replica")
            # A cell of another kind of model lacks this quantity, and has lost nothing.
            is_measured = (counts > 0) | (quantity.name in own_scalars(self.results))
            if (short := ((counts < sound) & is_measured).values).any():
                fewest = int(counts.values[short].min())
                shortfalls.append(Shortfall(quantity.name, int(short.sum()), fewest))
        return shortfalls

    def as_attributes(self) -> dict[str, str]:
        """Return the records in the form in which the results store them."""
        return {"effects": as_json(self.effects), "accuracies": as_json(self.accuracies)}

    @cached_property
    def _candidates(self) -> list[Quantity]:
        return [Quantity(self.results, name, self.start) for name in headline_of(self.results)]

    def _noise_acts(self) -> xr.DataArray:
        first, last = run_ends(self.results.to_dataset())
        acts = np.zeros(first.shape, bool)
        for at, cell in cells_of(self.results).items():
            acts[at] = _has_noise_between(cell, first.values[at], last.values[at])
        return xr.DataArray(acts, dims=first.dims)


def _has_noise_between(cell: Cell, first: float, last: float) -> bool:
    return any(
        noise.variance > 0 and noise.window[0] < last and noise.window[1] > first
        for noise in cell.noises.values()
    )


def is_ordered(axis: Axis) -> bool:
    """Tell whether an axis's values are amounts. Cases, switches and seeds are only names."""
    return axis.key != "seed" and all(type(label) in (int, float) for label in axis.labels)


def _along(quantity: Quantity, axis: Axis) -> Effect:
    values = quantity.values
    # All axes in rising order, so that the middle line has middling settings.
    for other in scenario_of(quantity.results).axes:
        if other.name in values.dims and is_ordered(other):
            values = values.sortby(other.name)
    return effect_along(values, quantity.mean, axis.name, axis.key, is_ordered(axis))
