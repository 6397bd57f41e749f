"""The headline values of a run, and the records of what they show.

A headline value is the tail mean (see `tails.py`) of one of the few variables that tell most about
a model. `Headline` finds what each swept key does to them, and how near theory comes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from dropsde.results.effects import (
    Effect,
    SolverSteps,
    TheoryAccuracy,
    accuracy_of,
    as_json,
    effect_along,
)
from dropsde.results.parts import PART_BASELINES, Parts, parts_of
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
from dropsde.scenario.timeline import Timeline

NOISELESS = "noiseless"
# A quantity that has fallen to this share of its start counts as zero beside a prediction.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Quantity:
    """One variable's tail means. The tail begins at the share `start` of each run."""

    results: xr.DataTree
    name: str
    start: float

    @cached_property
    def values(self) -> xr.DataArray:
        """The tail mean of each path, as (cell..., replica)."""
        return self.values_in(self.results.to_dataset())

    @cached_property
    def estimates(self) -> xr.Dataset:
        """Each cell's `mean`, `low` and `high` over its replicas."""
        return self.mean(self.values)

    def mean(self, values: xr.DataArray) -> xr.Dataset:
        """Average `values` over the replicas, with the kind of interval that suits the variable."""
        return mean_of(self.results, self.name, values)

    def values_in(self, group: xr.Dataset) -> xr.DataArray:
        """Return the tail means of the runs or of a baseline, with NaN for what is not finite."""
        means = tail_mean(group, self.name, self.start).transpose(..., "replica")
        # Keep the run's precision, by which `effects.py` knows a mere difference in rounding.
        precision = np.promote_types(group[self.name].dtype, np.float32)
        return means.where(np.isfinite(means)).astype(precision).rename(self.name)

    def change(self, before: xr.DataArray, after: xr.DataArray, cause: str) -> Effect:
        """Find in which cells this quantity is higher or lower `after` than `before`."""
        sides = xr.DataArray(["before", "after"], dims="side of the change")
        both = xr.concat([side.reset_coords(drop=True) for side in (before, after)], sides)
        return effect_along(both.rename(self.name), self.mean, str(sides.dims[0]), cause)


class Shortfall(NamedTuple):
    """A quantity that is NaN in some sound replicas: in how many cells, and the fewest left."""

    quantity: str
    cells: int
    fewest: int


