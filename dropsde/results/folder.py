"""The results folder."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr
from filelock import FileLock, Timeout

from dropsde.errors import Failure, InputError, ScenarioError
from dropsde.files import remove_leftovers, replacing
from dropsde.results.cells import FolderStore
from dropsde.results.netcdf import RESULTS_FILE, opened, write_netcdf
from dropsde.results.summary import as_csv, summary
from dropsde.scenario import Scenario
from dropsde.scenario.loading import parse
from dropsde.scenario.overrides import leaves
from dropsde.scenario.settings import Block
from dropsde.scenario.yaml_text import Document

LOG_FILE = "dropsde-errors.log"
_REMEDY = "Choose another folder with --out, or replace them with --overwrite."


class ResultsFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.cells = FolderStore(self.path / "cells")
        self._claim = self.cells.unfinished / "claim.json"
        self.report = self.path / "report.html"
        self.figures = self.path / "figures"
        self._figure_list = self.figures / ".drawn"

    @contextmanager
    def claimed(
        self, scenario: Scenario, keys: Iterable[str], overwrite: bool, replaced: Iterable[str] = ()
    ) -> Iterator[None]:
        """Hold the folder for one run of the jobs `keys`, which take the place of `replaced`."""
        starts = {cell.start for cell in scenario.cells.values()}
        if any(start and Path(start).resolve() == self.path.resolve() for start in starts):
            remedy = "Give the continuation a folder of its own, with --out."
            raise ScenarioError(
                f"a run cannot replace the results it starts from. {remedy}", "start"
            )
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give a folder for the results.")
        claim = {"scenario": scenario.to_yaml(), "cell_keys": " ".join(keys)}
        if not overwrite:
            self._refuse_strangers()
        self.cells.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.cells.folder / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            remedy = "Wait for it, or choose another folder with --out."
            raise InputError(f"{self.path}: another run is writing here. {remedy}") from None
        try:
            for folder in (self.path, self.figures, *self.cells.folder.glob("*/")):
                remove_leftovers(folder)
            if not overwrite:
                self._refuse_to_lose(claim, replaced)
            with replacing(self._claim) as temporary:
                temporary.write_text(json.dumps(claim), encoding="utf-8")
            yield
        finally:
            lock.release()

    def save(self, results: xr.DataTree, reused_all: bool) -> None:
        """Figures and a report that show anything else are removed."""
        resolved = self.path / "scenario.yaml"
        if not (
            reused_all
            and resolved.exists()
            and resolved.read_bytes() == results.attrs["scenario"].encode()
        ):
            self._remove_figures()
        with replacing(self.path / RESULTS_FILE) as temporary:
            write_netcdf(results, temporary)
        texts = {
            "scenario.yaml": results.attrs["scenario"],
            "summary.csv": as_csv(summary(results)),
        }
        for name, text in texts.items():
            with replacing(self.path / name) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def log(self, failures: Iterable[Failure]) -> None:
        """Keep the tracebacks of this run's crashes, in place of those of the run before."""
        (self.path / LOG_FILE).unlink(missing_ok=True)
        if text := "\n".join(dict.fromkeys(failure.traceback for failure in failures)):
            with replacing(self.path / LOG_FILE) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def tidy(self, keys: Iterable[str], overwritten: bool) -> None:
        """Remove what no later run can use, now that the results are saved."""
        shutil.rmtree(self.cells.unfinished, ignore_errors=True)
        if overwritten:
            self.cells.keep_only(keys)

    def list_figures(self, paths: Iterable[Path]) -> None:
        """Note which figures show the present results. Other files in figures/ are the user's."""
        with replacing(self._figure_list) as temporary:
            names = dict.fromkeys([*self._listed_figures(), *(path.name for path in paths)])
            temporary.write_text("\n".join(names), encoding="utf-8")

    def _remove_figures(self) -> None:
        for name in self._listed_figures():
            (self.figures / Path(name).name).unlink(missing_ok=True)
        self._figure_list.unlink(missing_ok=True)
        self.report.unlink(missing_ok=True)

    def _listed_figures(self) -> list[str]:
        listed = self._figure_list
        return listed.read_text(encoding="utf-8").splitlines() if listed.exists() else []

    def _refuse_strangers(self) -> None:
        if not (self.cells.folder.exists() or (self.path / RESULTS_FILE).exists()):
            for name in ("scenario.yaml", "summary.csv", "report.html"):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} holds other files, such as {name}. {_REMEDY}")

    def _refuse_to_lose(self, claim: dict[str, str], replaced: Iterable[str]) -> None:
        held, wanted = {}, {*claim["cell_keys"].split(), *replaced}
        if (self.path / RESULTS_FILE).exists():
            with opened(self.path / RESULTS_FILE, _REMEDY) as stored:
                held["the results"] = {name: stored.attrs[name] for name in claim}
        if self._claim.exists():
            unfinished = json.loads(self._claim.read_bytes())
            saved = any(
                (self.cells.folder / key).exists() for key in unfinished["cell_keys"].split()
            )
            if saved or self.cells.has_checkpoint():
                held["an unfinished run"] = unfinished
        for what, other in held.items():
            old, new = (_settings(each["scenario"]) for each in (other, claim))
            if (
                not wanted.issuperset(other["cell_keys"].split())
                or old["replicas"] > new["replicas"]
            ):
                changed = [key for key in old | new if old.get(key) != new.get(key)]
                cause = ", ".join(changed[:3]) or "the data, the engine or the version"
                raise InputError(f"{self.path} holds {what} of other settings ({cause}). {_REMEDY}")


def _settings(text: str) -> Block:
    """Return a stored scenario's values by dotted key, with the defaults of this release."""
    return leaves(Document(parse(text, "the stored scenario", {}).to_yaml(), "").value)
