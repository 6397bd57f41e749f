"""All that the terminal, the report and a notebook say of a run. They share it, and so agree."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.report import answer, trust
from dropsde.report.answer import Wording
from dropsde.report.glossary import GLOSSARY
from dropsde.results.effects import Effect
from dropsde.results.headline import NOISELESS, Headline, Quantity
from dropsde.results.parts import Parts
from dropsde.results.statistics import Estimate, mostly_diverged
from dropsde.results.summary import summary
from dropsde.results.tails import HALF, still_changing
from dropsde.results.tree import findings_of, flagged, label_columns, measurement_of, prediction_of
from dropsde.results.verdicts import Mark, Verdict
from dropsde.wording import label_text, listed, tail_in_words

MAX_QUANTITIES = 4


class Explanation(NamedTuple):
    """What one swept key does, or the noise as such, in sentences."""

    # The key's short name, or "the noise".
    title: str
    # What it does to the leading quantity, and the numbers of a few lines.
    sentence: str
    examples: list[str]
    # One paragraph for each further headline quantity.
    further: list[str]


@dataclass(frozen=True)
class Overview:
    """The answer of one run, and how far to trust it."""

    results: xr.DataTree
    # These are added later, because the figures are drawn only after the results are saved.
    figure_warnings: list[Verdict] = field(default_factory=list)

    def add_problems(self, problems: Iterable[str]) -> None:
        """Add what went wrong after the results were saved to their attribute `problems`."""
        earlier = self.results.attrs.get("problems", "").splitlines()
        self.results.attrs["problems"] = "\n".join([*earlier, *problems])

    @cached_property
    def headline(self) -> Headline:
        return Headline(self.results)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The table of summary.csv, from which the report's tables take their numbers too."""
        return summary(self.results)

    @property
    def quantities(self) -> list[Quantity]:
        """The headline quantities that the answer speaks of, with the leading one first."""
        return self.headline.quantities[:MAX_QUANTITIES]

    def wording(self, variable: str) -> Wording:
        return Wording.of(self.results, variable)

    @property
    def tail(self) -> str:
        """The part of the run that is averaged, as in "the last half of the run"."""
        return tail_in_words(self.headline.start)

    @cached_property
    def explanations(self) -> list[Explanation]:
        """One for each swept key, then for the noise against none, and for its two parts."""
        axes = {axis.key: axis.name for axis in self.headline.axes} | {NOISELESS: ""}
        names, explanations = [quantity.name for quantity in self.quantities], []
        for cause, axis in axes.items():
            effects = [e for e in self.headline.effects if e.cause == cause and e.quantity in names]
            if effects:
                explanations.append(self._explain(axis, *effects))
        if records := [record for record in self.headline.parts if record.quantity in names]:
            explanations.append(self._explain_parts(*records))
        return explanations

    @property
    def lead(self) -> list[str]:
        """The plain answer: what each swept key does, or else what the one cell gives."""
        if not self.quantities:
            return ["No cell has a mean, because its replicas diverged or failed."]
        sentences = [explanation.sentence for explanation in self.explanations]
        if self.headline.axes:
            return sentences[: len(self.headline.axes)]
        levels = []
        for quantity in self.quantities[:3]:
            level = Estimate.at(quantity.estimates, (0,) * (quantity.values.ndim - 1))
            levels.append(f"{self.wording(quantity.name).name} is {level}")
        return [*sentences, f"Over {self.tail}, {listed(levels)}."]

    @property
    def paragraphs(self) -> list[str]:
        """The answer for a terminal or a notebook: each sentence with one example, then theory."""
        levels = [] if self.headline.axes and self.quantities else self.lead[-1:]
        effects = [" ".join([part.sentence, *part.examples[:1]]) for part in self.explanations]
        theory = [self.theory, *(verdict.text for verdict in self.findings)]
        return [*levels, *effects, *filter(None, theory)]

    @property
    def theory(self) -> str:
        """How near the prediction comes, in everything that it predicts."""
        prediction, accuracies = prediction_of(self.results), self.headline.accuracies
        outside = 0 if prediction is None else int(flagged(prediction).sum())
        wordings = {accuracy.quantity: self.wording(accuracy.quantity) for accuracy in accuracies}
        return answer.of_theory(accuracies, wordings, outside)

    @property
    def findings(self) -> list[Verdict]:
        """What the analyses found, with nothing to pass or fail. `trust` covers settling."""
        analyses = findings_of(self.results)
        verdicts = [Verdict.of(analyses[name].attrs) for name in analyses if name != "settled"]
        return [verdict for verdict in verdicts if verdict.mark == Mark.FINDING]

    @property
    def trust(self) -> str:
        """How far to trust the answer: whether it has settled, what it rests on, and the checks."""
        return trust.summary(self.headline, self.verdicts)

    @property
    def method(self) -> str:
        """The sentences that say what the answer's numbers are."""
        sentences = [f"Values are means over {self.tail}."]
        if still_changing(self.results):
            sentences.append("That is so short because a schedule changes until the end.")
        elif self.headline.start != HALF:
            sentences.append("That is half of what follows the last time that a setting changes.")
        if self.results.sizes["replica"] > 1:
            sentences.append(
                "Brackets hold 95% intervals over the replicas. Changes are paired, and their "
                "intervals are widened to hold for all the settings that a sentence counts, so "
                "they are wider than in the tables. Cells share their random numbers, so several "
                "that agree are one confirmation."
            )
        else:
            sentences.append("One replica gives no intervals, so raise replicas before citing any.")
        return " ".join(sentences)

    @property
    def glossary(self) -> dict[str, str]:
        """The meaning of each term, with those of this run's own quantities first."""
        meanings = {}
        for quantity in self.quantities:
            if meaning := measurement_of(self.results, quantity.name).meaning:
                meanings[self.wording(quantity.name).name.removeprefix("the ")] = meaning
        return meanings | GLOSSARY

    @property
    def verdicts(self) -> list[Verdict]:
        """The stored verdicts, then those on lost replicas, the prediction and the figures."""
        return [
            *trust.stored_verdicts(self.results),
            *trust.on_lost_replicas(self.headline),
            *trust.on_misses(self.headline),
            *self.figure_warnings,
        ]

    @property
    def doubts(self) -> list[Verdict]:
        """The verdicts that a reader should not miss."""
        calm = Mark.OK, Mark.NOT_JUDGED, Mark.FINDING
        return [verdict for verdict in self.verdicts if verdict.mark not in calm]

    @property
    def checks(self) -> str:
        """The names of the checks that ask for no attention."""
        sentences = []
        for mark, opening in ((Mark.OK, "These checks pass"), (Mark.NOT_JUDGED, "Not judged here")):
            if names := [verdict.in_a_list for verdict in self.verdicts if verdict.mark == mark]:
                sentences.append(f"{opening}: {listed(names, most=len(names))}.")
        return " ".join(sentences)

    def table(self, rows: int) -> pd.DataFrame:
        """Return the headline values of the first cells as text, after a column for each axis."""
        runs = self.results.to_dataset()
        has_no_mean, replicas = mostly_diverged(runs), runs.sizes["replica"]
        cells = list(np.ndindex(has_no_mean.shape))[:rows]
        columns = {
            name: list(map(label_text, labels[:rows].tolist()))
            for name, labels in label_columns(self.results).items()
        }
        for quantity in self.quantities:
            counts, entries = quantity.values.count("replica").values, []
            for at in cells:
                entry = str(Estimate.at(quantity.estimates, at))
                if has_no_mean.values[at]:
                    entry = "diverged"
                if 0 < counts[at] < replicas:
                    entry += f" [{counts[at]} of {replicas}]"
                entries.append(entry)
            columns[quantity.name] = entries
        return pd.DataFrame(columns)

    def _explain_parts(self, leading: Parts, *others: Parts) -> Explanation:
        """Word how the noise's effect on each quantity splits."""

        def sentences(parts: Parts) -> list[str]:
            wording = self.wording(parts.quantity)
            examples = (answer.of_split(split, wording) for split in parts.examples.values())
            return [answer.of_parts(parts, wording), *examples]

        sentence, *examples = sentences(leading)
        further = [" ".join(sentences(parts)) for parts in others]
        return Explanation("each part of the noise", sentence, examples, further)

    def _explain(self, axis: str, leading: Effect, *others: Effect) -> Explanation:
        """Word one cause's effects on each quantity. Without an `axis`, it is the noise itself."""

        def sentences(effect: Effect, wording: Wording) -> list[str]:
            if axis:
                sentence = answer.of_key(effect, axis, wording)
            else:
                sentence = answer.of_noise(effect, wording)
            return [sentence, *answer.examples(effect, wording, axis)]

        sentence, *examples = sentences(leading, self.wording(leading.quantity))
        for swept in self.headline.axes:
            if swept.name == axis and (names := [other.name for other in swept.companions]):
                sentence += f" The sweep moves {listed(names)} with {axis}."
        further = [" ".join(sentences(e, self.wording(e.quantity).by_name())) for e in others]
        return Explanation(axis or "the noise", sentence, examples, further)
