"""The manual's examples and the bundled scenarios, run at reduced size."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import dropsde
from dropsde import api
from dropsde.scenario.loading import BUNDLED_FOLDER, descriptions
from tests.helpers import command, write_idx
from tests.test_docs import PAGES, assert_sound, blocks


@pytest.fixture
def reduced(here, monkeypatch):
    """Makes every run short, and stands made-up files in for the data sets."""
    write_idx(here / "images")
    (here / "ratings.csv").write_text("".join(f"{k % 7},{k % 9},{k % 5}\n" for k in range(60)))
    for name in ("data_batch_1.bin", "test_batch.bin"):
        np.random.default_rng(0).integers(0, 10, (4, 3073), np.uint8).tofile(here / "images" / name)
    (here / "text.txt").write_text("Noise with a memory is not the same as noise. " * 30)
    whole_run = api.run

    def shorter_run(given, out=None, **options):
        scenario = api._as_scenario(given, allow_code=False)
        changes = {"replicas": 2, "record.points": 6}
        for axis in scenario.axes:
            if len(axis.labels) > 2 and axis.key != "cases" and not axis.companions:
                changes[axis.key] = list(scenario.sweep[axis.key][:2])
        for cell in scenario.cells.values():
            short = {
                "duration": 0.2,
                "slow_duration": 4 * cell.slow_rate * getattr(cell.dynamics, "dt", 1),
                "steps": 4,
                "epochs": 1,
            }
            changes[f"dynamics.{cell.dynamics.length_key}"] = short[cell.dynamics.length_key]
            if cell.data and cell.data.kind != "arrays":
                files = {"ratings": "ratings.csv", "text": "text.txt"}
                changes["data.path"] = here / files.get(cell.data.kind, "images")
        # The cluster has tests of its own.
        return whole_run(
            scenario.override(changes), out, **options | {"figures": False, "workers": None}
        )

    monkeypatch.setattr(dropsde, "run", shorter_run)
    monkeypatch.setattr(api, "run", shorter_run)


@pytest.mark.usefixtures("reduced")
@pytest.mark.parametrize("name", descriptions())
def test_each_bundled_scenario_runs_and_is_drawn(name):
    results = dropsde.run(BUNDLED_FOLDER / f"{name}.yaml", quiet=True)
    assert_sound(results)
    assert "time_course" in dropsde.plot(results)


@pytest.mark.usefixtures("reduced")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "architecture"], ids=lambda page: page.stem
)
def test_each_example_runs_and_each_link_leads_somewhere(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in blocks(text):
        if language == "python" and not code.startswith("# Not run"):
            exec(code, names)
        elif language == "yaml":
            file = Path(code.split()[1] if code.startswith("# ") else "example.yaml")
            file.write_text(code)
            assert_sound(dropsde.run(file, quiet=True))
        elif language == "sh":
            for line in re.findall("^dropsde (.*)", code, re.MULTILINE):
                assert command(*shlex.split(line)).exit_code == 0, line
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert (page.parent / target).exists(), target
