"""An older folder opens as it is, and a run into it moves its cells to today's keys."""

import json
import shutil
from pathlib import Path

import pytest
import xarray as xr

import dropsde
from dropsde.migrate import cells
from dropsde.migrate.keys import format_1_keys, is_format_1
from dropsde.migrate.results import upgraded_scenario
from dropsde.results.folder import ResultsFolder
from dropsde.runner import execute
from dropsde.runner.job import Job
from dropsde.scenario import yaml_text
from dropsde.scenario.loading import parse
from tests.helpers import assert_close, last, scenario
from tests.released import stored, table
from tests.released.histories import (
    CONTINUED,
    HERE,
    NUMBERED,
    STUDENT,
    THEORIES,
    run,
    write_numbered_table,
)

pytestmark = pytest.mark.usefixtures("here")


def copied(name):
    return shutil.copytree(HERE / name, Path(name))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "lock")
    return {path: path.read_bytes() for path in files}


def forbid_computing(monkeypatch):
    monkeypatch.setattr(execute, "run_task", lambda *_: pytest.fail("a cell was computed"))


def test_opening_and_starting_from_an_old_folder_write_nothing_there():
    folder = copied("stand_ins")
    assert list(folder.glob("cells/*/stand-ins.txt"))
    before = contents(folder)
    further = run(CONTINUED, None)
    assert_close(further["weights"][:, 0], last(dropsde.open_results(folder)["weights"]), 0)
    assert_close(further["loss"], dropsde.open_results(HERE / "continued")["loss"])
    assert contents(folder) == before


@pytest.mark.parametrize("order", [1, -1], ids=["origin first", "continuation first"])
def test_a_run_and_its_continuation_are_migrated_in_either_order(order, monkeypatch):
    runs = [(STUDENT, copied("stand_ins")), (CONTINUED, copied("continued"))][::order]
    forbid_computing(monkeypatch)
    for settings, folder in runs * 2:
        expected = dropsde.open_results(HERE / folder)["weights"]
        xr.testing.assert_equal(run(settings, folder)["weights"], expected)
        assert not cells.old_keys_in(folder / "cells")


@pytest.mark.parametrize(
    ("owner", "step", "completed_calls"),
    [(cells, "write_arrays", 1), (ResultsFolder, "save", 0), (ResultsFolder, "tidy", 0)],
)
def test_a_migration_that_is_cut_short_loses_nothing(owner, step, completed_calls, monkeypatch):
    folder, settings = copied("student"), stored.scenarios()["student"]
    expected, original, calls = dropsde.open_results(folder), getattr(owner, step), []

    def interrupted(*arguments, **keywords):
        if len(calls) == completed_calls:
            raise KeyboardInterrupt
        calls.append(original(*arguments, **keywords))

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(settings, folder)
    further = run(settings | {"start": folder, "engine": "torch"}, None)
    assert_close(further["weights"].isel(snapshot=0), last(expected["weights"]), 0)
    forbid_computing(monkeypatch)
    xr.testing.assert_equal(run(settings, folder)["noiseless/loss"], expected["noiseless/loss"])
    assert not cells.old_keys_in(folder / "cells")


def test_an_old_checkpoint_goes_on_and_is_not_dropped_unasked(monkeypatch):
    folder, settings = copied("unfinished"), STUDENT | {"engine": "torch"}
    with pytest.raises(dropsde.InputError, match=r"unfinished run of other settings \(seed"):
        run(settings | {"seed": 1}, folder)
    shares, simulate = [], execute.simulate
    monkeypatch.setattr(execute, "simulate", lambda *given: simulate(*given[:-1], shares.append))
    resumed = run(settings, folder)
    assert shares[0] > 0.5
    assert_close(resumed["weights"], dropsde.open_results(HERE / "stand_ins")["weights"])


@pytest.mark.parametrize(
    ("folder", "center"), [(table.HERE / "table_2cfe619", False), (HERE / "numbered", None)]
)
def test_an_unfinished_run_says_whether_its_release_centered_the_targets(folder, center):
    text = xr.load_datatree(folder / "results.nc").attrs["scenario"]
    Path("claim.json").write_text(json.dumps({"scenario": text, "cell_keys": "0" * 16}))
    claimed = parse(cells.read_claim(Path("claim.json"))["scenario"], "", {})
    assert claimed.data.center is center


