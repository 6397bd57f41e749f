"""The sentences of the answer: the records of `results/effects.py` and `parts.py` in words.

Each public function is one template. None sees any data, so none can claim more than its record.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import xarray as xr

from dropsde.results.effects import THEORY_TOLERANCE, Effect, ExampleLine, TheoryAccuracy, Trend
from dropsde.results.parts import REST_TOLERANCE, Larger, Parts, Split
from dropsde.results.tree import measurement_of
from dropsde.wording import capitalised, counted, in_words, listed

# What it means to raise a key, for a reader who does not know its symbol.
RAISED = {
    "noise.gamma": "faster noise",
    "noise.sigma": "stronger noise",
    "noise.p": "more dropout",
}
_VERBS = {Trend.FALLS: "lowers", Trend.RISES: "raises"}
_SIDES = {Trend.FALLS: "lower", Trend.RISES: "higher"}
_EXTREMES = {Trend.LEAST_INSIDE: "least", Trend.GREATEST_INSIDE: "greatest"}
# A lower value means more of the trait that `Wording.when_low` names.
_DEGREES = {
    Trend.FALLS: "more",
    Trend.RISES: "less",
    Trend.LEAST_INSIDE: "most",
    Trend.GREATEST_INSIDE: "least",
}


class Wording(NamedTuple):
    """How sentences speak of a quantity.

    `name` is as in "the spread of norms". `when_low` says without that term what a low value
    means: ("the weights", "equal") gives "makes the weights more equal".
    """

    name: str
    when_low: tuple[str, str] | None = None

    @classmethod
    def of(cls, results: xr.DataTree, variable: str) -> Self:
        label = in_words(results[variable].attrs["long_name"])
        return cls(f"the {label}", measurement_of(results, variable).when_low)

    def by_name(self) -> Self:
        """Return the wording that always calls the quantity by its name."""
        return self._replace(when_low=None)


def of_key(effect: Effect, axis: str, wording: Wording) -> str:
    """Say what a swept key does. `axis` is the name of its dimension, such as "gamma"."""
    if effect.pair:
        high, low = (_setting(axis, label) for label in effect.pair)
        cause = f"going from {high} to {low}"
    elif effect.cause in RAISED:
        cause = f"{RAISED[effect.cause]} (higher {axis})"
    else:
        cause = f"raising {axis}" if effect.trends[0].is_clear else f"changing {axis}"
    if effect.across == ("case",):
        lines = "cases"
    elif len(effect.across) == 1:
        lines = f"values of {effect.across[0]}"
    else:
        lines = f"settings of {listed(list(effect.across))}"
    sentences = [_sentence(effect, cause, wording, lines, middle=f"a middle {axis}")]
    if effect.pair and effect.values > 2:
        sentences.append(f"Of all {effect.values:,}, those two lie furthest apart.")
    if effect.confounded:
        sentences.append(
            "A change that the solver's sub-steps may explain is not counted. To tell, run the "
            "noiseless baseline, or lower dynamics.dt until no cell takes sub-steps."
        )
    return " ".join(sentences)


def of_noise(effect: Effect, wording: Wording) -> str:
    """Say what the noise does, compared with training from the same start without it."""
    if effect.trends[0].is_clear:
        return _sentence(effect, "compared with no noise, the noise", wording, "cells")
    return _sentence(effect, "the noise", wording, "cells")


def of_runs(effect: Effect, wording: Wording, second: str) -> str:
    """Say in how many cells a quantity is higher or lower in the run that is called `second`."""
    leading, *others = effect.trends
    states = {trend: f"{side} in {second}" for trend, side in _SIDES.items()}
    states |= {Trend.SAME: "the same in both runs", Trend.CANNOT_TELL: "not clearly different"}
    states |= {Trend.TOO_FEW_VALUES: "missing from a run"}
    clauses = [f"{wording.name} is {states[leading]}{_share(effect, leading, 'cells')}"]
    clauses += [f"{(states | _SIDES)[trend]} in {_further(effect, trend)}" for trend in others]
    return capitalised(f"{listed(clauses, most=len(Trend))}.")


def examples(effect: Effect, wording: Wording, axis: str = "") -> list[str]:
    """Give the numbers of one line for each clear trend, or else of one that cannot be told."""
    trends = [trend for trend in effect.trends if trend.is_clear] or [Trend.CANNOT_TELL]
    return [
        _example(trend, effect.examples[trend], wording, axis)
        for trend in trends
        if trend in effect.counts
    ]


def of_parts(parts: Parts, wording: Wording) -> str:
    """Say which part of the noise's effect is larger, and where the split cannot be relied on."""
    effect, sentences = f"the noise's effect on {wording.name}", []
    cells = parts.cells + parts.diverged

    def in_cells(count: int) -> str:
        return f" in {count:,} of {cells:,} cells" if cells > 1 else ""

    if parts.counts:
        claims = {
            Larger.PENALTY: "the penalty's part is larger than the jitter's",
            Larger.JITTER: "the jitter's part is larger than the penalty's",
            Larger.CANNOT_TELL: "this run cannot tell which part is larger",
        }
        clauses = [claims[larger] + in_cells(count) for larger, count in parts.counts.items()]
        sentences.append(f"Of {effect}, {'; '.join(clauses)}.")
    if parts.opposed:
        sentences.append(f"The two work against each other{in_cells(parts.opposed)}.")
    if parts.not_additive:
        sentences.append(
            f"They add up only under weak noise, and{in_cells(parts.not_additive) or ' here'} "
            f"they miss the effect by over {REST_TOLERANCE:.0%} of the larger part."
        )
    if parts.diverged:
        sentences.append(
            f"{capitalised(effect)} is not split{in_cells(parts.diverged)}, because the implicit "
            "baseline diverged, as the jitter can without the penalty."
        )
    if parts.counts and parts.is_sampled:
        sentences.append("The penalty's part is sampled, and so keeps a little of the jitter.")
    return " ".join(sentences)


