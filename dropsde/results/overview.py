"""What the terminal, the report and a notebook say of a run. It is computed once for all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.results.answer import Quantity, answer, quantities_of
from dropsde.results.rounding import Estimate, label_text, listed
from dropsde.results.statistics import student_interval
from dropsde.results.tails import snapshots_in_tail
from dropsde.results.tree import (
    FINDING,
    NOT_JUDGED,
    Verdict,
    flagged,
    measurement_of,
    prediction_of,
    verdicts_of,
)

MAX_COLUMNS = 4
# With fewer, a tail mean scatters nearly as widely as one snapshot does.
_ENOUGH_SNAPSHOTS = 8


@dataclass(frozen=True)
class Overview:
    results: xr.DataTree

    @cached_property
    def quantities(self) -> list[Quantity]:
        return quantities_of(self.results)[:MAX_COLUMNS]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return verdicts_of(self.results)

    @cached_property
    def answer(self) -> list[str]:
        """The paragraphs that say what the sweep does, and how well theory predicts it."""
        findings = [each.text for each in self.verdicts if each.mark == FINDING]
        accuracy = [_accuracy(each) for each in self.quantities[:1]]
        return list(filter(None, [*answer(self.quantities), *accuracy, *findings]))

    @property
    def method(self) -> str:
        """The sentences that say what the answer's numbers are."""
        replicas = self.results.sizes["replica"]
        text = "Values are means over the last half of the run" + (
            f" and over {replicas} replicas, with 95% intervals in brackets. Changes are paired, "
            "replica by replica, and one that is picked as the largest has a wider interval than "
            "in the tables. Cells share their random numbers, so several cells that agree are one "
            "confirmation, not several."
            if replicas > 1
            else ". One replica gives no intervals, so raise `replicas` before you cite them."
        )
        if (count := int(snapshots_in_tail(self.results.to_dataset()).min())) < _ENOUGH_SNAPSHOTS:
            text += (
                f" That half holds only {count} snapshot{'s' * (count != 1)}; more `record.points`"
                " would steady the means."
            )
        for each in self.quantities[:1]:
            if meaning := measurement_of(self.results, each.name).meaning:
                text += f" {each.words[0].upper()}{each.words[1:]} is {meaning}."
        return text

    @property
    def doubts(self) -> list[Verdict]:
        """The verdicts that a reader should not miss."""
        quiet = ("ok", NOT_JUDGED, FINDING)
        return [each for each in self.verdicts if each.mark not in quiet]

    @property
    def folded(self) -> list[Verdict]:
        """The verdicts that ask for no attention."""
        return [each for mark in ("ok", NOT_JUDGED) for each in self.verdicts if each.mark == mark]

    @property
    def checks(self) -> str:
        """One line for all the folded verdicts."""
        passed, idle = (
            listed([each.in_a_list for each in self.verdicts if each.mark == mark], 20)
            for mark in ("ok", NOT_JUDGED)
        )
        lead = "These checks pass" if self.doubts else "Every check passes"
        return " ".join(
            filter(None, [passed and f"{lead}: {passed}.", idle and f"Not judged here: {idle}."])
        )

    def table(self, rows: int) -> pd.DataFrame:
        """Return the headline values of the first cells, as text."""
        diverged = self.results.dataset["diverged"].sum("replica")
        cells = list(np.ndindex(diverged.shape))[:rows]
        columns = {
            str(dim): [label_text(diverged[dim].values[at[axis]].item()) for at in cells]
            for axis, dim in enumerate(diverged.dims)
        }
        for each in self.quantities:
            columns[each.name] = [str(Estimate.at(each.estimates, at)) for at in cells]
        if diverged.any():
            columns["diverged"] = [str(diverged.values[at]) for at in cells]
        return pd.DataFrame(columns)


def _accuracy(main: Quantity) -> str:
    """Say how far the simulation lies from the prediction that has the same starts."""
    theory = prediction_of(main.results)
    if theory is None or main.name not in theory:
        return ""
    predicted, outside = main.of_baseline(theory), flagged(theory)
    relative = (main.values - predicted) / predicted.mean("replica")
    misses = student_interval(relative.where(~outside), int((~outside).sum()))
    sizes = abs(misses["mean"].values)
    if not np.isfinite(sizes).any():
        return ""
    at = tuple(map(int, np.unravel_index(np.nanargmax(sizes), sizes.shape)))
    worst, text = Estimate.at(misses, at).as_percent(), "Theory, with no fitted number, predicts"
    if np.isfinite(sizes).sum() == 1:
        text += f" {main.words}; the simulation differs from it by {worst}."
    else:
        text += (
            f" {main.words} to within {np.ceil(100 * np.nanmedian(sizes)):.0f}% in the median "
            f"cell. The simulation differs most at {main.place(at)}, by {worst}."
        )
    if count := int(outside.sum()):
        text += f" Not counted, as beyond the theory's range: {count} of {outside.size} cells."
    return text
