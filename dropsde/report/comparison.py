"""Two runs side by side: the settings that differ, paired differences, and overlaid figures."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.errors import InputError
from dropsde.files import replacing
from dropsde.report.html import Rendered, embedded, table_of, template
from dropsde.results import ownership
from dropsde.results.changes import differing, settings_of
from dropsde.results.figure_files import FigureFiles
from dropsde.results.folder import ResultsFolder
from dropsde.results.glossary import in_words
from dropsde.results.netcdf import as_results
from dropsde.results.rounding import Estimate, label_text
from dropsde.results.statistics import student_interval
from dropsde.results.summary import as_csv
from dropsde.results.tails import tail_mean
from dropsde.results.tree import headline_of, scenario_of
from dropsde.scenario import Scenario

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_QUANTITIES, MAX_ROWS = 3, 40
_CAPTION = "Both runs, with 95% intervals: the first solid and the second dashed."


@dataclass(frozen=True)
class Comparison:
    """Two runs, reduced to the cells and replicas that they share. Print it for the verdict."""

    first: xr.DataTree
    second: xr.DataTree
    # The keys that differ, with the columns `first` and `second`.
    settings: pd.DataFrame

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each cell and headline quantity: the two means over the last half of the run,
        and the second less the first as `difference`, with the ends of its paired 95% interval."""
        frames = []
        for name, (first, second) in self._tails.items():
            paired = student_interval(second - first)
            parts = {"first": first.mean("replica"), "second": second.mean("replica")}
            parts |= {"difference": paired["mean"]}
            parts |= {f"difference_{end}": paired[end] for end in ("low", "high")}
            table = xr.Dataset(parts).expand_dims(quantity=[name])
            frames.append(table.to_dataframe(["quantity", *paired["mean"].dims]).reset_index())
        return pd.concat(frames, ignore_index=True)

    def plot(self, width: float | None = None) -> dict[str, "Figure"]:
        """Draw the headline quantities of both runs, against time and across the sweep."""
        from dropsde.report.overlay import overlays  # matplotlib is slow to import.

        return overlays(self.first, self.second, list(self._tails), width)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the figures, the differences and a page that shows them, and return the page."""
        from dropsde.report.gallery import files_of

        page, table = Path(folder) / "comparison.html", Path(folder) / "comparison.csv"
        ResultsFolder(folder).refuse_foreign(page, ownership.is_report)
        ResultsFolder(folder).refuse_foreign(table, ownership.is_comparison)
        figures = {k: Rendered(files_of(each), _CAPTION, None) for k, each in self.plot().items()}
        files = FigureFiles(Path(folder) / "figures")
        files.write(
            {k + end: data for k, each in figures.items() for end, data in each.files.items()}
        )
        html = template("comparison.html.jinja").render(
            name="Comparison",
            paragraphs=self._sentences(),
            figures=[embedded(name, each) for name, each in figures.items()],
            tables=[
                table_of("Settings that differ", self._settings_as_text()),
                table_of("Means over the last half of the run", self._as_text()),
            ],
        )
        for path, text in {page: html, table: as_csv(self.differences)}.items():
            with replacing(path) as temporary:
                temporary.write_text(text, encoding="utf-8")
        return page

    def __repr__(self) -> str:
        settings, table = self._settings_as_text(), self._as_text()
        parts = ["\n".join(self._sentences())]
        parts += [settings.to_string(index=False)] * bool(len(settings))
        parts += [
            table[table["quantity"] == table["quantity"][0]].to_string(
                index=False, max_rows=MAX_ROWS
            )
        ]
        return "\n\n".join(parts)

    @cached_property
    def _tails(self) -> dict[str, tuple[xr.DataArray, ...]]:
        names = dict.fromkeys([*headline_of(self.first), *headline_of(self.second), "loss"])
        groups = self.first.to_dataset(), self.second.to_dataset()
        shared = [name for name in names if all(name in each for each in groups)]
        return {
            name: xr.broadcast(*(tail_mean(g, name).reset_coords(drop=True) for g in groups))
            for name in shared[:MAX_QUANTITIES]
        }

    def _sentences(self) -> list[str]:
        count = self.first.sizes["replica"]
        sentences = [] if len(self.settings) else ["The two runs have the same settings."]
        sentences += [self._verdict(name) for name in self._tails]
        if count == 1:
            return [*sentences, "One replica gives no interval, so any difference may be chance."]
        seeds, is_picked = "seed" in self.settings.index, self.first["diverged"].size > count
        return [
            *sentences,
            f"Differences are paired over {count} replicas, "
            + (
                "whose seeds differ, which widens their 95% intervals."
                if seeds
                else "with 95% intervals."
            )
            + " Above, they are widened for picking the largest." * is_picked,
        ]

    def _verdict(self, name: str) -> str:
        first, second = self._tails[name]
        words, paired = in_words(self.first[name].attrs["long_name"]), second - first
        if paired.isnull().all():
            return f"The {words} cannot be compared, because no path ended in both runs."
        if not paired.fillna(0).any():
            return f"The {words} is the same in both."
        # The cell is picked for its large difference, so the interval allows for all of them.
        changes = student_interval(paired, paired.size // paired.sizes["replica"])
        clear = ((changes["low"] > 0) | (changes["high"] < 0)).values
        sizes = abs(changes["mean"].values)
        at = np.unravel_index(np.nanargmax(sizes * clear if clear.any() else sizes), sizes.shape)
        cell = changes["mean"][at]
        labels = ", ".join(f"{k}={label_text(v.item())}" for k, v in cell.coords.items())
        change, where = Estimate.at(changes, tuple(map(int, at))), f" at {labels}" * bool(labels)
        if not clear.any():
            return f"The {words} does not clearly differ: the largest change is {change}{where}."
        side, most = "higher" if change.mean > 0 else "lower", ", most of all" * (sizes.size > 1)
        return f"The {words} is {side} in the second run{most}{where}: a change of {change}."

    def _settings_as_text(self) -> pd.DataFrame:
        return self.settings.map(_setting_text).reset_index()

    def _as_text(self) -> pd.DataFrame:
        table = self.differences
        changes = [Estimate(*row) for row in table.iloc[:, -3:].to_numpy()]
        texts = table.iloc[:, :-5].map(label_text)
        for side in ("first", "second"):
            levels = zip(changes, table[side], strict=True)
            texts[side] = [each.times(1, plus=level - each.mean).value for each, level in levels]
        return texts.assign(difference=list(map(str, changes)))


def compare(
    first: xr.DataTree | str | os.PathLike[str], second: xr.DataTree | str | os.PathLike[str]
) -> Comparison:
    """Compare two results, or two results folders, in the cells and replicas that they share.

    A key that only one of them sweeps is held at the other's value, if the sweep has that value.
    Otherwise each of its values is compared with the other run.
    """
    trees = [as_results(first), as_results(second)]
    scenarios = [scenario_of(each) for each in trees]
    own, other = map(settings_of, scenarios)
    keys = pd.Index(differing(own, other), name="key")
    columns = {"first": [own.get(k) for k in keys], "second": [other.get(k) for k in keys]}
    replicas = np.intersect1d(trees[0].dataset["replica"], trees[1].dataset["replica"])
    shared = [
        tree.sel({"replica": replicas} | _shared_labels(tree, scenario, *theirs))
        for tree, scenario, theirs in zip(
            trees, scenarios, [(trees[1], other), (trees[0], own)], strict=True
        )
    ]
    return Comparison(*shared, pd.DataFrame(columns, keys, dtype=object))  # type: ignore[call-arg]


def _setting_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(label_text, value)) or "none"
    return "-" if value is None else label_text(value)


def _shared_labels(
    tree: xr.DataTree, scenario: Scenario, other: xr.DataTree, settings: dict[str, Any]
) -> dict[str, Any]:
    picks: dict[str, Any] = {}
    for axis in scenario.axes:
        if axis.name not in tree.dims:
            continue
        own = tree.dataset[axis.name].values.tolist()
        if axis.name in other.dims:
            theirs = other.dataset[axis.name].values.tolist()
            picks[axis.name] = sorted(set(own) & set(theirs))
            if len(own) == len(theirs) == 1:
                picks[axis.name] = own[0]
            elif not picks[axis.name]:
                raise InputError(
                    f"Both runs sweep {axis.key}, but over different values, so no cells match. "
                    "Give them a value in common, or pick one of each with "
                    f"results.sel({axis.name}=...)."
                )
        elif settings.get(axis.key) in own:
            picks[axis.name] = settings[axis.key]
    return picks
