"""The results folder."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import xarray as xr
from filelock import FileLock, Timeout

from dropsde.errors import Failure, InputError, ScenarioError
from dropsde.files import remove_leftovers, replacing
from dropsde.results import ownership
from dropsde.results.cells import FolderStore
from dropsde.results.changes import keys_that_lose
from dropsde.results.figure_files import FigureFiles
from dropsde.results.netcdf import RESULTS_FILE, stored_attributes, write_netcdf
from dropsde.results.summary import as_csv, summary
from dropsde.scenario import Scenario
from dropsde.scenario.loading import parse
from dropsde.version import source_digest

LOG_FILE = "dropsde-errors.log"
_REMEDY = "Choose another folder with --out, or replace them with --overwrite."
Claim = dict[str, str]


class ResultsFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.cells = FolderStore(self.path / "cells")
        self.figures = FigureFiles(self.path / "figures")
        self.report = self.path / "report.html"
        self._claim = self.cells.unfinished / "claim.json"
        self._results, self._summary = self.path / RESULTS_FILE, self.path / "summary.csv"
        self._scenario = self.path / "scenario.yaml"
        self._stored: Claim = {}
        self._reads_scenario = False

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
        self._reads_scenario = scenario.was_read_from(self._scenario)
        self._read_stored(tolerant=True)
        self._refuse_strangers(ownership.inputs_of(scenario))
        self.cells.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.cells.folder / "lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            remedy = "Wait for it, or choose another folder with --out."
            raise InputError(f"{self.path}: another run is writing here. {remedy}") from None
        try:
            for folder in (self.path, self.figures.path, *self.cells.folder.glob("*/")):
                remove_leftovers(folder)
            # Again, since another run may have ended before this one got the lock.
            self._read_stored(tolerant=overwrite)
            if not overwrite:
                self._refuse_to_lose(scenario, {*claim["cell_keys"].split(), *replaced})
            with replacing(self._claim) as temporary:
                temporary.write_text(json.dumps(claim), encoding="utf-8")
            yield
        finally:
            lock.release()

    def holds(self, scenario: Scenario, keys: Iterable[str], figures: bool) -> bool:
        """Tell whether this very code has already finished this scenario here, with no crash."""
        wanted = {"scenario": scenario.to_yaml(), "cell_keys": " ".join(keys)}
        wanted |= {"source": source_digest()}
        if not wanted.items() <= self._stored.items() or (self.path / LOG_FILE).exists():
            return False
        if not all(path.exists() for path in (self._summary, self._scenario, self.report)):
            return False
        return not figures or (
            self.figures.are_complete and b"<figure>" in self.report.read_bytes()
        )

    def save(self, results: xr.DataTree, reused_all: bool) -> None:
        """Write the results. The report goes, and figures of other results become outdated."""
        texts = self._stored.get("scenario"), results.attrs["scenario"]
        old, new = (text and parse(text, "", {}).override({"analyses": []}) for text in texts)
        if not (reused_all and old == new):
            self.figures.outdate()
        self.report.unlink(missing_ok=True)
        with replacing(self._results) as temporary:
            write_netcdf(results, temporary)
        files = {self._summary: as_csv(summary(results))}
        if not self._reads_scenario:
            files[self._scenario] = results.attrs["scenario"]
        for path, text in files.items():
            with replacing(path) as temporary:
                temporary.write_text(text, encoding="utf-8")

    def log(self, failures: Iterable[Failure], keep: bool = False) -> None:
        """Store the tracebacks of crashes, in place of the earlier ones unless told to `keep`."""
        path, texts = self.path / LOG_FILE, [failure.traceback for failure in failures]
        if keep and path.exists():
            texts.insert(0, path.read_text(encoding="utf-8"))
        path.unlink(missing_ok=True)
        if texts:
            with replacing(path) as temporary:
                temporary.write_text("\n".join(dict.fromkeys(texts)), encoding="utf-8")

    def tidy(self, keys: Iterable[str] = (), overwritten: bool = False) -> None:
        """Remove what no later run can use, now that the results are saved."""
        shutil.rmtree(self.cells.unfinished, ignore_errors=True)
        if overwritten:
            self.cells.keep_only(keys)

    def refuse_foreign(self, path: Path, is_own: Callable[[Path], bool]) -> None:
        """Raise an error if a file is in the way that dropsde did not write."""
        if path.exists() and not (path.is_file() and is_own(path)):
            raise InputError(
                f"{self.path} holds other files: dropsde did not write this {path.name}, and does "
                "not replace it. Move it, or choose another folder."
            )

    def _read_stored(self, tolerant: bool) -> None:
        self._stored = {}
        if self._results.exists():
            with suppress(*[InputError] * tolerant):
                self._stored = stored_attributes(self._results, _REMEDY)

    def _unfinished(self) -> Claim:
        """Return the claim of a run that did not finish. A damaged one claims nothing."""
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            claim = json.loads(self._claim.read_bytes())
            claim = {name: str(claim[name]) for name in ("scenario", "cell_keys")}
            parse(claim["scenario"], "", {})
            return claim
        return {}

    def _refuse_strangers(self, inputs: set[Path]) -> None:
        """Even --overwrite replaces only what a run wrote, and nothing that this run reads."""
        stored = [each.get("scenario", "") for each in (self._stored, self._unfinished()) if each]
        is_own: dict[Path, Callable[[Path], bool]] = {
            self._results: ownership.is_results,
            self._summary: ownership.is_summary,
            self.report: ownership.is_report,
            self._scenario: partial(ownership.is_scenario, stored=stored),
        }
        for path, recognises in is_own.items():
            if ownership.is_among(path, inputs):
                remedy = "Choose another folder with --out."
                raise InputError(
                    f"{path} is an input of this run, which would replace it. {remedy}"
                )
            if not (path == self._scenario and self._reads_scenario):
                self.refuse_foreign(path, recognises)

    def _refuse_to_lose(self, scenario: Scenario, wanted: set[str]) -> None:
        held = {"the results": self._stored} if self._stored else {}
        if unfinished := self._unfinished():
            folders = (self.cells.folder / key for key in unfinished["cell_keys"].split())
            if any(folder.exists() for folder in folders) or self.cells.has_checkpoint():
                held["an unfinished run"] = unfinished
        for what, other in held.items():
            old = parse(other["scenario"], "the stored scenario", {})
            if (
                not wanted.issuperset(other["cell_keys"].split())
                or old.replicas > scenario.replicas
            ):
                keys = keys_that_lose(old, parse(scenario.to_yaml(), "", {}))
                cause = ", ".join(keys[:5]) or "the contents of the data or the code"
                raise InputError(f"{self.path} holds {what} of other settings ({cause}). {_REMEDY}")
