"""The results folder: locking it, deciding whether a run may use it, and saving into it."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pandas as pd
import xarray as xr

from dropsde.errors import Failure, InputError, ScenarioError, printable
from dropsde.files import (
    Record,
    checksum_of,
    read_record,
    remove_leftovers,
    replacing,
    write_record,
)
from dropsde.migrate import cells as old_cells
from dropsde.results import ownership
from dropsde.results.cells import FolderStore
from dropsde.results.changes import group_with_other_losses, keys_that_lose
from dropsde.results.lock import locked
from dropsde.results.netcdf import (
    RESULTS_FILE,
    DamagedResultsError,
    open_results,
    stored_attributes,
    write_netcdf,
)
from dropsde.results.ownership import FigureFiles
from dropsde.results.summary import as_csv
from dropsde.scenario import Scenario
from dropsde.scenario.loading import parse
from dropsde.scenario.paths import relative_to
from dropsde.version import source_digest

LOG_FILE = "dropsde-errors.log"
OVERWRITE_REMEDY = "Choose another folder with --out, or replace them with --overwrite."
_log = logging.getLogger("dropsde")


class ResultsFolder:
    """The folder into which a run writes, with the checks that keep it from losing anything.

    A run locks it with `locked_for`, makes sure with `refuse_to_lose` that it drops no stored cell,
    notes its own scenario with `claim`, and ends with `save`, `save_summary` and `tidy`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.cells = FolderStore(self.path / "cells")
        self.figures = FigureFiles(self.path / "figures")
        self.report = self.path / "report.html"
        self._results, self._summary = self.path / RESULTS_FILE, self.path / "summary.csv"
        self._scenario = self.path / "scenario.yaml"
        # The scenario and the keys of a run that has begun here and has not finished.
        self._claim = self.cells.unfinished / "claim.json"
        # The finished run's scenario and keys, and the checksum of each file made from results.nc.
        self._finished = self.cells.folder / "finished.json"
        # What results.nc said about its run when the folder was locked.
        self._stored: Record = {}
        # Whether the scenario that is being run is this folder's own scenario.yaml.
        self._reads_scenario = False

    @property
    def own_names(self) -> list[str]:
        """The names of all files and folders that a run may write here."""
        files = self._results, self._summary, self._scenario, self.report, self.path / LOG_FILE
        return [path.name for path in (*files, self.figures.path, self.cells.folder)]

    @contextmanager
    def locked_for(self, scenario: Scenario, overwrite: bool) -> Iterator[None]:
        """Hold the folder for one run, or refuse it if the run must not write there."""
        starts = {cell.start for cell in scenario.cells.values()}
        if any(start and Path(start).resolve() == self.path.resolve() for start in starts):
            remedy = "Give the continuation a folder of its own, with --out."
            raise ScenarioError(
                f"a run cannot replace the results it starts from. {remedy}", "start"
            )
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give a folder for the results.")
        self._reads_scenario = scenario.was_read_from(self._scenario)
        version = self._version_of_results()
        damage = self._read_stored()
        self._refuse_foreign_files(ownership.inputs_of(scenario))
        self.cells.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.path, self.cells.folder):
            for folder in (self.path, self.figures.path, *self.cells.folder.glob("**/")):
                remove_leftovers(folder)
            # Another run may have ended before this one got the lock.
            if version != self._version_of_results():
                damage = self._read_stored()
            if damage and self._stored:
                _log.warning("%s is damaged, and is built again.", printable(str(self._results)))
            elif damage and not overwrite:
                raise damage
            yield

    def stored_runs(self) -> dict[str, Record]:
        """Return the `scenario` and `cell_keys` of each run that has left work here.

        There may be a finished and an unfinished one. Each is under the words that name it.
        """
        runs = {"the results": self._stored} if self._stored else {}
        if claim := self._read_claim():
            folders = (self.cells.folder / key for key in claim["cell_keys"].split())
            if any(folder.exists() for folder in folders) or self.cells.unfinished_batches():
                runs["an unfinished run"] = claim
        return runs

    def refuse_to_lose(self, scenario: Scenario, keys: Iterable[str]) -> None:
        """Raise an error if a stored run has more replicas, or a job that is not among `keys`."""
        kept = set(keys)
        for name, run in self.stored_runs().items():
            old = self._parsed(run["scenario"])
            if not kept.issuperset(run["cell_keys"].split()) or old.replicas > scenario.replicas:
                causes = keys_that_lose(old, scenario)
                hidden_cause = "the contents of the data or the code"
                if run.get("source") != source_digest():
                    hidden_cause += ", or how another version of dropsde computed a cell"
                cause = ", ".join(causes[:5]) or hidden_cause
                problem = f"{self.path} holds {name} of other settings ({cause})"
                if self._reads_scenario:
                    problem += f" than its {self._scenario.name} has now"
                raise InputError(f"{problem}. {OVERWRITE_REMEDY}")

    def claim(self, scenario: Scenario, keys: Iterable[str]) -> None:
        """Note that a run of these jobs has begun, so that no other drops its work unasked."""
        write_record(self._claim, self._record_of(scenario, keys) | {"source": source_digest()})

    def holds(self, scenario: Scenario, keys: Iterable[str], figures: bool) -> bool:
        """Tell whether this very code has finished this scenario here, and every file is whole."""
        wanted = self._record_of(scenario, keys)
        if (self.path / LOG_FILE).exists() or self._stored.get("source") != source_digest():
            return False
        record = read_record(self._finished)
        stored = {"scenario": self._stored["as_written"], "cell_keys": self._stored["cell_keys"]}
        if stored != wanted or not wanted.items() <= record.items():
            return False
        files = [self._summary, self.report]
        if not self._reads_scenario:
            files.append(self._scenario)
        if figures:
            if not (drawn := self._recorded_figures()):
                return False
            files += [self.figures.path / name for name in drawn]
        return all(
            path.is_file() and self._entry_for(path).items() <= record.items() for path in files
        )

    def refuse_other_numbers(self, results: xr.DataTree) -> None:
        """Raise an error if another version of dropsde stored other losses for the same paths."""
        if self._stored.get("source") == source_digest() or not self._stored:
            return
        with suppress(DamagedResultsError):
            if group := group_with_other_losses(open_results(self._results), results):
                problem = f"another version of dropsde stored other numbers for {group}"
                raise InputError(f"{self._results}: {problem}. {OVERWRITE_REMEDY}")

    def save(self, results: xr.DataTree, reused_all: bool) -> None:
        """Write results.nc and scenario.yaml, and remove the old report.

        The figures are marked as outdated, unless the run has `reused_all` of its cells and its
        scenario differs at most in the analyses.
        """
        text = self._as_stored(results.attrs["scenario"])
        old, new = (
            stored and self._parsed(stored).override({"analyses": []})
            for stored in (self._stored.get("scenario"), text)
        )
        # finished.json also lists the drawn figures, and is about to be removed.
        self.figures.adopt(self._recorded_figures())
        if not (reused_all and old == new):
            self.figures.outdate()
        self.report.unlink(missing_ok=True)
        self._finished.unlink(missing_ok=True)
        with replacing(self._results) as temporary:
            write_netcdf(results, temporary)
        write_record(self._finished, {"scenario": text, "cell_keys": results.attrs["cell_keys"]})
        if not self._reads_scenario:
            self._write_text(self._scenario, text)

    def save_summary(self, table: pd.DataFrame) -> None:
        """Write summary.csv, once the results that it sums up are saved."""
        self._write_text(self._summary, as_csv(table))

    def note_written(self, files: Iterable[Path]) -> None:
        """Keep the checksums of files that were just written, by which `holds` notices damage."""
        if record := read_record(self._finished):
            for path in files:
                record |= self._entry_for(path)
            write_record(self._finished, record)

    def log(self, failures: Iterable[Failure], keep: bool = False) -> None:
        """Store the tracebacks of crashes, in place of the earlier ones unless told to `keep`."""
        path, texts = self.path / LOG_FILE, [failure.traceback for failure in failures]
        if keep and path.exists():
            texts.insert(0, path.read_text("utf-8", "replace"))
        path.unlink(missing_ok=True)
        if texts:
            with replacing(path) as temporary:
                temporary.write_text("\n".join(dict.fromkeys(texts)), encoding="utf-8")

    def tidy(self, keys: Iterable[str] = (), overwritten: bool = False) -> None:
        """Remove the checkpoints and the claim, now that the results are saved.

        If other results were `overwritten`, also remove the cells of all jobs but `keys`.
        """
        shutil.rmtree(self.cells.unfinished, ignore_errors=True)
        if overwritten:
            self.cells.keep_only(keys)

    def refuse_foreign(self, path: Path, is_own: Callable[[Path], bool]) -> None:
        """Raise an error if a file is in the way that dropsde did not write."""
        if path.exists() and not (path.is_file() and is_own(path)):
            raise InputError(
                f"{self.path} holds other files: dropsde did not write this {path.name}, or it "
                "has changed since, and so it is not replaced. Move it, or choose another folder."
            )

    def _write_text(self, path: Path, text: str) -> None:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")
        self.note_written([path])

    def _record_of(self, scenario: Scenario, keys: Iterable[str]) -> Record:
        return {"scenario": self._as_stored(scenario.to_yaml()), "cell_keys": " ".join(keys)}

    def _as_stored(self, scenario: str) -> str:
        """Return a scenario's text with its paths relative to this folder."""
        return relative_to(self.path, scenario)

    def _parsed(self, scenario: str) -> Scenario:
        return parse(scenario, "the stored scenario", {}, self.path)

    def _entry_for(self, path: Path) -> Record:
        """Return a file's entry in finished.json: its name here, and its checksum."""
        return {path.relative_to(self.path).as_posix(): checksum_of([path.read_bytes()])}

    def _recorded_figures(self) -> set[str]:
        paths = map(Path, read_record(self._finished))
        return {path.name for path in paths if path.parent.name == self.figures.path.name}

    def _version_of_results(self) -> tuple[int, int] | None:
        """Return a value that changes whenever results.nc is replaced."""
        if not self._results.exists():
            return None
        return (status := self._results.stat()).st_ino, status.st_mtime_ns

    def _read_stored(self) -> InputError | None:
        """Read which run results.nc holds, and return the error if the file cannot be read.

        If the file is damaged, finished.json may still tell. Then results.nc can be built again.
        """
        self._stored = {}
        try:
            if self._results.is_file():
                self._stored = stored_attributes(self._results, OVERWRITE_REMEDY)
        except DamagedResultsError as error:
            self._stored = read_record(self._finished)
            return error
        except InputError as error:
            return error
        return None

    def _read_claim(self) -> Record:
        """Return the claim of a run that did not finish. A damaged one claims nothing."""
        with suppress(InputError, KeyError):
            claim = read_record(self._claim) or old_cells.read_claim(self._claim)
            self._parsed(claim["scenario"])
            return claim
        return {}

    def _refuse_foreign_files(self, inputs: set[Path]) -> None:
        """Refuse to replace a file that no run wrote, or one of this run's `inputs`.

        This holds under --overwrite too.
        """
        records = self._stored, self._read_claim()
        stored = [record.get("as_written", record["scenario"]) for record in records if record]
        recognisers: dict[Path, Callable[[Path], bool]] = {
            self._results: ownership.is_results,
            self._summary: ownership.is_summary,
            self.report: ownership.is_report,
            self._scenario: partial(ownership.is_scenario, stored=stored),
        }
        for path, recognises in recognisers.items():
            if ownership.is_among(path, inputs):
                remedy = "Choose another folder with --out."
                raise InputError(
                    f"{path} is an input of this run, which would replace it. {remedy}"
                )
            if not (path == self._scenario and self._reads_scenario) and not self._is_lost(path):
                self.refuse_foreign(path, recognises)

    def _is_lost(self, path: Path) -> bool:
        """Tell whether a crash has left nothing but zeros of a file that a run wrote."""
        return bool(self._stored) and path.is_file() and ownership.is_blank(path)
