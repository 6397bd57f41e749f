"""Under default settings, the numbers do not depend on accidents."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import dropsde
from tests.helpers import BERNOULLI, DESCENT, FLOW, OU, assert_close, last, run, scenario, student
from tests.models.test_modules import DATA, RandomFeatures, X, Y, settings_for

SENSING = {
    "kind": "matrix_sensing",
    "width": 2,
    "target": {"matrix": [[1.2]]},
    "init": {"u": [[1.0, 0.4]], "v": [[1.0, 0.5]]},
}


def test_auto_takes_float64_only_where_float32_would_lose_the_drift(capsys):
    settings = {"model": SENSING, "dynamics": FLOW | {"duration": 500}, "baselines": ["averaged"]}
    settings |= {"sweep": {"noise.sigma": [0.3, 0.0005]}, "record": {"points": 2}, "replicas": 1}
    falls = {
        precision: -run(**settings, precision=precision)["averaged/regularizer"].diff("snapshot")
        for precision in ("auto", "float32", "float64")
    }
    assert falls["auto"][0] == falls["float32"][0]
    assert falls["auto"][1] == falls["float64"][1] > 2 * falls["float32"][1]
    dropsde.check(scenario(**settings, precision="auto"))
    assert "float64 in 1 of 2 cells" in capsys.readouterr().out


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device("meta"),
        lambda: default_dtype(torch.float64),
    ],
    ids=["autocast", "inference", "no_grad", "device", "dtype"],
)
def test_a_run_is_the_same_whatever_the_caller_has_switched_on(context):
    def build():
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1))

    def state():
        flags = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
        return *flags, torch.is_grad_enabled(), torch.get_default_device()

    settings = settings_for(build, noise=BERNOULLI, precision="float32")
    expected = run(**settings)
    with context():
        before, results = state(), run(**settings)
        assert state() == before
    assert results.to_dataset().equals(expected.to_dataset())


def test_sub_steps_leave_a_fresh_noise_as_it_is_and_are_taken_by_the_baselines_too():
    labels = {"labels": {"kind": "gaussian", "sigma": 1, "at": "labels"}}
    settings = {"model": {"kind": "linear"}, "data": DATA, "noise": OU | {"sigma": 1e-9}}
    settings |= {"dynamics": FLOW | {"dt": 0.02}, "sweep": {"noise.gamma": [1, 200]}}
    slow, fast = last(run(**settings, extra_noise=labels)["position"]).values
    quiet = run(**settings, baselines=["noiseless", "averaged"])
    shake = np.linalg.norm(slow - last(quiet["position"])[0])
    assert np.linalg.norm(slow - fast) < 0.2 * shake
    for name in ("noiseless", "averaged"):
        assert_close(quiet[f"{name}/loss"], quiet["loss"], 1e-7)


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_max_norm_limits_each_unit_also_after_start(engine, tmp_path):
    sparse = {"kind": "sparse_regression", "width": 16, "samples": 8, "init": 3}
    dynamics = DESCENT | {"lr": 1e-6, "steps": 1, "max_norm": 2}
    results = run(model=sparse, noise="none", dynamics=dynamics, engine=engine)
    assert_close(results["coefficients"], 4)
    model = {"kind": "matrix_completion", "width": 3, "target": {"shape": [30, 20], "rank": 2}}
    settings = {"model": model | {"samples": 50, "init": {"std": 1}}, "noise": BERNOULLI}
    dynamics = DESCENT | {"steps": 2, "batch_size": 4}
    run(tmp_path, **settings, dynamics=dynamics)
    rest = run(**settings, dynamics=dynamics | {"max_norm": 0.5}, start=tmp_path, engine=engine)
    assert last(rest["largest_row_norm"]).max() < 0.5 + 1e-9


def linear_module():
    return nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 1, bias=False))


@pytest.mark.parametrize(
    ("model", "noise", "added"),
    [
        ({"kind": "linear"}, {"at": "inputs"}, False),
        ({"kind": "linear"}, {"at": "weights"}, False),
        ({"kind": "linear"}, {"at": "inputs", "acts": "add"}, True),
        ({"kind": "module", "module": linear_module}, {"p": None}, False),
    ],
)
def test_averaged_is_the_ridge_solution_wherever_the_outputs_are_linear_in_eta(model, noise, added):
    results = run(
        model=model,
        data=DATA,
        noise={"kind": "bernoulli", "p": 0.5} | noise,
        dynamics=DESCENT | {"lr": 0.15, "steps": 80},
        record={"points": 2},
        baselines=["averaged"],
    )
    gram = X.T @ X / len(X)
    ridge = torch.eye(4) if added else gram.diag().diag()
    expected = torch.linalg.solve(gram + ridge, X.T @ Y / len(X))[:, 0]
    assert_close(last(results["averaged/position"])[1], expected, 1e-6)


def test_a_diverged_replica_has_no_final_values_and_no_network():
    results = run(
        model={"kind": "linear"},
        data=DATA,
        dynamics=DESCENT | {"lr": 3, "steps": 10},
        record={"weights": True},
    )
    assert results["diverged"].all()
    assert results["parameters"].isnull().all()
    assert results["norm_product"].isnull().all()
    with pytest.raises(dropsde.InputError, match="Replica 0 diverged"):
        dropsde.trained_module(results)


TABLE = np.random.default_rng(0).normal(size=(40, 3))
ON_TABLE = {
    "model": {"kind": "linear"},
    "dynamics": DESCENT | {"steps": 2},
    "record": {"points": 2},
}


def table(rows, header="a,b,y", name="t.csv", **keys):
    np.savetxt(name, rows, delimiter=",", header=header, comments="")
    return {"data": {"kind": "table", "path": name} | keys}


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: table(TABLE) | {"seed": 1}, "another seed splits the data anew.* seed: 0"),
        (lambda: table(TABLE, test_fraction=0.5), "held out fewer rows"),
        (lambda: table(TABLE[::-1]), "still has rows of that run"),
        (lambda: table(np.vstack([TABLE, TABLE + 1])), "still has rows of that run"),
        (lambda: table(TABLE[:, [1, 0, 2]], "b,a,y"), "columns are in another order"),
        (lambda: table(TABLE[:, [1, 0, 2]] + 1, "B,A,y"), "another order .* 'B'"),
        (lambda: table(TABLE + 1, "c,A_,y"), "another order .* 'A_'"),
        (lambda: table(TABLE.round(3)), "still has rounded rows of that run"),
        (lambda: table(np.vstack([TABLE + 1, TABLE[:20].round(2)])), "still has rounded rows"),
        (lambda: table((TABLE + 1).round(2), "A,B,Y"), None),
        (lambda: table(TABLE + 1) | {"seed": 1}, None),
        (lambda: table(TABLE[::-1], test_fraction=0), None),
        (lambda: table(TABLE, test_fraction=0.05), None),
    ],
)
def test_a_run_that_goes_on_never_tests_on_what_was_trained_on(change, message):
    run("first", **ON_TABLE, **table(TABLE))
    if message is None:
        assert not run(**ON_TABLE, **change(), start="first").attrs["problems"]
        return
    with pytest.raises(dropsde.InputError, match=f"start: .*{message}"):
        run(**ON_TABLE, **change(), start="first")


@pytest.mark.usefixtures("here")
def test_the_rows_of_every_run_in_a_chain_stay_out_of_the_test_set():
    run("first", **ON_TABLE, **table(TABLE))
    run("second", **ON_TABLE, **table(TABLE + 1), start="first")
    run("third", **ON_TABLE, **table(TABLE + 2), start="second")
    shutil.rmtree("first")
    shutil.rmtree("second")
    for rows, seed, message in [
        (TABLE[::-1], 0, "has rows of a run before that one"),
        (TABLE.round(3) + 1, 0, "has rounded rows of a run before that one"),
        (TABLE, 1, "another seed"),
    ]:
        with pytest.raises(dropsde.InputError, match=message):
            run(**ON_TABLE, **table(rows), seed=seed, start="third")
    # The first run's own split holds out rows that no run has trained on.
    assert not run(**ON_TABLE, **table(TABLE), start="third").attrs["problems"]


@pytest.mark.usefixtures("here")
def test_a_class_never_gets_the_outputs_of_another():
    def classes(x, *names):
        data = {"kind": "arrays", "x": x, "y": np.resize(names, len(x))}
        return ON_TABLE | {"data": data, "criterion": "cross_entropy"}

    run("first", **classes(TABLE, "ash", "elm", "oak"))
    for names in [("ash", "Oak", "elm"), ("elm", "oak", "yew")]:
        with pytest.raises(dropsde.InputError, match="that run had ash, elm, oak"):
            run(**classes(TABLE + 1, *names), start="first")
    for names in [("OAK", "ASH", "ELM"), (0, 1, 2)]:
        assert not run(**classes(TABLE + 1, *names), start="first").attrs["problems"]


def test_weights_never_go_on_with_other_users_or_other_random_features(here):
    lines = [f"{k % 4},{k % 5},{k % 3}\n" for k in range(20)]
    (here / "r.csv").write_text("".join(lines))
    settings = {"model": {"kind": "matrix_completion", "width": 2}, "noise": "none"}
    settings |= {"data": {"kind": "ratings", "path": "r.csv"}, "engine": "torch"}
    run("first", **settings)
    (here / "r.csv").write_text("".join(reversed(lines)))
    with pytest.raises(dropsde.InputError, match="another order"):
        run(**settings, start="first")
    shutil.rmtree("first")
    run("first", **settings_for(RandomFeatures))
    with pytest.raises(dropsde.InputError, match="other tensors as attributes"):
        run(**settings_for(RandomFeatures), start="first", seed=1)


MLP = {"kind": "mlp", "width": 2, "samples": 1000}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {
                "model": MLP,
                "dynamics": {"kind": "descent", "lr": 0.1, "batch_size": 1, "epochs": 10**12},
            },
            r"dynamics\.epochs: .* the limit is 1e\+12",
        ),
        ({"model": MLP | {"hidden": [1] * 1000}}, r"model\.hidden: has too many values"),
        ({"model": student(), "extra_noise": {f"n{k}": OU for k in range(33)}}, "the limit is 32"),
        (
            {
                "model": {
                    "kind": "custom",
                    "width": 1,
                    "init": [1],
                    "loss": lambda w, eta: w.sum(),
                },
                "dynamics": DESCENT | {"max_norm": 1},
            },
            "no units with incoming weights",
        ),
    ],
)
def test_what_is_past_a_limit_or_could_not_act_is_refused(settings, message):
    with pytest.raises(dropsde.InputError, match=message):
        run(**settings)
