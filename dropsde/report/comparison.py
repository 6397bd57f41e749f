"""Two runs side by side: the settings that differ, paired differences, and overlaid figures."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.errors import InputError, printable
from dropsde.files import replacing
from dropsde.report import answer
from dropsde.report.answer import Term
from dropsde.report.html.page import FirstUses, embedded, name_of, on_letters, template
from dropsde.report.html.tables import table_of
from dropsde.report.overview import Overview
from dropsde.report.terminal import fitted, wrapped
from dropsde.results import ownership
from dropsde.results.changes import differing, settings_of
from dropsde.results.effects import Effect
from dropsde.results.folder import ResultsFolder
from dropsde.results.headline import Quantity
from dropsde.results.netcdf import as_results
from dropsde.results.ownership import FigureFiles
from dropsde.results.statistics import Estimate, student_interval
from dropsde.results.summary import as_csv
from dropsde.results.tails import tail_start
from dropsde.results.tree import headline_of, scenario_of, selected, swept_dimensions
from dropsde.wording import counted, label_text, listed, tail_in_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_QUANTITIES, MAX_ROWS = 3, 20
_NAMELESS = "the first run", "the second run"
_SHOWN_KEYS = 4
_CAPTIONS = {
    "both_against_time": "A few cells of both runs are drawn against time, with 95% intervals.",
    "both_across_the_sweep": "Both runs are drawn across their sweep, with 95% intervals.",
}
Run = xr.DataTree | str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    """Two runs, reduced to the cells and replicas that they share. Print it for the verdict."""

    first: xr.DataTree
    second: xr.DataTree
    # The keys that differ, with the columns `first` and `second`.
    settings: pd.DataFrame
    names: tuple[str, str] = _NAMELESS

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A row for each cell and headline quantity: the two tail means, and the second less the
        first as `difference`, with the ends of its paired 95% interval. All three are over the
        `replicas` that have a value in both runs."""
        frames = []
        for name, (first, second) in self._tails.items():
            paired, both = student_interval(second - first), (second - first).notnull()
            parts = {"first": first.where(both), "second": second.where(both)}
            parts = {side: values.mean("replica") for side, values in parts.items()}
            parts |= {"difference": paired["mean"]}
            parts |= {f"difference_{end}": paired[end] for end in ("low", "high")}
            table = xr.Dataset(parts | {"replicas": both.sum("replica")})
            table = table.expand_dims(quantity=[name])
            frames.append(table.to_dataframe(["quantity", *paired["mean"].dims]).reset_index())
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def effects(self) -> list[Effect]:
        """For each quantity, the cells in which it rises or falls between the two runs."""
        return [
            Quantity(self.first, name, self._start).change(first, second, "run")
            for name, (first, second) in self._tails.items()
        ]

    def plot(self, width: float | None = None) -> dict[str, "Figure"]:
        """Draw the headline quantities of both runs, against time and across the sweep."""
        from dropsde.report.figures.overlay import overlays  # matplotlib is slow to import.

        runs = dict(zip(self.names, (self.first, self.second), strict=True))
        return overlays(runs, list(self._tails), self._start, width)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the figures, the differences and a page that shows them, and return the page."""
        from dropsde.report.figures.gallery import rendered

        page, table = Path(folder) / "comparison.html", Path(folder) / "comparison.csv"
        ResultsFolder(folder).refuse_foreign(page, ownership.is_report)
        ResultsFolder(folder).refuse_foreign(table, ownership.is_comparison)
        figures = {name: rendered(each, _CAPTIONS[name]) for name, each in self.plot().items()}
        FigureFiles(Path(folder) / "figures").write(
            {name + end: data for name, each in figures.items() for end, data in each.files.items()}
        )
        first, second = self._spoken
        settings, text = self._settings_as_text(), self._as_text()
        note = (
            f"The columns first and second are {first} and {second}. The difference is the second "
            "less the first, and difference_low and difference_high are its paired 95% interval."
        )
        labels = list(text.columns[:-3])
        html = template("comparison.html.jinja").render(
            name=" against ".join(reversed(self.names)),
            lead=[self._what_differs(), *(sentences[0] for sentences in self._accounts())],
            paragraphs=[
                *(" ".join(sentences) for sentences in self._accounts()),
                *map(str, on_letters(figure.missing for figure in figures.values())),
            ],
            method=self._method(),
            runs=self._overviews,
            first_uses=FirstUses(self._overviews[first].glossary),
            figures=[embedded(name, figure) for name, figure in figures.items()],
            settings=table_of("Settings that differ", settings, ["key"], settings, "settings.csv"),
            differences=table_of(
                f"Means over {tail_in_words(self._start)}",
                text,
                labels,
                self.differences,
                table.name,
                note,
            ),
        )
        for path, content in {page: html, table: as_csv(self.differences)}.items():
            with replacing(path) as temporary:
                temporary.write_text(content, encoding="utf-8", errors="replace")
        return page

    def __repr__(self) -> str:
        told = [self._what_differs()]
        for sentence, *examples in self._accounts():
            told += [wrapped(sentence), *(wrapped(example, "  ") for example in examples)]
        settings, table = self._settings_as_text(), self._as_text()
        table = table[table["quantity"] == table["quantity"][0]]
        values = fitted(table.head(MAX_ROWS), least=table.shape[1])
        if len(table) > MAX_ROWS:
            values += f"\n... and {len(table) - MAX_ROWS:,} more cells"
        trust = []
        for name, overview in self._overviews.items():
            trust.append(wrapped(f"Of {name}: {overview.trust}"))
            trust += [wrapped(str(doubt), "  ", "    ") for doubt in overview.doubts]
        parts = ["\n".join([wrapped(told[0]), *told[1:]])]
        parts += [fitted(settings, least=3)] if len(settings) else []
        parts += [values, "\n".join([wrapped(self._method()), *trust])]
        return printable("\n\n".join(parts))

    @property
    def _spoken(self) -> list[str]:
        """The runs' names as a sentence uses them."""
        return [name if name in _NAMELESS else f"run {name}" for name in self.names]

    @cached_property
    def _start(self) -> float:
        return max(tail_start(self.first), tail_start(self.second))

    @cached_property
    def _overviews(self) -> dict[str, Overview]:
        return dict(zip(self._spoken, map(Overview, (self.first, self.second)), strict=True))

    @cached_property
    def _tails(self) -> dict[str, tuple[xr.DataArray, ...]]:
        """Both runs' tail means of each quantity, on the same axes."""
        trees = self.first, self.second
        names = dict.fromkeys([*headline_of(self.first), *headline_of(self.second), "loss"])
        shared = [name for name in names if all(name in tree.data_vars for tree in trees)]
        common = _common_names(*map(swept_dimensions, trees))

        def on_common_axes(tree: xr.DataTree, name: str) -> xr.DataArray:
            values = Quantity(tree, name, self._start).values.reset_coords(drop=True)
            return values.rename({dim: common[key] for key, dim in swept_dimensions(tree).items()})

        tails = {}
        for name in shared[:MAX_QUANTITIES]:
            both = xr.broadcast(*(on_common_axes(tree, name) for tree in trees))
            tails[name] = tuple(values.transpose(..., "replica") for values in both)
        return tails

    def _what_differs(self) -> str:
        first, second = self._spoken
        if self.settings.empty:
            text = f"The settings of {second} are those of {first}"
            is_same = self.first.attrs.get("data") == self.second.attrs.get("data")
            return f"{text}." if is_same else f"{text}, but the two read different data."
        keys = listed(list(self.settings.index), _SHOWN_KEYS)
        return f"The settings of {second} differ from those of {first} in {keys}."

    def _accounts(self) -> list[list[str]]:
        """For each quantity, a sentence that counts the cells, and then their examples."""
        accounts = []
        for effect in self.effects:
            term = Term(Quantity(self.first, effect.quantity, self._start).words)
            accounts.append(
                [answer.of_runs(effect, term, self._spoken[1]), *answer.examples(effect, term)]
            )
        return accounts

    def _method(self) -> str:
        count = self.first.sizes["replica"]
        text = f"Values are means over {tail_in_words(self._start)}."
        if count == 1:
            return f"{text} One replica gives no interval, so any difference may be chance."
        text += f" Differences are paired over {counted(count, 'replica')}"
        if "seed" in self.settings.index:
            text += ", whose seeds differ, which widens their intervals"
        if any(effect.lines > 1 for effect in self.effects):
            text += ". The counts use 95% intervals that hold for all cells at once"
            return f"{text}, and so are wider than the table's."
        return f"{text}. Brackets hold 95% intervals."

    def _settings_as_text(self) -> pd.DataFrame:
        table = self.settings.map(_setting_text).reset_index()
        return table.rename(columns=self._headings(table))

    def _as_text(self) -> pd.DataFrame:
        table, replicas = self.differences, self.first.sizes["replica"]
        ends = table[["difference", "difference_low", "difference_high"]]
        changes = [Estimate(*row) for row in ends.to_numpy()]
        text = table.loc[:, :"first"].iloc[:, :-1].map(label_text)
        for side in ("first", "second"):
            levels = zip(changes, table[side], strict=True)
            text[side] = [change.times(1, plus=x - change.mean).value for change, x in levels]
        text["difference"] = [
            f"{change} [{count} of {replicas}]" if 0 < count < replicas else str(change)
            for change, count in zip(changes, table["replicas"], strict=True)
        ]
        return text.rename(columns=self._headings(text))

    def _headings(self, table: pd.DataFrame) -> dict[str, str]:
        """Head the two runs' columns with their names, unless another column has such a name."""
        if set(self.names) & set(table):
            return {}
        return dict(zip(("first", "second"), self.names, strict=True))


