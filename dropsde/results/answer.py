"""What each swept setting does to the headline quantity, in plain sentences."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from dropsde.results.glossary import in_words
from dropsde.results.rounding import Estimate, label_text, listed
from dropsde.results.statistics import interval, student_interval
from dropsde.results.tails import tail_mean
from dropsde.results.tree import baselines_of, headline_of, measurement_of, scenario_of
from dropsde.scenario.grid import Index

_FURTHER_QUANTITIES = 2
_GLOSSES = {
    "noise.gamma": "how fast the noise forgets",
    "noise.sigma": "the noise's strength",
    "noise.p": "the chance that a unit is dropped",
}


@dataclass(frozen=True)
class Quantity:
    """One variable's tail means, by cell and replica."""

    results: xr.DataTree
    name: str

    @cached_property
    def values(self) -> xr.DataArray:
        return tail_mean(self.results.to_dataset(), self.name).transpose(..., "replica")

    @cached_property
    def estimates(self) -> xr.Dataset:
        return interval(self.values, measurement_of(self.results, self.name).log_scale)

    @property
    def words(self) -> str:
        return f"the {in_words(self.results[self.name].attrs['long_name'])}"

    def of_baseline(self, baseline: xr.Dataset) -> xr.DataArray:
        return tail_mean(baseline, self.name).transpose(*self.values.dims)

    def level(self, at: Index, change: Estimate) -> str:
        return Estimate.at(self.estimates, at).beside(change)

    def change(self, start: Index, end: Index, comparisons: int = 1) -> Estimate:
        """Return the paired difference between two cells."""
        paired = xr.DataArray(self.values.values[end] - self.values.values[start], dims="replica")
        return Estimate.at(student_interval(paired, comparisons))

    def label(self, axis: int, position: int) -> str:
        return label_text(self.values[self.values.dims[axis]].values[position].item())

    def place(self, at: Index, without: int | None = None) -> str:
        """Name a cell by those of its settings that vary, as in "gamma=1, sigma=0.5"."""
        return ", ".join(
            f"{self.values.dims[axis]}={self.label(axis, position)}"
            for axis, position in enumerate(at)
            if axis != without and self.values.shape[axis] > 1
            if without is not None or not self._repeats(at, axis)
        )

    def _repeats(self, at: Index, axis: int) -> bool:
        """A case that lacks a swept key is one run, repeated along that key's axis."""
        along = np.moveaxis(self.values.values, axis, -2)[at[:axis] + at[axis + 1 :]]
        return bool((along == along[0]).all())


def quantities_of(results: xr.DataTree) -> list[Quantity]:
    """List the headline quantities that have any value, the most telling first."""
    found = [Quantity(results, name) for name in headline_of(results)]
    return [each for each in found if each.values.notnull().any()]


def answer(quantities: list[Quantity]) -> list[str]:
    """Return a paragraph for each swept key, and one that sets the noise beside its absence."""
    if not quantities:
        return ["No path reached the end of the run, so there is nothing to compare."]
    main, *further = quantities[: 1 + _FURTHER_QUANTITIES]
    swept = [axis for axis, length in enumerate(main.values.shape[:-1]) if length > 1]
    paragraphs = [_effect(main, further, axis) for axis in swept]
    if not swept:
        at = (0,) * (main.values.ndim - 1)
        levels = [f"{each.words} is {Estimate.at(each.estimates, at)}" for each in (main, *further)]
        paragraphs = [_capital(f"over the last half of the run, {listed(levels)}.")]
    return list(filter(None, [*paragraphs, _beside_baselines(main)]))