@dataclass(frozen=True)
class Headline:
    """The records that the answer puts into words.

    They follow from the recordings alone, so any stored results have them, and so does a selection
    from a sweep.
    """

    results: xr.DataTree

    @cached_property
    def start(self) -> float:
        """The share of each run at which its tail begins."""
        return tail_start(self.results)

    @cached_property
    def quantities(self) -> list[Quantity]:
        """The headline quantities that have any value, with the leading one first.

        The leading one is the first of those that most cells have, because cases of different
        models may have only a later quantity in common.
        """
        cells = {q.name: int(q.values.notnull().any("replica").sum()) for q in self._candidates}
        leading = max(cells, key=cells.__getitem__, default=None)
        present = [quantity for quantity in self._candidates if cells[quantity.name]]
        return sorted(present, key=lambda quantity: quantity.name != leading)

    @cached_property
    def axes(self) -> list[Axis]:
        """The axes along which these results have more than one value."""
        sizes = self.results.dataset["diverged"].sizes
        return [axis for axis in scenario_of(self.results).axes if sizes.get(axis.name, 1) > 1]

    @cached_property
    def effects(self) -> list[Effect]:
        """What each swept key does to each quantity, and then what the noise does at all."""
        effects = [
            self._along(axis, quantity) for axis in self.axes for quantity in self.quantities
        ]
        if self._noiseless is None or not (acts := self._noise_acts()).any():
            return effects
        for quantity in self.quantities:
            if quantity.name in self._noiseless:
                # Where no noise acts, a difference could only be an error of the solver.
                without = quantity.values_in(self._noiseless).where(acts, quantity.values)
                effects.append(quantity.change(without, quantity.values, NOISELESS))
        return effects

    @cached_property
    def parts(self) -> list[Parts]:
        """How the noise's effect on each quantity splits into the penalty's and the jitter's."""
        baselines = baselines_of(self.results)
        if not baselines.keys() >= set(PART_BASELINES):
            return []
        groups, acts = [baselines[name] for name in PART_BASELINES], self._noise_acts()
        diverged = baselines["implicit"]["diverged"].any("replica") & acts
        is_sampled = "sampled" in baselines["averaged"].attrs
        records = [
            parts_of(
                quantity.values.where(acts),
                [quantity.values_in(group) for group in groups],
                diverged,
                is_sampled,
            )
            for quantity in self.quantities
            if all(quantity.name in group for group in groups)
        ]
        return [record for record in records if record]

    @cached_property
    def accuracies(self) -> list[TheoryAccuracy]:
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
            initial = abs(runs[name].isel(snapshot=0, drop=True)).mean("replica")
            predicted = quantity.values_in(theory).where(inside)
            comparisons = len(names) * int(inside.sum())
            accuracies.append(
                accuracy_of(quantity.values, predicted, _NEGLIGIBLE * initial, comparisons)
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
        attributes = {"effects": as_json(self.effects), "accuracies": as_json(self.accuracies)}
        return attributes | ({"parts": as_json(self.parts)} if self.parts else {})

    @cached_property
    def _candidates(self) -> list[Quantity]:
        return [Quantity(self.results, name, self.start) for name in headline_of(self.results)]

    @cached_property
    def _noiseless(self) -> xr.Dataset | None:
        return baselines_of(self.results).get(NOISELESS)

    def _along(self, axis: Axis, quantity: Quantity) -> Effect:
        """Find what one swept key does to one quantity."""
        values = quantity.values
        # Sort every axis, so that the middle line, which is the example, has middling settings.
        for other in scenario_of(self.results).axes:
            if other.name in values.dims and _is_ordered(other):
                values = values.sortby(other.name)
        steps = self._solver_steps(quantity)
        return effect_along(values, quantity.mean, axis.name, axis.key, _is_ordered(axis), steps)

    def _solver_steps(self, quantity: Quantity) -> SolverSteps | None:
        """Describe the cells' steps for `effect_along`, unless no cell has more sub-steps."""
        if self._substeps.min() == self._substeps.max():
            return None
        if self._noiseless is not None and quantity.name in self._noiseless:
            noiseless = quantity.values_in(self._noiseless)
        else:
            noiseless = xr.full_like(quantity.values, np.nan)
        return SolverSteps(self._substeps, self._setups, noiseless)

    @cached_property
    def _substeps(self) -> xr.DataArray:
        return substeps_of(self.results)

    @cached_property
    def _setups(self) -> xr.DataArray:
        """A number for each cell, which cells share if they differ in nothing but their noises."""
        cells, setups = cells_of(self.results), xr.zeros_like(self._substeps)
        common_noise = next(iter(cells.values())).noise
        numbers: dict[Cell, int] = {}
        for at, cell in cells.items():
            setup = cell.in_real_time().but(noise=common_noise, extra_noise=None)
            setups.values[at] = numbers.setdefault(setup, len(numbers))
        return setups

    def _noise_acts(self) -> xr.DataArray:
        """Tell for each cell whether any of its noises is switched on during its run."""
        first, last = run_ends(self.results.to_dataset())
        acts = np.zeros(first.shape, bool)
        for at, cell in cells_of(self.results).items():
            acts[at] = _has_noise_between(cell, first.values[at], last.values[at])
        return xr.DataArray(acts, dims=first.dims)


def substeps_of(results: xr.DataTree) -> xr.DataArray:
    """Return the number of sub-steps into which each cell's noise splits a step of its flow."""
    substeps = xr.zeros_like(results.dataset["diverged"].isel(replica=0, drop=True), int)
    for at, cell in cells_of(results).items():
        substeps.values[at] = Timeline.of(cell, None).substeps
    return substeps


def _has_noise_between(cell: Cell, first: float, last: float) -> bool:
    return any(
        noise.variance > 0 and noise.window[0] < last and noise.window[1] > first
        for noise in cell.noises.values()
    )


def _is_ordered(axis: Axis) -> bool:
    """Tell whether an axis's values are amounts. Cases, switches and seeds are only names."""
    return axis.key != "seed" and all(type(label) in (int, float) for label in axis.labels)