def compare(first: Run, second: Run) -> Comparison:
    """Compare two results, or two results folders, in the cells and replicas that they share.

    A key that only one of them sweeps is held at the other's value, if the sweep has that value.
    Otherwise each of its values is compared with the other run.
    """
    trees = [as_results(first), as_results(second)]
    before, after = map(_settings, trees)
    keys = pd.Index(differing(before, after), name="key")
    columns = {"first": [before.get(k) for k in keys], "second": [after.get(k) for k in keys]}
    replicas = {"replica": np.intersect1d(trees[0].dataset["replica"], trees[1].dataset["replica"])}
    return Comparison(
        selected(trees[0], replicas | _shared_labels(trees[0], trees[1], after)),
        selected(trees[1], replicas | _shared_labels(trees[1], trees[0], before)),
        pd.DataFrame(columns, keys, dtype=object),
        _names(first, second),
    )


def _names(*runs: Run) -> tuple[str, str]:
    """Name two runs by their folders, and by the folders above those if that is needed."""
    paths = [Path(run).resolve() for run in runs if not isinstance(run, xr.DataTree)]
    if len(paths) == len(runs):
        first, second = (path.parent if path.is_file() else path for path in paths)
        if first.name != second.name:
            return name_of(first), name_of(second)
        if first.parent.name != second.parent.name:
            name = name_of(first)
            return f"{name_of(first.parent)}/{name}", f"{name_of(second.parent)}/{name}"
    return _NAMELESS