def of_split(split: Split, wording: Wording) -> str:
    """Give one cell's effect and its parts, with their shares if the effect is clear."""
    where = f"at {split.where}, " if split.where else ""
    text = capitalised(
        f"{where}the noise changes {wording.name} by {split.effect}, its penalty alone by "
        f"{split.penalty}, and its jitter alone by {split.jitter}."
    )
    if split.replicas < 2:
        return f"{text} With one replica, that may be chance."
    if split.shares:
        penalty, jitter = (share.as_percent() for share in split.shares)
        text += f" Those parts are {penalty} and {jitter} of the effect."
    return (
        f"{text} They need add up only to first order in v, and leave a rest of {split.rest}, "
        f"over {split.replicas:,} replicas."
    )


def of_theory(
    accuracies: Sequence[TheoryAccuracy], wordings: Mapping[str, Wording], outside: int
) -> str:
    """Say how near theory comes in all that it predicts. So many cells lie `outside` its range."""
    if not accuracies:
        return "Theory is not quoted, because the run lies outside its range." if outside else ""
    cells = max(accuracy.cells for accuracy in accuracies)
    gaps = [f"{_percent(a.median)} in {wordings[a.quantity].name}" for a in accuracies]
    median = "a median of " if cells > 1 else ""
    if outside:
        scope = f"within its range in {cells:,} of {cells + outside:,} cells. There it is off"
    else:
        scope = "off"
    text = f"Theory, with no fitted number, is {scope} by {median}{listed(gaps, most=len(gaps))}."
    if any(accuracy.missed for accuracy in accuracies):
        return text  # `of_miss` gives each miss a verdict of its own.

    worst = max(accuracies, key=lambda accuracy: abs(accuracy.widest.mean))
    widest = f"{worst.widest.as_percent()}, in {wordings[worst.quantity].name}{_at(worst.where)}"
    tolerance, untested = f"{THEORY_TOLERANCE:.0%}", max(a.untested for a in accuracies)
    if not untested:
        verdict = f"No gap's interval lies wholly beyond {tolerance}."
    else:
        where = f" in {counted(untested, 'cell')}" if untested < cells else ""
        verdict = (
            f"With one replica{where}, this run cannot tell whether theory misses by over "
            f"{tolerance}."
        )
    return f"{text} The widest gap is {widest}. {verdict}"


def of_miss(accuracy: TheoryAccuracy, wording: Wording) -> str:
    """Report a quantity that theory clearly misses within its range."""
    side = "high" if accuracy.widest.mean > 0 else "low"
    gap = accuracy.widest.times(math.copysign(1, accuracy.widest.mean)).as_percent()
    text = f"Theory misses {wording.name} by over {THEORY_TOLERANCE:.0%}"
    if accuracy.cells > 1:
        text += f" in {accuracy.missed:,} of the {accuracy.cells:,} cells within its range"
    return f"{text}: it is {gap} too {side}{_at(accuracy.where)}."


