"""What the terminal, the report and a notebook say of a run. It is computed once for all."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.report import answer
from dropsde.report.answer import Term
from dropsde.report.glossary import GLOSSARY
from dropsde.results.effects import Effect
from dropsde.results.headline import NOISELESS, Headline, Quantity
from dropsde.results.statistics import Estimate, mostly_diverged
from dropsde.results.tails import HALF, snapshots_in_tail
from dropsde.results.tree import (
    findings_of,
    flagged,
    measurement_of,
    prediction_of,
    verdicts_of,
)
from dropsde.results.verdicts import Mark, Verdict
from dropsde.wording import capitalised, counted, label_text, listed, tail_in_words

MAX_COLUMNS = 4
# With fewer, a tail mean scatters nearly as widely as one snapshot does.
_ENOUGH_SNAPSHOTS = 8
# What the line on trust calls a verdict of each mark that asks for attention.
_DOUBTS = {
    Mark.PROBLEM: "problem",
    Mark.WARNING: "warning",
    Mark.DIFFERS: "failed prediction",
    Mark.CANNOT_TELL: "undecided check",
    Mark.CRASHED: "crashed check",
}


class Account(NamedTuple):
    """What one swept key does, or the noise as such: a sentence, and the numbers behind it."""

    title: str
    sentence: str
    examples: list[str]
    # The same, with their numbers, for the other headline quantities.
    further: list[str]


@dataclass(frozen=True)
class Overview:
    results: xr.DataTree
    # Warnings about the figures, which are drawn only after the results are saved.
    on_figures: list[Verdict] = field(default_factory=list)

    def add_problems(self, problems: Iterable[str]) -> None:
        """Note what went wrong after the results were saved, among their own problems."""
        earlier = self.results.attrs.get("problems", "").splitlines()
        self.results.attrs["problems"] = "\n".join([*earlier, *problems])

    @cached_property
    def headline(self) -> Headline:
        return Headline(self.results)

    @property
    def quantities(self) -> list[Quantity]:
        return self.headline.quantities[:MAX_COLUMNS]

    @cached_property
    def accounts(self) -> list[Account]:
        """One for each swept key, and last one that sets the noise beside its absence."""
        names = {axis.key: axis.name for axis in self.headline.axes} | {NOISELESS: ""}
        shown, accounts = [quantity.name for quantity in self.quantities], []
        for cause, name in names.items():
            effects = [e for e in self.headline.effects if e.cause == cause and e.quantity in shown]
            if effects:
                accounts.append(self._account(name, *effects))
        return accounts

    @property
    def lead(self) -> list[str]:
        """The plain answer: what each swept key does, or else what the one cell gives."""
        if not self.quantities:
            return ["No cell has a mean, because its replicas diverged or failed."]
        if self.headline.axes:
            return [account.sentence for account in self.accounts[: len(self.headline.axes)]]
        levels = []
        for quantity in self.quantities[:3]:
            at = (0,) * (quantity.values.ndim - 1)
            levels.append(f"{quantity.words} is {Estimate.at(quantity.estimates, at)}")
        return [
            *(account.sentence for account in self.accounts),
            f"Over {self.tail}, {listed(levels)}.",
        ]

    @property
    def paragraphs(self) -> list[str]:
        """The answer where there is no report to turn to: the lead, with one example for each."""
        told = [" ".join([account.sentence, *account.examples[:1]]) for account in self.accounts]
        levels = [] if self.headline.axes and self.quantities else self.lead[-1:]
        theory = [self.theory, *(verdict.text for verdict in self.findings)]
        return [*levels, *told, *filter(None, theory)]

    @property
    def theory(self) -> str:
        """How near the prediction comes, in everything that it predicts."""
        prediction, accuracies = prediction_of(self.results), self.headline.accuracies
        outside = 0 if prediction is None else int(flagged(prediction).sum())
        terms = {accuracy.quantity: self._term(accuracy.quantity) for accuracy in accuracies}
        return answer.of_theory(accuracies, terms, outside)

    @property
    def findings(self) -> list[Verdict]:
        """What the analyses found, with nothing to pass or fail. `trust` covers settling."""
        analyses = findings_of(self.results)
        verdicts = [Verdict.of(analyses[name].attrs) for name in analyses if name != "settled"]
        return [verdict for verdict in verdicts if verdict.mark == Mark.FINDING]

    @property
    def trust(self) -> str:
        """How far to trust the answer: its replicas, whether it has settled, and the checks."""
        replicas, marks = self.results.sizes["replica"], Counter(v.mark for v in self.verdicts)
        counts = [counted(marks[Mark.OK], "passed check")] if marks[Mark.OK] else []
        counts += [counted(marks[mark], noun) for mark, noun in _DOUBTS.items() if marks[mark]]
        basis = f"{replicas:,} replicas" if replicas > 1 else "only 1 replica"
        text = f"{self._settling()} The run has {listed([basis, *counts], most=len(_DOUBTS) + 2)}."
        diverged = self.results.dataset["diverged"]
        if count := int(diverged.sum()):
            return f"{count:,} of {diverged.size:,} paths diverged. {text}"
        return text

    @property
    def tail(self) -> str:
        return tail_in_words(self.headline.start)

    @property
    def method(self) -> str:
        """The sentences that say what the answer's numbers are."""
        replicas, start = self.results.sizes["replica"], self.headline.start
        sentences = [f"Values are means over {self.tail}."]
        if start != HALF:
            sentences.append("That is half of what follows the last time that a noise switches.")
        if replicas > 1:
            sentences.append(
                "Brackets hold 95% intervals over the replicas. Changes are paired, and their "
                "intervals are widened to hold for all the settings that a sentence counts, so "
                "they are wider than in the tables. Cells share their random numbers, so several "
                "that agree are one confirmation."
            )
        else:
            sentences.append("One replica gives no intervals, so raise replicas before citing any.")
        count = int(snapshots_in_tail(self.results.to_dataset(), start).min())
        if count < _ENOUGH_SNAPSHOTS:
            sentences.append(
                f"That part of the run holds only {counted(count, 'snapshot')}; more record.points "
                "would steady the means."
            )
        return " ".join(sentences)

    @property
    def glossary(self) -> dict[str, str]:
        """The meaning of each term, with those of this run's own quantities first."""
        meanings = {
            quantity.words.removeprefix("the "): measurement_of(self.results, quantity.name).meaning
            for quantity in self.quantities
        }
        return {term: meaning for term, meaning in meanings.items() if meaning} | GLOSSARY

    @property
    def verdicts(self) -> list[Verdict]:
        """The stored verdicts, and those on lost replicas, the prediction and the figures."""
        misses = [
            Verdict(Mark.DIFFERS, "Prediction", answer.of_miss(each, self._term(each.quantity)))
            for each in self.headline.accuracies
            if each.missed
        ]
        return [*verdicts_of(self.results), *self._losses(), *misses, *self.on_figures]

    @property
    def doubts(self) -> list[Verdict]:
        """The verdicts that a reader should not miss."""
        return [v for v in self.verdicts if v.mark not in (Mark.OK, Mark.NOT_JUDGED, Mark.FINDING)]

    @property
    def checks(self) -> str:
        """The names of the verdicts that ask for no attention."""
        sentences = []
        for mark, opening in ((Mark.OK, "These checks pass"), (Mark.NOT_JUDGED, "Not judged here")):
            if names := [verdict.in_a_list for verdict in self.verdicts if verdict.mark == mark]:
                sentences.append(f"{opening}: {listed(names, most=len(names))}.")
        return " ".join(sentences)

    def table(self, rows: int) -> pd.DataFrame:
        """Return the headline values of the first cells as text, after a column for each axis."""
        runs = self.results.to_dataset()
        diverged, lost = runs["diverged"].sum("replica"), mostly_diverged(runs).values
        cells = list(np.ndindex(diverged.shape))[:rows]
        columns = {
            str(dim): [label_text(diverged[dim].values.tolist()[at[axis]]) for at in cells]
            for axis, dim in enumerate(diverged.dims)
        }
        replicas = runs.sizes["replica"]
        for quantity in self.quantities:
            counts, entries = quantity.values.count("replica").values, []
            for at in cells:
                entry = "diverged" if lost[at] else str(Estimate.at(quantity.estimates, at))
                is_short = 0 < counts[at] < replicas
                entries.append(f"{entry} [{counts[at]} of {replicas}]" if is_short else entry)
            columns[quantity.name] = entries
        return pd.DataFrame(columns)

    def _term(self, name: str) -> Term:
        words = Quantity(self.results, name, self.headline.start).words
        return Term(words, measurement_of(self.results, name).when_low)

    def _account(self, name: str, main: Effect, *others: Effect) -> Account:
        def sentence(effect: Effect, term: Term) -> str:
            return answer.of_key(effect, name, term) if name else answer.of_noise(effect, term)

        further = []
        for effect in others:
            term = Term(self._term(effect.quantity).words)
            further.append(" ".join([sentence(effect, term), *answer.examples(effect, term, name)]))
        term = self._term(main.quantity)
        examples = answer.examples(main, term, name)
        return Account(name or "the noise", sentence(main, term), examples, further)

    def _settling(self) -> str:
        analysis = findings_of(self.results).get("settled")
        if analysis is None:
            return "Whether training has settled was not checked."
        if "settled" not in analysis:
            return "It is not known whether training has settled."
        settled = analysis["settled"]
        cells, moving, unknown = (
            settled.size,
            int((settled == 0).sum()),
            int(settled.isnull().sum()),
        )
        if moving:
            text = "Training has not settled"
            if cells > 1:
                text += f" in {moving:,} of {cells:,} cells"
            if unknown:
                text += f", and may not have in {unknown:,} more"
            return f"{text}, so a longer run would give other values."
        if unknown:
            where = f" in {unknown:,} of {cells:,} cells" if cells > 1 else ""
            return f"It is not known whether training has settled{where}."
        return f"Training has settled{f' in {cells:,} of {cells:,} cells' if cells > 1 else ''}."

    def _losses(self) -> list[Verdict]:
        """Say which means are missing, and which rest on fewer replicas than were run."""
        lost, replicas = mostly_diverged(self.results.to_dataset()), self.results.sizes["replica"]

        def within(cells: int) -> str:
            return f" in {cells:,} of {lost.size:,} cells" if lost.size > 1 else ""

        sentences = []
        if cells := int(lost.sum()):
            sentences.append(f"There is no mean{within(cells)}, because most replicas diverged.")
        for name, cells, fewest in self.headline.shortfalls:
            left = f"{'as few as ' if cells > 1 else ''}{fewest:,} of {replicas:,} replicas"
            words = capitalised(self._term(name).words)
            sentences.append(f"{words} is not always a number{within(cells)}, which leaves {left}.")
        return [Verdict(Mark.WARNING, "Lost replicas", " ".join(sentences))] if sentences else []