def _settings(results: xr.DataTree) -> dict[str, Any]:
    """Return the values by dotted key. Of a selection, a swept key has only the selected ones."""
    scenario = scenario_of(results)
    present = [axis for axis in scenario.axes if axis.name in results.coords]
    labels = {axis.key: results.dataset[axis.name].values.squeeze().tolist() for axis in present}
    return settings_of(scenario) | labels


def _setting_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting_text, value)) or "none"
    return "-" if value is None else label_text(value)


def _common_names(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    """Give each swept key one name, from the names of its dimensions in the two runs.

    Two runs may call the same key by different names, and different keys by the same one.
    """
    names = second | first
    taken = list(names.values())
    return {
        key: name if taken.count(name) == 1 else key.replace(".", "_")
        for key, name in names.items()
    }


def _shared_labels(
    results: xr.DataTree, other: xr.DataTree, other_settings: dict[str, Any]
) -> dict[str, Any]:
    """Pick the values of each swept key at which `results` can be compared with `other`."""
    picks: dict[str, Any] = {}
    for key, dim in swept_dimensions(results).items():
        labels = results.dataset[dim].values.tolist()
        if key not in swept_dimensions(other):
            if other_settings.get(key) in labels:
                picks[dim] = other_settings[key]
            continue
        other_labels = other.dataset[swept_dimensions(other)[key]].values.tolist()
        if len(labels) == len(other_labels) == 1:
            picks[dim] = labels[0]
        elif common := set(labels) & set(other_labels):
            picks[dim] = sorted(common)
        else:
            raise InputError(
                f"Both runs sweep {key}, but over different values, so no cells match. Give them "
                f"a value in common, or pick one of each with results.sel({dim}=...)."
            )
    return picks