def _effect(main: Quantity, further: list[Quantity], axis: int) -> str:
    """Describe one line of cells along the axis in full, and then how the other lines compare."""
    name = str(main.values.dims[axis])
    lines = [line for line in _lines(main, axis) if len(line) > 1]
    if not lines:
        return f"Too few cells reached the end of the run to tell what {name} does."
    values = main.values.values
    changing = [
        line
        for line in lines
        if not all(np.array_equal(values[at], values[line[0]], equal_nan=True) for at in line)
    ]
    if not changing:
        return f"Changing {name} has no effect on {main.words}: those cells give the same values."
    line = changing[(len(changing) - 1) // 2]
    where = f"at {place}, " if (place := main.place(line[0], axis)) else ""
    if main.values[name].dtype.kind in "iuf":
        start, end = line[0], line[-1]
        sentences = [where + _trend(main, axis, start, end), _elsewhere(main, axis, changing, line)]
        sentences.append(_turning(main, axis, changing))
    else:
        start, *_, end = sorted(line, key=lambda at: -main.estimates["mean"].values[at])
        sentences = [where + _ranking(main, axis, start, end, len(line))]
    clauses = [_clause(each, start, end) for each in further]
    if any(clauses):
        span = f"from {name}={main.label(axis, start[axis])} to {main.label(axis, end[axis])}"
        sentences.insert(1, f"{span}, {listed(list(filter(None, clauses)))}.")
    return " ".join(map(_capital, filter(None, sentences)))


def _lines(main: Quantity, axis: int) -> list[list[Index]]:
    """Group the cells that have values by all their other settings, in the axis's order."""
    means = main.estimates["mean"]
    orders = [
        np.argsort(means[dim].values if means[dim].dtype.kind in "iuf" else range(size)).tolist()
        for dim, size in means.sizes.items()
    ]
    lines: dict[Index, list[Index]] = {}
    for ranks in np.ndindex(means.shape):
        at = tuple(order[rank] for order, rank in zip(orders, ranks, strict=True))
        if np.isfinite(means.values[at]):
            lines.setdefault(at[:axis] + at[axis + 1 :], []).append(at)
    return list(lines.values())


def _trend(main: Quantity, axis: int, start: Index, end: Index) -> str:
    name, change = str(main.values.dims[axis]), main.change(start, end)
    keys = {each.name: each.key for each in scenario_of(main.results).axes}
    gloss = f" ({_GLOSSES[keys[name]]})" if keys[name] in _GLOSSES else ""
    span = f"from {main.label(axis, start[axis])} to {main.label(axis, end[axis])}"
    levels = f"from {main.level(start, change)} to {main.level(end, change)}"
    if change.excludes_zero:
        effect = f"{_verb(change)} {main.words} {levels}, a change of {change}"
    elif np.isnan(change.low):
        effect = f"takes {main.words} {levels}; with one replica, that may be chance"
    else:
        effect = f"has no clear effect on {main.words}: it goes {levels}, a change of {change}"
    return f"raising {name}{gloss} {span} {effect}."


def _ranking(main: Quantity, axis: int, highest: Index, lowest: Index, count: int) -> str:
    # The two were picked for being furthest apart, so the interval allows for every pair.
    gap = main.change(lowest, highest, count * (count - 1) // 2)
    least, most = (
        f"{main.values.dims[axis]}={main.label(axis, at[axis])} ({main.level(at, gap)})"
        for at in (lowest, highest)
    )
    doubt = "" if gap.excludes_zero else ", which may be chance"
    return f"{main.words} is least for {least} and greatest for {most}: a gap of {gap}{doubt}."


def _clause(quantity: Quantity, start: Index, end: Index) -> str:
    if not np.isfinite((change := quantity.change(start, end)).low):
        return ""
    if not change.excludes_zero:
        return f"{quantity.words} does not clearly change"
    verb = "rises" if change.mean > 0 else "falls"
    levels = " to ".join(quantity.level(at, change) for at in (start, end))
    return f"{quantity.words} {verb} from {levels}"


def _elsewhere(main: Quantity, axis: int, lines: list[list[Index]], shown: list[Index]) -> str:
    if len(lines) == 1 or np.isnan(main.change(shown[0], shown[-1]).low):
        return ""
    places: dict[str, list[str]] = {}
    for line in lines:
        change = main.change(line[0], line[-1])
        effect = f"{_verb(change)} it" if change.excludes_zero else "has no clear effect"
        places.setdefault(effect, []).append(main.place(line[0], axis).replace(", ", " with "))
    others = [dim for dim, size in main.estimates.sizes.items() if size > 1]
    others.remove(name := main.values.dims[axis])
    if len(places) == 1:
        every = listed(list(map(str, others)))
        return f"between the same ends, that holds for {main.words} at every {every}."
    effects = "; ".join(f"{effect} at {listed(own)}" for effect, own in places.items())
    return f"as for {main.words}, raising {name} {effects}."


def _turning(main: Quantity, axis: int, lines: list[list[Index]]) -> str:
    """Name the lines on which a value inside the sweep lies clearly beyond both of its ends."""
    turns: dict[str, list[str]] = {}
    comparisons = sum(len(line) - 2 for line in lines)
    for line in lines:
        means = np.array([main.estimates["mean"].values[at] for at in line])
        for word, k in (("least", int(means.argmin())), ("greatest", int(means.argmax()))):
            changes = (main.change(end, line[k], comparisons) for end in (line[0], line[-1]))
            if 0 < k < len(line) - 1 and all(change.excludes_zero for change in changes):
                turn = f"{word} at {main.values.dims[axis]}={main.label(axis, line[k][axis])}"
                turns.setdefault(turn, []).append(main.place(line[0], axis))
    found = [turn + f" for {listed(own)}" * any(own) for turn, own in turns.items()]
    return f"but the effect turns on the way: {main.words} is {listed(found)}." * bool(found)


def _beside_baselines(main: Quantity) -> str:
    """Say how far the noise moves the quantity from the same start, where it moves it most."""
    baselines = {k: v for k, v in baselines_of(main.results).items() if main.name in v}
    if "noiseless" not in baselines:
        return ""
    without = main.of_baseline(baselines["noiseless"])
    paired = main.values - without
    means = np.nan_to_num(student_interval(paired)["mean"].values)
    if not (distinct := int(np.count_nonzero(np.unique(means)))):
        return ""
    changes, sentences = student_interval(paired, distinct), []
    for sign, position in ((-1, means.argmin()), (1, means.argmax())):
        at = tuple(map(int, np.unravel_index(position, means.shape)))
        change = Estimate.at(changes, at)
        if sign * change.mean > 0 and (change.excludes_zero or abs(means).argmax() == position):
            level = Estimate.at(interval(without), at).beside(change)
            effect = _verb(change) if change.excludes_zero else "seems to move"
            where = f" most at {place}:" if distinct > 1 and (place := main.place(at)) else ""
            sentences.append(
                f"against training without it, the noise {effect} {main.words}{where} "
                f"from {level} to {main.level(at, change)}, a change of {change}"
                + "." * change.excludes_zero
                + ", which may be chance." * (not change.excludes_zero)
            )
            if "averaged" in baselines and abs(means).argmax() == position:
                limit = Estimate.at(interval(main.of_baseline(baselines["averaged"])), at)
                if np.isfinite(limit.mean):
                    value = min(limit.value, f"{limit.mean:.3g}", key=len)
                    sentences.append(f"training on the noise's average gives {value} there.")
    return " ".join(map(_capital, sentences))


def _verb(change: Estimate) -> str:
    return "raises" if change.mean > 0 else "lowers"


def _capital(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]
