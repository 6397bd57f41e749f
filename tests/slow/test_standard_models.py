"""Whole runs of online SGD, of masks that are not rescaled, and of keys that move together."""

import numpy as np

import dropsde
from dropsde.results.summary import summary
from tests.helpers import DESCENT, assert_close, last, run, student
from tests.objectives.test_unrescaled import MASK, SENSING
from tests.scenario.test_companions import SWEEP, along


def test_a_linear_model_settles_at_the_known_error():
    dim, lr, noise = 10, 0.03, 0.5
    results = run(
        model={"kind": "linear", "init": {"std": 0}, "teacher": {"dim": dim, "label_noise": noise}},
        noise="none",
        dynamics={"kind": "descent", "lr": lr, "batch_size": 1, "steps": 20_000},
        record={"points": 201, "spacing": "linear"},
        replicas=16,
    )
    assert not results["position"].isel(snapshot=0).any()
    error = results["loss"].isel(snapshot=slice(5, None)).mean() - noise**2
    np.testing.assert_allclose(error, lr * noise**2 * dim / (1 - lr * (dim + 2)), 0.04)


def test_a_factorization_is_measured_with_the_factor_and_its_slow_flow_keeps_it():
    p, baselines = 0.001, ["katzenberger", "limit", "predicted"]
    results = run(
        model=SENSING, noise=MASK | {"p": p}, dynamics=DESCENT, baselines=baselines, replicas=1
    )
    for group in (results, results["katzenberger"], results["limit"]):
        product = (1 - p) * last(group["u"]).values[0] @ last(group["v"]).values[0].T
        assert_close(last(group["singular_values"])[0], np.linalg.svd(product)[1])
        assert_close(last(group["recovery_error"]) ** 2 * 5, last(group["loss"]))
        assert group is results or last(group["loss"]) < 1e-12
    assert "noise.rescale" in results["predicted"].attrs["declined"]


def test_it_is_a_coordinate_in_results_tables_comparisons_and_later_runs(tmp_path):
    settings = {"dynamics": DESCENT, "baselines": ["noiseless"]}
    run(tmp_path, sweep=SWEEP, **settings)
    results = dropsde.open_results(tmp_path)
    for group in (results, results["noiseless"]):
        assert group["beta"].dims == ("width",)
        assert group["beta"].values.tolist() == [1, 1, 3]
    alone = run(model=student(width=8, beta=3), **settings)
    assert_close(results["loss"].sel(width=8), alone["loss"])
    assert summary(results).iloc[:, :2].to_dict("list") == {"width": [2, 4, 8], "beta": [1, 1, 3]}
    assert dropsde.table(results, "loss").index.names == ["width", "beta"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "width, beta" in page
    assert "The sweep moves beta with width." in page

    later = run(
        sweep={"model.width": [8, 2], "model.beta": along([3, 2])}, start=tmp_path, **settings
    )
    assert_close(later["loss"].sel(width=8).isel(snapshot=0), last(alone["loss"]))
    table = dropsde.compare(results, later).differences
    assert table.iloc[:2, 1:4].to_dict("list") == {
        "width": [2, 8],
        "first_beta": [1, 3],
        "second_beta": [2, 3],
    }
    assert list(dropsde.compare(results, results).differences)[1:3] == ["width", "beta"]
