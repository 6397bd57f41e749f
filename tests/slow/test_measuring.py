"""Every model with every further measurement, during the run, afterwards and in a new process."""

import gc
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import dropsde
from dropsde.objectives.base import build_objective
from dropsde.objectives.hessian import Hessian
from tests.helpers import DESCENT, FLOW, OU, assert_close, last, run, scenario, student
from tests.objectives.test_requests import ALL, NETWORKS, SENSING, TELEGRAPH, gradient_norm, problem
from tests.runner.test_later import FUNCTIONS
from tests.test_contract import MODELS, files  # noqa: F401 - it is a fixture

WITHOUT_EXAMPLES = "student", "sensing", "completion", "loss"


VARIABLES = [
    "sharpness",
    "hessian_trace",
    "masked_test_loss",
    "sampled_test_loss",
    "sampled_spread",
]
CASES = {
    "buffers and widths": NETWORKS["classifier"] | {"sweep": {"model.width": [2, 3]}},
    "module": NETWORKS["module"],
    "schedule and window": problem()
    | {
        "noise": OU | {"sigma": {"schedule": [0.5, 0.1]}, "from": 1},
        "extra_noise": {"more": TELEGRAPH | {"at": "inputs", "until": 4}},
    },
    "student": {
        "model": student(width=2, samples=6),
        "dynamics": FLOW | {"duration": 0.3},
        "sweep": {"model.dim": [2, 3], "noise.gamma": [1, 50]},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_measuring_afterwards_equals_measuring_during_the_run(case):
    settings = CASES[case] | {"baselines": ["noiseless", "averaged"], "engine": "torch"}
    keys = {"points": 3, "spacing": "linear", "weights": case != "student" and "every"}
    during = run(**settings, record=keys | {"also": ALL, "measure": FUNCTIONS})
    plain = run(**settings, record=keys)
    gc.collect()
    later = dropsde.measure(plain, ALL, **FUNCTIONS)
    assert "slope" not in plain
    for group in ("", "noiseless/", "averaged/"):
        for name in (*VARIABLES, *FUNCTIONS):
            assert later[group + name].dims == during[group + name].dims
            assert_close(later[group + name], during[group + name], 1e-9)
    assert set(dropsde.summary(later)) == set(dropsde.summary(during))


@pytest.fixture(params=[name for name in MODELS if name != "alexnet"])
def model(request, files):  # noqa: F811
    settings = MODELS[request.param] | {"dynamics": DESCENT | {"lr": 0.003, "steps": 2}}
    if isinstance(settings.get("data"), str):
        settings["data"] = files[settings["data"]]
    return request.param, settings | {
        "noise": OU | {"at": "units" if "sparse" in request.param else None}
    }


def test_each_models_products_are_second_differences_of_its_recorded_loss(model):
    objective = build_objective(scenario(**model[1]), [0, 1])
    weights, buffers = objective.init(2)
    generator = torch.Generator().manual_seed(0)
    weights += 0.05 * torch.randn(weights.shape, generator=generator, dtype=weights.dtype)
    direction = torch.randn(weights.shape, generator=generator, dtype=weights.dtype)
    direction /= direction.norm(dim=-1, keepdim=True)
    product = Hessian(objective).products(weights, direction[:, :, None], buffers)[:, :, 0]
    with torch.no_grad():
        ahead, here, behind = (
            objective.evaluate(weights + step * direction, (), None, buffers)["loss"]
            for step in (2e-5, 0, -2e-5)
        )
    assert_close((product * direction).sum(-1), (ahead + behind - 2 * here) / 4e-10, 1e-4)


def test_each_model_is_measured_afterwards_as_during_the_run(model):
    name, settings = model
    words = ALL[:1] if name in WITHOUT_EXAMPLES else ALL[1:] if "cnn" in name else ALL
    functions = {"clean": lambda w, path: path.loss(w), "slope": gradient_norm}
    keys = {"points": 2, "weights": True, "also": words, "measure": functions}
    during = run(**settings, record=keys, sweep={"noise.sigma": [0, 0.3]}, engine="torch")
    assert not during.attrs["problems"]
    assert_close(during["clean"], during["loss"])
    later = dropsde.measure(during, words, **functions)
    for variable in {"sharpness", "masked_test_loss", "sampled_spread", "slope"} & {*during}:
        assert_close(last(later[variable]), last(during[variable]), 1e-9)
    for variable in {"masked_test_loss", "sampled_test_loss"} & {*during}:
        change = during[variable] - during["test_loss"]
        assert_close(change.sel(sigma=0), 0, 1e-9)
        assert abs(change.sel(sigma=0.3)).max() > 1e-7


def test_a_theorys_path_is_measured_too_and_a_prediction_is_left_as_it_is():
    settings = {"model": SENSING, "noise": OU | {"sigma": 0.1}, "dynamics": FLOW}
    settings |= {"baselines": ["katzenberger", "predicted"], "replicas": 1}
    during = run(**settings, record={"points": 3, "weights": "every", "also": "curvature"})
    later = dropsde.measure(during, "curvature", slope=gradient_norm)
    assert_close(later["katzenberger/sharpness"], during["katzenberger/sharpness"], 1e-7)
    assert later["katzenberger/slope"].max() < 1e-4
    assert "slope" not in later["predicted"]


def test_a_new_process_measures_a_folder_of_the_fused_engine(tmp_path):
    np.savetxt(tmp_path / "t.csv", np.random.default_rng(0).normal(size=(40, 4)), delimiter=",")
    settings = {"model": {"kind": "mlp", "width": 5}, "noise": TELEGRAPH, "dynamics": DESCENT}
    settings |= {"data": {"kind": "table", "path": tmp_path / "t.csv"}, "precision": "float32"}
    during = run(**settings, record={"points": 4, "also": ALL})
    run(tmp_path / "out", **settings, record={"points": 4, "weights": "every"})
    code = (
        "import dropsde, json, sys\n"
        "results = dropsde.measure(dropsde.open_results(sys.argv[1]), sys.argv[2:])\n"
        "print(json.dumps({k: v.values.tolist() for k, v in results.data_vars.items()}))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "out", *ALL])
    for name in ("sharpness", "hessian_trace", "masked_test_loss", "sampled_test_loss"):
        assert_close(json.loads(printed)[name], during[name], 1e-5)