def _sentence(effect: Effect, cause: str, wording: Wording, lines: str, middle: str = "") -> str:
    """Give the leading trend a main clause, and count the other trends after it.

    `lines` is the plural noun that the counts count, and `middle` names a turning point.
    """
    leading, *others = effect.trends
    if leading in _VERBS:
        main = f"{cause} {_predicate(leading, wording, middle)}"
    elif leading in _EXTREMES:
        main = _predicate(leading, wording, middle)
    elif leading == Trend.SAME:
        main = f"{cause} leaves {wording.name} exactly as it is"
    elif leading == Trend.CANNOT_TELL:
        main = f"this run cannot tell what {cause} does to {wording.name}"
    else:
        main = f"too few cells have {wording.name} to tell what {cause} does"

    # The later clauses refer back to whatever the main clause has named.
    if wording.when_low and leading.is_clear:
        wording = wording._replace(when_low=("them", wording.when_low[1]))
    subject = cause if leading in _EXTREMES else "it"
    later = {
        Trend.SAME: f"{subject} changes nothing",
        Trend.CANNOT_TELL: "the run cannot tell",
        Trend.TOO_FEW_VALUES: "values are missing",
    }
    later |= {trend: f"{subject} {_predicate(trend, wording, middle)}" for trend in _VERBS}
    later |= {trend: _predicate(trend, wording, middle) for trend in _EXTREMES}
    clauses = [main + _share(effect, leading, lines)]
    clauses += [f"{_preposition(lines)} {_further(effect, t)}, {later[t]}" for t in others]
    text = capitalised("; ".join(clauses) + ".")
    return f"{text} Some cells have no mean, and are left out." if effect.incomplete else text


def _predicate(trend: Trend, wording: Wording, middle: str) -> str:
    """Word a clear trend. A rise or a fall still needs its subject, and a turn brings its own."""
    if wording.when_low:
        things, trait = wording.when_low
        makes = f"makes {things} {_DEGREES[trend]} {trait}"
        return makes if trend in _VERBS else f"{middle} {makes}"
    if trend in _VERBS:
        return f"{_VERBS[trend]} {wording.name}"
    return f"{wording.name} is {_EXTREMES[trend]} at {middle}"


def _share(effect: Effect, trend: Trend, lines: str) -> str:
    """Count the lines of the leading trend, as in " at 2 of 5 values of gamma"."""
    if effect.lines == 1:
        return ""
    noun = f"distinct {lines}" if effect.repeats else lines
    return f" {_preposition(lines)} {effect.counts[trend]:,} of {effect.lines:,} {noun}"


def _further(effect: Effect, trend: Trend) -> str:
    """Count the lines of a later trend, so that the count cannot be read as a key's value."""
    count = effect.counts[trend]
    if trend == effect.trends[-1]:
        return "the remaining one" if count == 1 else f"the remaining {count:,}"
    return counted(count, "other")


def _preposition(lines: str) -> str:
    return "in" if lines in ("cells", "cases") else "at"


def _example(trend: Trend, example: ExampleLine, wording: Wording, axis: str) -> str:
    """Give one line's levels and its paired change. Without an `axis`, it has two sides."""
    levels = [level.beside(example.change) for level in example.levels]
    where = f"at {example.where}, " if example.where else ""
    if axis:
        preposition = "in" if axis == "case" else "at"
        points = [
            f"{level} {preposition} {_setting(axis, label)}"
            for level, label in zip(levels, example.labels, strict=True)
        ]
        text = capitalised(f"{where}{wording.name} is {listed(points)}")
    else:
        text = capitalised(f"{where}{wording.name} goes from {levels[0]} to {levels[1]}")
    if example.replicas < 2:
        return f"{text}. With {counted(example.replicas, 'replica')}, that may be chance."
    change = f"a change of {example.change}"
    if trend in _EXTREMES:
        change += " from the nearer end"
    if example.net_of_solver:
        change += " beyond what the solver's sub-steps change without noise"
    return f"{text}: {change}, over {example.replicas:,} replicas."


def _setting(axis: str, label: str) -> str:
    return f'the case "{label}"' if axis == "case" else f"{axis}={label}"


def _at(where: str) -> str:
    return f" at {where}" if where else ""


def _percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.01 else "under 1%"
