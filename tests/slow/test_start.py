import shutil

import numpy as np
import pytest
from torch import nn

import dropsde
from tests.helpers import BERNOULLI, DESCENT, FLOW, NOISES, OU, assert_close, last, run, student
from tests.models.test_factorization import COMPLETION
from tests.objectives.test_recipes import DATA
from tests.released.runs import HERE, stored_scenario

CLASSIFIER = {
    "model": {"kind": "mlp", "depth": 2, "width": 4, "batch_norm": True},
    "data": DATA,
    "criterion": "cross_entropy",
    "noise": NOISES[4] | {"at": "hidden", "per": "example", "gamma": 0.1, "until": 9},
    "extra_noise": {"labels": OU | {"at": "labels"}},
    "record": {"points": 3, "weights": True},
}
MODULE = {"kind": "module", "module": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))}
RECIPE = DESCENT | {"batch_size": 5, "warmup": 9, "decay": {"factor": 0.5, "every": 4}}


@pytest.mark.parametrize(
    "settings",
    [
        {"dynamics": FLOW | {"dt": 1, "rate": 0.1}, "sweep": {"noise.gamma": [0.1, 2]}},
        {"model": COMPLETION | {"samples": 22}, "noise": BERNOULLI, "dynamics": RECIPE},
        CLASSIFIER | {"dynamics": RECIPE | {"momentum": 0.9}},
        CLASSIFIER
        | {"model": MODULE, "noise": OU | {"at": "weights"}}
        | {"dynamics": RECIPE | {"optimizer": "adamw"}},
    ],
    ids=["fused flow", "fused minibatches", "momentum", "module"],
)
def test_two_halves_equal_the_whole_run_also_in_mid_epoch(settings, tmp_path):
    def lasting(length, out=None, **more):
        key = "duration" if settings["dynamics"]["kind"] == "flow" else "steps"
        changes = {"dynamics": settings["dynamics"] | {key: length}}
        return run(out, **settings | changes | more, baselines=["noiseless", "averaged"])

    whole, _ = lasting(13), lasting(7, tmp_path)
    second = lasting(6, start=tmp_path)
    assert second["time"].values[[0, -1]].tolist() == [7, 13]
    for node in whole.subtree:
        for name, values in node.data_vars.items():
            ends = (
                last(each) if "snapshot" in each.dims else each
                for each in (values, second[node.path][name])
            )
            np.testing.assert_array_equal(*ends, err_msg=f"{node.path} {name}")


def test_other_settings_go_on_from_the_path_with_the_same_labels(tmp_path):
    first = run(tmp_path, sweep={"noise.gamma": [1, 2], "noise.sigma": [0.5]})
    sweep = {"noise.sigma": [0.5, 1], "noise.gamma": [2, 1]}
    second = run(start=tmp_path, sweep=sweep, replicas=1, dynamics=DESCENT, baselines=["noiseless"])
    for gamma in (1, 2):
        end = last(first.to_dataset()).sel(gamma=gamma, sigma=0.5, replica=0)
        begin = second.sel(gamma=gamma, sigma=1, replica=0).isel(snapshot=0)
        assert_close(begin["weights"], end["weights"], 0)
        assert_close(begin["noiseless/weights"], end["weights"], 0)
        assert_close(begin["eta"], 2 * end["eta"])
    unswept = run(start=tmp_path, noise=OU | {"gamma": 2})
    assert_close(unswept["weights"][:, 0], last(first["weights"])[1, 0], 0)


