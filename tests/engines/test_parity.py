import numpy as np
import pytest
import torch

import dropsde
from dropsde.engines.choice import choose
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
    OU,
    advanced,
    assert_close,
    objective_and_weights,
    run,
    scenario,
    student,
)
from tests.models.test_student_teacher import awkward

HEUN = FLOW | {"method": "heun"}
MINIBATCH = DESCENT | {"batch_size": 4, "max_norm": 0.25, "decay": {"factor": 0.5, "every": 7}}
MODELS = [
    student(),
    student(width=8, mirrored=True, beta=2),
    student(width=500),
    student(width=1, dim=1, teacher={"weights": [[1]]}),
    student(width=21, dim=7, teacher={"units": 9}),
    student(samples=10, dim=3),
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("engine", ["fused", "torchsde"])
def test_the_three_engines_follow_one_path(engine, model):
    cell = scenario(model=model)
    own, reference = advanced(engine, cell), advanced("torch", cell)
    assert_close(own.weights, reference.weights, 1e-11)
    assert_close(own.noise, reference.noise, 1e-11)


@pytest.mark.parametrize("noise", NOISES, ids=lambda noise: noise["kind"])
@pytest.mark.parametrize(
    ("model", "dynamics"), [(MODELS[0], HEUN), (MODELS[5], HEUN), (MODELS[5], MINIBATCH)]
)
def test_the_kernel_takes_the_torch_engines_steps(model, dynamics, noise):
    cell = scenario(model=model, noise=noise, dynamics=dynamics)
    assert_close(
        *(advanced(engine, cell, variances=[0.3]).weights for engine in ("fused", "torch"))
    )


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("model", [awkward(2), awkward(3), awkward(2, samples=6), MODELS[2]])
def test_the_kernel_handles_parallel_and_zero_rows_in_both_precisions(model, precision):
    own = advanced("fused", scenario(model=model, precision=precision), [1])
    assert_close(own.weights, advanced("torch", scenario(model=model), [1]).weights, 1e-6)


@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("torchsde", {}),
        ("fused", {"dynamics": HEUN}),
        ("fused", {"model": MODELS[5], "noise": BERNOULLI, "dynamics": MINIBATCH}),
        ("torch", {"model": MODELS[5], "noise": BERNOULLI, "dynamics": MINIBATCH}),
    ],
)
def test_cutting_a_run_into_blocks_changes_no_bit(engine, settings):
    cell = scenario(**settings)
    assert torch.equal(
        advanced(engine, cell, [30]).weights, advanced(engine, cell, [1, 12, 17]).weights
    )


@pytest.mark.parametrize("engine", ["fused", "torch"])
@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("heun", 2)])
def test_the_order_of_each_method(method, order, engine):
    model = student(width=3, init={"weights": [[1, 0.5], [-0.3, 0.8], [0.4, 0.9]]})
    sweep = {"dynamics.dt": [0.1, 0.05, 0.025]}
    results = run(
        model=model, noise="none", dynamics=FLOW | {"method": method}, engine=engine, sweep=sweep
    )
    coarse, middle, fine = results["weights"].isel(snapshot=-1, replica=0).values
    ratio = np.linalg.norm(coarse - middle) / np.linalg.norm(middle - fine)
    assert np.log2(ratio) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize(("noise", "second"), [(OU, 1), (BERNOULLI, 0)])
def test_heuns_second_stage_takes_the_next_value_only_of_correlated_noise(noise, second):
    settings = {"noise": noise, "dynamics": HEUN | {"duration": 0.05}, "replicas": 1}
    results = run(**settings)
    objective, _ = objective_and_weights()
    start, end = torch.tensor(results["weights"].values[0]).view(2, 1, 1, -1)
    eta = torch.tensor(results["eta"].values[0]).view(2, 1, 1, 1, -1)
    first = objective.gradient(start, [eta[0]])
    assert_close(
        end, start - 0.025 * (first + objective.gradient(start - 0.05 * first, [eta[second]]))
    )


def test_auto_takes_the_kernel_and_torchsde_declines_with_its_reason():
    assert choose(scenario()).engine == "fused"
    for settings in ({"noise": BERNOULLI}, {"dynamics": HEUN}, {"dynamics": DESCENT}):
        with pytest.raises(dropsde.InputError, match="only Euler flow under OU noise"):
            run(engine="torchsde", **settings)


def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(dropsde.InputError, match=r"device: .*cuda:99 cannot be used"):
        run(device="cuda:99")