def test_old_theories_and_a_noise_of_no_strength_are_replaced_and_not_refused():
    folder = copied("theories")
    before, results = dropsde.open_results(folder), run(THEORIES, folder)
    xr.testing.assert_equal(results["loss"].sel(sigma=0.1), before["loss"].sel(sigma=0.1))
    assert_close(results["loss"], before["loss"])
    assert "flagged" in results["limit"]
    assert "flagged" not in before["limit"]
    assert not cells.old_keys_in(folder / "cells")


def test_a_table_whose_row_numbers_were_an_input_is_refused_for_that(monkeypatch):
    folder = copied("numbered")
    before, kept = contents(folder), NUMBERED | {"data": NUMBERED["data"] | {"row_numbers": "keep"}}
    write_numbered_table()
    with pytest.raises(dropsde.InputError, match=r"other settings \(data\.row_numbers\)"):
        run(NUMBERED, folder)
    write_numbered_table(factor=2)
    with pytest.raises(dropsde.InputError, match=r"other settings \(the contents of the data"):
        run(kept, folder)
    assert contents(folder) == before
    write_numbered_table()
    forbid_computing(monkeypatch)
    assert run(kept, folder)["loss"].equals(dropsde.open_results(HERE / "numbered")["loss"])


def test_an_old_folder_of_a_code_file_is_reused_after_the_file_has_moved(monkeypatch):
    folder, settings = copied("module_file"), stored.scenarios()["module_file"]
    expected = dropsde.open_results(folder)["loss"]
    forbid_computing(monkeypatch)
    results = dropsde.run(settings, folder, figures=False, quiet=True, allow_code=True)
    assert results["loss"].equals(expected)


def test_an_old_folder_that_other_code_would_take_over_is_refused_and_left_as_it_was():
    def other():
        network = stored.build()
        network[0].weight.data *= 2
        return network

    folder, settings = copied("module_object"), stored.scenarios()["module_object"]
    before = contents(folder)
    with pytest.raises(dropsde.InputError, match="holds results of other code"):
        run(settings | {"model": {"kind": "module", "module": other}}, folder)
    assert contents(folder) == before


def test_the_first_releases_network_is_refused_once_its_table_has_changed(here):
    table.write_table()
    results = dropsde.open_results(table.HERE / "table_2cfe619")
    results.attrs["scenario"] = results.attrs["scenario"].replace(table.FOLDER, str(here))
    dropsde.trained_module(results)
    Path("table.csv").write_text(Path("table.csv").read_text().replace(",49\n", ",50\n"))
    with pytest.raises(dropsde.InputError, match="has changed since this run"):
        dropsde.trained_module(results)


def test_an_old_key_ignores_a_later_setting_only_at_its_default():
    """Release 44a2393 had no `clip`."""

    def old_keys(**more):
        dynamics = {"kind": "descent", "lr": 0.02, "steps": 8} | more
        settings = stored.scenarios()["student"] | {"dynamics": dynamics}
        cell = dropsde.Scenario(**settings).cells[0,]
        return format_1_keys(Job(cell), [("fused", "cpu")]).keys()

    listed = json.loads(dropsde.open_results(HERE / "student").attrs["jobs"])["noisy"]
    assert old_keys() == {listed[0]}
    assert old_keys(clip=1).isdisjoint(listed)
    assert not is_format_1(Job(scenario().cells[()]).key)


@pytest.mark.parametrize(
    "variation",
    [
        {"cases": {"a": {}, "b": {"data": {"kind": "table", "path": "b.csv"}}}},
        {"cases": {"a": {}, "b": {"data.kind": "table", "data.path": "b.csv"}}},
        {"sweep": {"data": [{"kind": "table", "path": "b.csv"}, {"kind": "mnist"}]}},
    ],
)
def test_an_old_scenario_says_how_each_of_its_tables_was_read(variation):
    text = yaml_text.write(NUMBERED | {"data": {"kind": "mnist"}} | variation)
    data = [cell.data for cell in parse(upgraded_scenario(text), "", {}).cells.values()]
    (read,) = (settings for settings in data if settings.kind == "table")
    assert (read.repeats, read.row_numbers) == ("keep", "keep")