def test_another_origin_is_never_taken_for_stored_cells(tmp_path):
    run(tmp_path / "a")
    run(tmp_path / "b", start=tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    run(tmp_path / "a", seed=1)
    with pytest.raises(dropsde.InputError, match="other settings"):
        run(tmp_path / "b", start=tmp_path / "a")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": student(width=5, dim=4)}, "start: .* shapes 10 x 2, and this one's 5 x 4"),
        ({"replicas": 3}, "replicas: .* only 2 replicas"),
        ({"noise": OU | {"gamma": 3}}, "start: .* no path with gamma = 3.0. Use one of 1.0, 2.0"),
        ({"start": "elsewhere"}, "start: .* holds no results"),
        ({"out": "first"}, "cannot replace the results it starts from"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(settings, message, here):
    first = run("first", sweep={"noise.gamma": [1, 2]})
    with pytest.raises(dropsde.InputError, match=message):
        run(**{"start": "first"} | settings)
    assert dropsde.open_results("first")["loss"].equals(first["loss"])


def test_a_folder_without_its_last_states_says_so(tmp_path):
    run(tmp_path)
    shutil.rmtree(tmp_path / "cells")
    with pytest.raises(dropsde.InputError, match="does not hold the last state"):
        run(start=tmp_path)
    with pytest.raises(dropsde.InputError, match="Run that scenario again"):
        dropsde.run(stored_scenario().override({"start": HERE / "folder"}))


def test_an_axis_whose_key_is_gone_still_tells_the_paths_apart(tmp_path):
    sweep = {"noise.gamma": [1, 2]}
    first = run(tmp_path, sweep=sweep)
    second = run(start=tmp_path, noise="none", sweep=sweep)
    assert_close(second["weights"].isel(snapshot=0), last(first["weights"]), 0)
    with pytest.raises(dropsde.InputError, match="Repeat that axis here"):
        run(start=tmp_path, noise="none")
    with pytest.raises(dropsde.InputError, match=r"sweep\.noise\.gama: no cell has this setting"):
        run(start=tmp_path, sweep=sweep | {"noise.gama": [1, 2]})


def test_other_frozen_tensors_are_refused(tmp_path):
    def freezing(layer):
        def build():
            module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
            module[layer].requires_grad_(False)
            return module

        model = {"kind": "module", "module": build}
        return {"model": model, "data": DATA, "criterion": "cross_entropy", "noise": "none"}

    first = run(tmp_path, **freezing(0))
    assert_close(run(start=tmp_path, **freezing(0))["loss"][:, 0], last(first["loss"]))
    for other in (freezing(1), freezing(0) | {"seed": 1}):
        with pytest.raises(dropsde.InputError, match="other frozen tensors"):
            run(start=tmp_path, **other)


def test_a_sweep_over_files_goes_on_by_their_paths(here):
    paths = [here / "a" / "t.csv", here / "b" / "t.csv"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        np.savetxt(path, np.random.default_rng(seed).normal(size=(10, 3)), delimiter=",")
    settings = {"model": {"kind": "linear"}, "engine": "torch"}
    table = {"kind": "table", "path": paths[1]}
    first = run("first", **settings, data=table, sweep={"data.path": paths})
    for sweep in ({}, {"data.path": paths[1:]}):
        second = run(start="first", **settings, data=table, sweep=sweep)
        assert_close(second["loss"].isel(snapshot=0).squeeze(), last(first["loss"])[1])


def test_a_number_finds_its_path_on_an_axis_of_mixed_values(tmp_path):
    first = run(tmp_path, sweep={"model.beta": ["sqrt_n", 2]}, engine="torch")
    second = run(start=tmp_path, model=student(beta=2), engine="torch")
    assert_close(second["weights"][:, 0], last(first["weights"])[1], 0)


@pytest.mark.parametrize("pattern", ["results.nc", "cells/*/*.npz"])
def test_a_damaged_origin_is_mended_as_the_error_says(pattern, tmp_path):
    first = run(tmp_path)
    (damaged,) = tmp_path.glob(pattern)
    damaged.write_bytes(damaged.read_bytes()[:-100])
    with pytest.raises(dropsde.InputError, match=r"start: .* again into the same folder"):
        run(start=tmp_path)
    run(tmp_path)
    assert_close(run(start=tmp_path)["weights"][:, 0], last(first["weights"]), 0)
