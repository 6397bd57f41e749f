"""Two runs side by side: the settings that differ, paired differences, and overlaid figures."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from dropsde.errors import InputError, printable
from dropsde.files import replacing
from dropsde.report import answer
from dropsde.report.answer import Wording
from dropsde.report.figures.rendered import files_by_name, on_missing_letters
from dropsde.report.glossary import FirstUses
from dropsde.report.html.page import embedded, name_of, template
from dropsde.report.html.tables import table_of
from dropsde.report.overview import Overview
from dropsde.report.terminal import fitted, wrapped
from dropsde.results import ownership
from dropsde.results.changes import differing, settings_of
from dropsde.results.effects import Effect
from dropsde.results.folder import ResultsFolder
from dropsde.results.headline import Quantity, substeps_of
from dropsde.results.netcdf import as_results
from dropsde.results.ownership import FigureFiles
from dropsde.results.statistics import Estimate, student_interval
from dropsde.results.summary import as_csv
from dropsde.results.tails import tail_start
from dropsde.results.tree import headline_of, scenario_of, selected, swept_dimensions
from dropsde.scenario.settings import Block
from dropsde.wording import counted, label_text, listed, tail_in_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_QUANTITIES, MAX_ROWS = 3, 20
# What two runs are called if their folders do not name them.
_DEFAULT_NAMES = "the first run", "the second run"
_MAX_KEYS_IN_A_SENTENCE = 4
_CAPTIONS = {
    "both_against_time": "A few cells of both runs are drawn against time, with 95% intervals.",
    "both_across_the_sweep": "Both runs are drawn across their sweep, with 95% intervals.",
}
Run = xr.DataTree | str | os.PathLike[str]


def compare(first: Run, second: Run) -> "Comparison":
    """Compare two results, or two results folders, in the cells and replicas that they share.

    A key that only one of them sweeps is held at the other's value, if the sweep has that value.
    Otherwise each of its values is compared with the other run.
    """
    trees = as_results(first), as_results(second)
    before, after = map(_settings, trees)
    keys = pd.Index(differing(before, after), name="key")
    columns = {"first": [before.get(k) for k in keys], "second": [after.get(k) for k in keys]}
    replicas = {"replica": np.intersect1d(trees[0].dataset["replica"], trees[1].dataset["replica"])}
    return Comparison(
        selected(trees[0], replicas | _shared_labels(trees[0], trees[1], after)),
        selected(trees[1], replicas | _shared_labels(trees[1], trees[0], before)),
        pd.DataFrame(columns, keys, dtype=object),
        _names(first, second),
        (Overview(trees[0]), Overview(trees[1])),
    )


@dataclass(frozen=True)
class Comparison:
    """Two runs, reduced to the cells and replicas that they share. Print it for the verdict."""

    first: xr.DataTree
    second: xr.DataTree
    # The keys that differ, with the columns `first` and `second`.
    settings: pd.DataFrame
    names: tuple[str, str]
    # Of the whole runs, so that each line on trust is the one in that run's own report.
    overviews: tuple[Overview, Overview] = field(compare=False)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """A table with a row for each cell and headline quantity.

        It has the two tail means, and the second less the first as `difference`, with the ends of
        its paired 95% interval. All three are over the `replicas` that have a value in both runs.
        """
        frames = []
        for name, (first, second) in self._tail_means.items():
            paired, in_both = student_interval(second - first), (second - first).notnull()
            columns = {
                "first": first.where(in_both).mean("replica"),
                "second": second.where(in_both).mean("replica"),
                "difference": paired["mean"],
                "difference_low": paired["low"],
                "difference_high": paired["high"],
                "replicas": in_both.sum("replica"),
            }
            table = xr.Dataset(columns).expand_dims(quantity=[name])
            frames.append(table.to_dataframe(["quantity", *paired["mean"].dims]).reset_index())
        return self._with_companions(pd.concat(frames, ignore_index=True))

    @cached_property
    def effects(self) -> list[Effect]:
        """For each quantity, the cells in which it rises or falls between the two runs."""
        return [
            Quantity(self.first, name, self._tail_start).change(first, second, "run")
            for name, (first, second) in self._tail_means.items()
        ]

    def plot(self, width: float | None = None) -> dict[str, "Figure"]:
        """Draw the headline quantities of both runs, against time and across the sweep."""
        from dropsde.report.figures.variable import overlays  # matplotlib is slow to import.

        runs = dict(zip(self.names, (self.first, self.second), strict=True))
        return overlays(runs, list(self._tail_means), self._tail_start, width)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the figures, the differences and a page that shows them, and return the page."""
        from dropsde.report.figures.gallery import rendered  # matplotlib is slow to import.

        page, table = Path(folder) / "comparison.html", Path(folder) / "comparison.csv"
        ResultsFolder(folder).refuse_foreign(page, ownership.is_report)
        ResultsFolder(folder).refuse_foreign(table, ownership.is_comparison)
        figures = {name: rendered(figure, _CAPTIONS[name]) for name, figure in self.plot().items()}
        FigureFiles(Path(folder) / "figures").write(files_by_name(figures))
        first, second = self._names_in_a_sentence
        settings, differences = self._settings_as_text(), self._differences_as_text()
        note = (
            f"The columns first and second are {first} and {second}. The difference is the second "
            "less the first, and difference_low and difference_high are its paired 95% interval."
        )
        paragraphs = self._paragraphs()
        html = template("comparison.html.jinja").render(
            name=" against ".join(reversed(self.names)),
            lead=[self._what_differs(), *(sentences[0] for sentences in paragraphs)],
            paragraphs=[
                *(" ".join(sentences) for sentences in paragraphs),
                *map(str, on_missing_letters(figure.missing for figure in figures.values())),
            ],
            method=self._method(),
            runs=dict(zip((first, second), self.overviews, strict=True)),
            first_uses=FirstUses(self.overviews[0].glossary),
            figures=[embedded(name, figure) for name, figure in figures.items()],
            settings=table_of("Settings that differ", settings, ["key"], settings, "settings.csv"),
            differences=table_of(
                f"Means over {tail_in_words(self._tail_start)}",
                differences,
                list(differences.columns[:-3]),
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
        """Return what the terminal shows: the answer, two tables, and each run's trust."""
        opening = [wrapped(self._what_differs())]
        for sentence, *examples in self._paragraphs():
            opening += [wrapped(sentence), *(wrapped(example, "  ") for example in examples)]
        parts = ["\n".join(opening)]
        if len(settings := self._settings_as_text()):
            parts.append(fitted(settings, least=3))

        table = self._differences_as_text()
        table = table[table["quantity"] == table["quantity"][0]]
        values = fitted(table.head(MAX_ROWS), least=table.shape[1])
        if len(table) > MAX_ROWS:
            values += f"\n... and {len(table) - MAX_ROWS:,} more cells"

        closing = [wrapped(self._method())]
        for name, overview in zip(self._names_in_a_sentence, self.overviews, strict=True):
            closing.append(wrapped(f"Of {name}: {overview.trust}"))
            closing += [wrapped(str(doubt), "  ", "    ") for doubt in overview.doubts]
        return printable("\n\n".join([*parts, values, "\n".join(closing)]))

    def _with_companions(self, table: pd.DataFrame) -> pd.DataFrame:
        """Give each key that moves with an axis a column, after that of the axis.

        If the runs give it different values, each has a column, as in `first_beta`.
        """
        runs = {"first": self.first, "second": self.second}
        common = _common_dimensions(*map(swept_dimensions, runs.values()))
        for key, column in common.items():
            # By the companion's name and the run: its value in each row.
            moving: dict[str, dict[str, pd.Series]] = {}
            for side, tree in runs.items():
                for axis in scenario_of(tree).axes:
                    for other in (
                        axis.companions if axis.key == key and axis.name in tree.dims else ()
                    ):
                        values = table[column].map(
                            dict(zip(axis.labels, other.labels, strict=True))
                        )
                        moving.setdefault(other.name, {})[side] = values
            for name, by_run in reversed(moving.items()):
                agree = len(by_run) == 2 and by_run["first"].equals(by_run["second"])
                named = {f"{side}_{name}": values for side, values in by_run.items()}
                if agree and name not in table:
                    named = {name: by_run["first"]}
                for title, values in reversed(named.items()):
                    table.insert(list(table).index(column) + 1, title, values)
        return table

    @property
    def _names_in_a_sentence(self) -> list[str]:
        return [name if name in _DEFAULT_NAMES else f"run {name}" for name in self.names]

    @cached_property
    def _tail_start(self) -> float:
        return max(tail_start(self.first), tail_start(self.second))

    @cached_property
    def _tail_means(self) -> dict[str, tuple[xr.DataArray, ...]]:
        """Both runs' tail means of each quantity, on the same dimensions (cell..., replica)."""
        trees = self.first, self.second
        names = dict.fromkeys([*headline_of(self.first), *headline_of(self.second), "loss"])
        shared = [name for name in names if all(name in tree.data_vars for tree in trees)]
        common = _common_dimensions(*map(swept_dimensions, trees))

        def on_common_axes(tree: xr.DataTree, name: str) -> xr.DataArray:
            values = Quantity(tree, name, self._tail_start).values.reset_coords(drop=True)
            return values.rename({dim: common[key] for key, dim in swept_dimensions(tree).items()})

        means = {}
        for name in shared[:MAX_QUANTITIES]:
            both = xr.broadcast(*(on_common_axes(tree, name) for tree in trees))
            means[name] = tuple(values.transpose(..., "replica") for values in both)
        return means

    def _what_differs(self) -> str:
        first, second = self._names_in_a_sentence
        if self.settings.empty:
            text = f"The settings of {second} are those of {first}"
            is_same = self.first.attrs.get("data") == self.second.attrs.get("data")
            return f"{text}." if is_same else f"{text}, but the two read different data."
        keys = listed(list(self.settings.index), _MAX_KEYS_IN_A_SENTENCE)
        text = f"The settings of {second} differ from those of {first} in {keys}."
        substeps = [set(substeps_of(tree).values.flat) for tree in (self.first, self.second)]
        if substeps[0] != substeps[1]:
            text += " The solver's sub-steps differ too, which may explain a small difference."
        return text

    def _paragraphs(self) -> list[list[str]]:
        """Return for each quantity a sentence that counts the cells, and then its examples."""
        paragraphs, second = [], self._names_in_a_sentence[1]
        for effect in self.effects:
            wording = Wording.of(self.first, effect.quantity).by_name()
            sentence = answer.of_runs(effect, wording, second)
            paragraphs.append([sentence, *answer.examples(effect, wording)])
        return paragraphs

    def _method(self) -> str:
        """Say what the numbers are, and how their intervals were made."""
        replicas = self.first.sizes["replica"]
        text = f"Values are means over {tail_in_words(self._tail_start)}."
        if replicas == 1:
            return f"{text} One replica gives no interval, so any difference may be chance."
        text += f" Differences are paired over {counted(replicas, 'replica')}"
        if "seed" in self.settings.index:
            text += ", whose seeds differ, which widens their intervals"
        if any(effect.lines > 1 for effect in self.effects):
            text += ". The counts use 95% intervals that hold for all cells at once"
            return f"{text}, and so are wider than the table's."
        return f"{text}. Brackets hold 95% intervals."

    def _settings_as_text(self) -> pd.DataFrame:
        return self._with_run_names(self.settings.map(_setting_text).reset_index())

    def _differences_as_text(self) -> pd.DataFrame:
        """Return `differences` as rounded text: the labels, both levels, and the difference."""
        table, replicas = self.differences, self.first.sizes["replica"]
        ends = table[["difference", "difference_low", "difference_high"]]
        changes = [Estimate(*row) for row in ends.to_numpy()]
        text = table.loc[:, :"first"].iloc[:, :-1].map(label_text)
        for side in ("first", "second"):
            # A level gets as many digits as the paired change beside it.
            levels = zip(changes, table[side], strict=True)
            text[side] = [change.times(1, plus=x - change.mean).value for change, x in levels]
        text["difference"] = [
            f"{change} [{count} of {replicas}]" if 0 < count < replicas else str(change)
            for change, count in zip(changes, table["replicas"], strict=True)
        ]
        return self._with_run_names(text)

    def _with_run_names(self, table: pd.DataFrame) -> pd.DataFrame:
        """Head the two runs' columns with their names, unless another column has such a name."""
        if set(self.names) & set(table):
            return table
        return table.rename(columns=dict(zip(("first", "second"), self.names, strict=True)))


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
    return _DEFAULT_NAMES


def _settings(results: xr.DataTree) -> Block:
    """Return the values by dotted key. Of a selection, a swept key has only the selected ones."""
    scenario = scenario_of(results)
    present = [axis for axis in scenario.coordinates if axis.name in results.coords]
    labels = {axis.key: results.dataset[axis.name].values.squeeze().tolist() for axis in present}
    return settings_of(scenario) | labels


def _setting_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting_text, value)) or "none"
    return "-" if value is None else label_text(value)


def _common_dimensions(first: dict[str, str], second: dict[str, str]) -> dict[str, str]:
    """Give each swept key one dimension's name, from the names that it has in the two runs.

    Two runs may call the same key by different names, and different keys by the same one.
    """
    names = second | first
    taken = list(names.values())
    return {
        key: name if taken.count(name) == 1 else key.replace(".", "_")
        for key, name in names.items()
    }


def _shared_labels(
    results: xr.DataTree, other: xr.DataTree, other_settings: Block
) -> dict[str, object]:
    """Pick the values of each swept key at which `results` can be compared with `other`."""
    picks: dict[str, object] = {}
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
