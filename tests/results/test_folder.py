from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dropsde
from dropsde.results.tree import scenario_of
from tests.helpers import BERNOULLI, DESCENT, FLOW, assert_close, command, last, run, scenario

GRID = {"noise.gamma": [0.1, 1], "noise.sigma": [0.25, 0.5, 1]}


@pytest.mark.parametrize("large_bytes", [2**25, 200])
def test_results_open_with_plain_xarray(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr("dropsde.results.netcdf._LARGE_BYTES", large_bytes)
    results = run(tmp_path, sweep=GRID, baselines=["noiseless", "averaged"])
    xr.testing.assert_identical(dropsde.open_results(tmp_path), results)
    for group in (None, "averaged"):
        with xr.open_dataset(tmp_path / "results.nc", group=group) as stored:
            assert stored["weights"].dims == (
                "gamma",
                "sigma",
                "replica",
                "snapshot",
                "unit",
                "dim",
            )
            assert stored["loss"].sel(gamma=1, sigma=0.5)["time"].dims == ("snapshot",)
            assert stored["diverged"].dtype == bool
    assert (results.attrs["format_version"], results.attrs["engine"]) == (1, "fused")


def test_the_resolved_scenario_reproduces_the_run(tmp_path):
    results = run(tmp_path, sweep=GRID)
    xr.testing.assert_identical(dropsde.run(tmp_path / "scenario.yaml", quiet=True), results)


def test_ragged_cells_are_padded_and_summarised_at_their_own_ends():
    cases = {"flow": {}, "short": {"noise": BERNOULLI, "dynamics": DESCENT | {"steps": 2}}}
    results = run(cases=cases, sweep={"model.width": [4, 6]})
    assert results["time"].dims == ("case", "snapshot")
    assert np.isnan(results["weights"].sel(width=4)[..., 4:, :]).all()
    table = dropsde.summary(results).set_index(["width", "case"])
    assert table.loc[(6, "short"), "time"] == 2
    assert_close(table.loc[(6, "short"), "loss_mean"], results["loss"][1, 1, :, 2].mean())


def test_the_summary_leaves_diverged_replicas_out():
    results = run(replicas=4).copy(deep=True)
    results["diverged"].values[0] = True
    row = dropsde.summary(results).iloc[0]
    assert (row["replicas"], row["diverged"]) == (3, 1)
    assert_close(row["loss_mean"], last(results["loss"])[1:].mean())
    assert row["loss_low"] < row["loss_mean"] < row["loss_high"]


def test_a_case_name_stays_text_in_a_spreadsheet(tmp_path):
    run(tmp_path, cases={"=1+1": {}, "plain": {}})
    assert pd.read_csv(tmp_path / "summary.csv")["case"].tolist() == ["'=1+1", "plain"]


def test_other_results_are_replaced_only_when_asked(tmp_path):
    first = run(tmp_path)
    with pytest.raises(dropsde.InputError, match="--overwrite"):
        run(tmp_path, seed=1)
    xr.testing.assert_identical(dropsde.open_results(tmp_path), first)
    changed = dropsde.load(tmp_path / "scenario.yaml", {"seed": 1})
    second = dropsde.run(changed, tmp_path, overwrite=True, quiet=True, figures=False)
    assert not np.array_equal(second["loss"], first["loss"])


def test_a_rerun_succeeds_while_the_results_are_open_elsewhere(tmp_path):
    run(tmp_path)
    with xr.open_dataset(tmp_path / "results.nc") as held:
        run(tmp_path, replicas=3)
        assert held["loss"].values.shape[0] == 2
    assert dropsde.open_results(tmp_path).sizes["replica"] == 3


def test_damaged_and_newer_files_get_a_message(tmp_path):
    run().to_dataset().assign_attrs(format_version=99).to_netcdf(tmp_path / "results.nc")
    with pytest.raises(dropsde.InputError, match=r"format version 99.*Upgrade"):
        dropsde.open_results(tmp_path)
    (tmp_path / "results.nc").write_bytes(b"junk")
    with pytest.raises(dropsde.InputError, match="damaged"):
        dropsde.open_results(tmp_path)


def test_a_run_without_figures_deletes_none_and_says_when_they_are_outdated(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]})
    command("plot", tmp_path)
    (tmp_path / "figures/mine.png").touch()
    drawn = set((tmp_path / "figures").glob("*.p*"))
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]}, replicas=3)
    assert set((tmp_path / "figures").glob("*.p*")) == drawn
    assert "show earlier results" in (tmp_path / "report.html").read_text(encoding="utf-8")
    dropsde.run(scenario(), tmp_path, overwrite=True, quiet=True)
    left = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert left == {"mine", "trajectories", "time_course"}


def test_a_finished_folder_is_only_read(tmp_path, monkeypatch):
    first = run(tmp_path, analyses=["settled"])
    with monkeypatch.context() as patch:
        patch.setattr("dropsde.course.collect", None)
        xr.testing.assert_identical(run(tmp_path, analyses=["settled"]), first)
    # Other code may judge otherwise, and so does not trust the stored verdicts.
    written = (tmp_path / "results.nc").stat().st_ino
    monkeypatch.setattr("dropsde.results.folder.source_digest", lambda: "other")
    run(tmp_path, analyses=["settled"])
    assert (tmp_path / "results.nc").stat().st_ino != written


def test_a_refusal_names_only_the_keys_that_would_lose_cells(tmp_path):
    run(tmp_path, sweep={"noise.gamma": [0.1, 1]})
    harmless = {"sweep": {"noise.gamma": [0.1, 1, 10]}, "replicas": 3, "baselines": ["noiseless"]}
    with pytest.raises(dropsde.InputError, match=r"other settings \(dynamics.dt\)"):
        run(tmp_path, **harmless, dynamics=FLOW | {"dt": 0.025})


def test_a_folder_of_format_1_opens_whole_and_is_drawn():
    folder = Path(__file__).with_name("format_1")
    results = dropsde.open_results(folder)
    assert results["weights"].dims == ("gamma", "case", "replica", "snapshot", "unit", "dim")
    assert set(results.children) == {"noiseless", "averaged", "analysis"}
    stored = pd.read_csv(folder / "summary.csv")
    pd.testing.assert_frame_equal(
        dropsde.summary(results)[stored.columns], stored, check_dtype=False, rtol=1e-6
    )
    assert dropsde.load(folder / "scenario.yaml").cells == scenario_of(results).cells
    assert {"trajectories", "noise"} <= dropsde.plot(results).keys()
