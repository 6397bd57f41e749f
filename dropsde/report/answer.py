"""The records of `effects.py` in words. Each function here is one template, and sees no data."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dropsde.results.effects import THEORY_TOLERANCE, Accuracy, Effect, Example, Shape
from dropsde.wording import capitalised, counted, listed

# What it means to raise a key, for a reader who does not know its symbol.
RAISED = {
    "noise.gamma": "faster noise",
    "noise.sigma": "stronger noise",
    "noise.p": "more dropout",
}
_VERBS = {Shape.FALLS: "lowers", Shape.RISES: "raises"}
_SIDES = {Shape.FALLS: "lower", Shape.RISES: "higher"}
_EXTREMES = {Shape.LEAST_INSIDE: "least", Shape.GREATEST_INSIDE: "greatest"}
_DEGREES = {
    Shape.FALLS: "more",
    Shape.RISES: "less",
    Shape.LEAST_INSIDE: "most",
    Shape.GREATEST_INSIDE: "least",
}


class Term(NamedTuple):
    """How a quantity is spoken of: by its name, and by what a low value means, if that is known."""

    words: str
    when_low: tuple[str, str] | None = None


def of_key(effect: Effect, name: str, term: Term) -> str:
    """Say what a swept key does, whose axis is called `name`."""
    if effect.pair:
        high, low = (_setting(name, label) for label in effect.pair)
        cause = f"going from {high} to {low}"
    elif effect.cause in RAISED:
        cause = f"{RAISED[effect.cause]} (higher {name})"
    else:
        cause = f"raising {name}" if effect.shapes[0].is_clear else f"changing {name}"
    if effect.across == ("case",):
        lines = "cases"
    elif len(effect.across) == 1:
        lines = f"values of {effect.across[0]}"
    else:
        lines = f"settings of {listed(list(effect.across))}"
    text = _sentence(effect, cause, term, lines, middle=f"a middle {name}")
    if effect.pair and effect.values > 2:
        text += f" Of the {effect.values:,}, those two lie furthest apart."
    return text


def of_noise(effect: Effect, term: Term) -> str:
    """Say what the noise does, beside training from the same start without it."""
    opening = "against training without it, " if effect.shapes[0].is_clear else ""
    return _sentence(effect, f"{opening}the noise", term, "cells")


def of_runs(effect: Effect, term: Term, second: str) -> str:
    """Say in how many cells a quantity is higher or lower in the run that is called `second`."""
    first, *others = effect.shapes
    states = {shape: f"{side} in {second}" for shape, side in _SIDES.items()}
    states |= {Shape.SAME: "the same in both runs", Shape.CANNOT_TELL: "not clearly different"}
    states |= {Shape.TOO_FEW_VALUES: "missing from a run"}
    text = f"{term.words} is {states[first]}{_share(effect, first, 'cells')}"
    rest = [f"{(states | _SIDES)[shape]} in {effect.counts[shape]}" for shape in others]
    return capitalised(f"{listed([text, *rest], most=len(Shape))}.")


def examples(effect: Effect, term: Term, name: str = "") -> list[str]:
    """Give the numbers of one line for each clear shape, or else of one that cannot be told."""
    shapes = [shape for shape in effect.shapes if shape.is_clear] or [Shape.CANNOT_TELL]
    shown = [(shape, effect.examples[shape]) for shape in shapes if shape in effect.counts]
    return [_example(shape, example, term, name) for shape, example in shown]


def of_theory(accuracies: Sequence[Accuracy], terms: Mapping[str, Term], outside: int) -> str:
    """Say how near theory comes in everything that it predicts, with so many cells `outside`."""
    if not accuracies:
        return "Theory is not quoted, because the run lies outside its range." if outside else ""
    cells = max(accuracy.cells for accuracy in accuracies)
    gaps = [f"{_percent(a.median)} in {terms[a.quantity].words}" for a in accuracies]
    text = f"Theory, with no fitted number, is off by {listed(gaps, most=len(gaps))}"
    if cells > 1:
        text += f", in the median of {cells:,} cells"
    if outside:
        text += f"; it is outside its range in {counted(outside, 'more cell')}"
    # The misses have sentences of their own.
    if any(accuracy.missed for accuracy in accuracies):
        return f"{text}."
    widest = max(accuracies, key=lambda accuracy: abs(accuracy.widest.mean))
    gap = f"{widest.widest.as_percent()}, in {terms[widest.quantity].words}{_at(widest.where)}"
    return f"{text}. No gap is clearly over {THEORY_TOLERANCE:.0%}; the widest is {gap}."


def of_miss(accuracy: Accuracy, term: Term) -> str:
    """Report a quantity that theory clearly misses within its range."""
    side = "high" if accuracy.widest.mean > 0 else "low"
    gap = accuracy.widest.times(math.copysign(1, accuracy.widest.mean)).as_percent()
    text = f"Theory misses {term.words} by over {THEORY_TOLERANCE:.0%}"
    if accuracy.cells > 1:
        text += f" in {accuracy.missed:,} of the {accuracy.cells:,} cells within its range"
    return f"{text}: it is {gap} too {side}{_at(accuracy.where)}."


def _sentence(effect: Effect, cause: str, term: Term, lines: str, middle: str = "") -> str:
    """Give the leading shape a main clause, and count the other shapes after it."""
    first, *others = effect.shapes
    share = _share(effect, first, lines)
    if first in _VERBS:
        text = f"{cause} {_does(first, term, middle)}{share}"
    elif first in _EXTREMES:
        text = f"{_does(first, term, middle)}{share}"
    elif first == Shape.SAME:
        text = f"{cause} leaves {term.words} exactly as it is{share}"
    elif first == Shape.CANNOT_TELL:
        text = f"this run cannot tell what {cause} does to {term.words}{share}"
    else:
        text = f"too few cells have {term.words} to tell what {cause} does"
        text += share
    clauses = {
        Shape.SAME: "it changes nothing",
        Shape.CANNOT_TELL: "the run cannot tell",
        Shape.TOO_FEW_VALUES: "values are missing",
    }
    if term.when_low and first.is_clear:
        term = term._replace(when_low=("them", term.when_low[1]))
    clauses |= {shape: f"it {_does(shape, term, middle)}" for shape in _VERBS}
    clauses |= {shape: _does(shape, term, middle) for shape in _EXTREMES}
    if first in _EXTREMES:
        clauses |= {shape: f"{cause} {_does(shape, term, middle)}" for shape in _VERBS}
        clauses[Shape.SAME] = f"{cause} changes nothing"
    rest = [f"{_preposition(lines)} {effect.counts[shape]:,}, {clauses[shape]}" for shape in others]
    gaps = " Some cells have no mean, and are left out." if effect.incomplete else ""
    return capitalised("; ".join([text, *rest]) + f".{gaps}")


def _does(shape: Shape, term: Term, middle: str) -> str:
    if term.when_low:
        things, trait = term.when_low
        makes = f"makes {things} {_DEGREES[shape]} {trait}"
        return makes if shape in _VERBS else f"{middle} {makes}"
    if shape in _VERBS:
        return f"{_VERBS[shape]} {term.words}"
    return f"{term.words} is {_EXTREMES[shape]} at {middle}"


def _share(effect: Effect, shape: Shape, lines: str) -> str:
    if effect.lines == 1:
        return ""
    noun = f"distinct {lines}" if effect.repeats else lines
    return f" {_preposition(lines)} {effect.counts[shape]:,} of {effect.lines:,} {noun}"


def _preposition(lines: str) -> str:
    return "in" if lines in ("cells", "cases") else "at"


def _example(shape: Shape, example: Example, term: Term, name: str) -> str:
    levels = [level.beside(example.change) for level in example.levels]
    where = f"at {example.where}, " if example.where else ""
    if name:
        points = zip(levels, example.labels, strict=True)
        labelled = [
            f"{level} {'in' if name == 'case' else 'at'} {_setting(name, label)}"
            for level, label in points
        ]
        text = f"{where}{term.words} is {listed(labelled)}"
    else:
        text = f"{where}{term.words} goes from {levels[0]} to {levels[1]}"
    if example.replicas < 2:
        return capitalised(
            f"{text}. With {counted(example.replicas, 'replica')}, that may be chance."
        )
    beside = " from the nearer end" if shape in _EXTREMES else ""
    return capitalised(
        f"{text}: a change of {example.change}{beside}, over {example.replicas:,} replicas."
    )


def _setting(name: str, label: str) -> str:
    return f'the case "{label}"' if name == "case" else f"{name}={label}"


def _at(where: str) -> str:
    return f" at {where}" if where else ""


def _percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.01 else "under 1%"
