import numpy as np
import pytest
import torch

import dropsde
from dropsde.data.source import load_data
from dropsde.engines.batch import Batch
from dropsde.models.factorization import ratings as completion_scores
from dropsde.models.factorization.fused import FusedCompletion
from tests.helpers import (
    BERNOULLI,
    DESCENT,
    FLOW,
    NOISES,
    advanced,
    assert_close,
    finite_differences,
    last,
    mean_over_all_masks,
    objective_and_weights,
    run,
    scenario,
)

DIAGONAL = {
    "kind": "matrix_sensing",
    "width": 4,
    "target": {"matrix": np.diag([3, 2, 0.3]).tolist()},
    "init": {"std": 0.3},
}
SENSING = {"kind": "matrix_sensing", "width": 3, "target": {"shape": [5, 4], "rank": 2}}
COMPLETION = SENSING | {"kind": "matrix_completion", "sampling": {"skew": 1}}
MODELS = [
    SENSING,
    SENSING | {"samples": 12, "label_noise": 0.1},
    COMPLETION,
    COMPLETION | {"samples": 30},
]
MINIBATCH = DESCENT | {"batch_size": 8, "max_norm": 0.9, "decay": {"factor": 0.5, "every": 7}}


@pytest.mark.parametrize("settings", MODELS)
def test_dropout_adds_the_explicit_regularizer(settings):
    objective, weights = objective_and_weights(model=settings)
    expected = objective.loss(weights) + 0.3 / 0.7 * objective.regularizer(weights).sum()
    assert_close(mean_over_all_masks(objective, weights, 0.3), expected)


@pytest.mark.parametrize("settings", MODELS)
def test_the_gradient_matches_finite_differences(settings):
    objective, weights = objective_and_weights(model=settings)
    eta = objective.replicas.tensor([[[[0.5, -1, 0.2]]]])
    expected = finite_differences(
        lambda w: objective.loss(w, [eta]) + 0.3 * objective.regularizer(w).sum(), weights
    )
    assert_close(
        objective.gradient(weights, [eta], variance=objective.replicas.tensor([[0.3]]))[0, 0],
        expected,
        1e-7,
    )


@pytest.mark.parametrize(
    "settings", [SENSING, COMPLETION, COMPLETION | {"target": {"shape": [40, 30], "rank": 2}}]
)
def test_many_samples_approach_the_population_values(settings):
    many = settings | {"samples": 100_000, "label_noise": 0.5}
    start = (
        run(model=many, replicas=1, dynamics=DESCENT | {"steps": 1}).to_dataset().isel(snapshot=0)
    )
    np.testing.assert_allclose(start["loss"], start["test_loss"], rtol=0.02)
    np.testing.assert_allclose(start["regularizer"], start["population_regularizer"], rtol=0.03)


def test_measurements_from_the_factors_match_those_of_the_full_matrix():
    matrix = np.arange(6.0).reshape(3, 2)
    p, q = np.array([0.5, 0.3, 0.2]), np.array([0.9, 0.1])
    settings = COMPLETION | {
        "target": {"matrix": matrix},
        "sampling": {"rows": 10 * p, "columns": q},
    }
    end = last(run(model=settings).to_dataset()).isel(replica=0)
    product = end["u"].values @ end["v"].values.T
    spectrum = np.linalg.svd(product, compute_uv=False)
    weighted = np.linalg.norm(np.sqrt(np.outer(p, q)) * product, "nuc")
    shares = spectrum / spectrum.sum()
    assert_close(end["singular_values"], spectrum)
    assert_close(end["trace_norm"], spectrum.sum())
    assert_close(end["induced_regularizer"], weighted**2 / 3)
    assert_close(end["effective_rank"], np.exp(-shares @ np.log(shares)))
    assert_close(end["recovery_error"], np.linalg.norm(product - matrix) / np.linalg.norm(matrix))
    assert_close(end["loss"], p @ (product - matrix) ** 2 @ q)


def test_the_averaged_baseline_reaches_the_closed_form_and_descent_approaches_it():
    cases = {
        str(lr): {"dynamics": DESCENT | {"lr": lr, "steps": round(30 / lr)}} for lr in (0.02, 0.002)
    }
    results = run(
        model=DIAGONAL,
        noise=BERNOULLI | {"p": 0.5},
        replicas=16,
        cases=cases,
        baselines=["averaged"],
    )
    optimum = [13 / 6, 7 / 6, 0]
    averaged = last(results["averaged"].to_dataset())
    assert_close(averaged["singular_values"] - optimum, 0, 1e-4)
    assert_close(averaged["regularizer"] / averaged["induced_regularizer"], 1, 1e-4)
    assert_close(averaged["equalization"], 1, 1e-4)
    end = last(results.to_dataset())
    coarse, fine = np.sqrt(((end["singular_values"] - optimum) ** 2).sum("mode").mean("replica"))
    assert fine < coarse / 2
    assert (end["regularizer"] / end["induced_regularizer"])[1].mean() < 1.02


@pytest.mark.parametrize("width", [3, 8, 19, 70])
@pytest.mark.parametrize("noise", [*NOISES, BERNOULLI | {"per": "batch"}], ids=str)
def test_the_kernel_takes_the_torch_engines_steps(noise, width):
    for dynamics, variances in ((MINIBATCH, []), (FLOW, [0.3])):
        cell = scenario(model=MODELS[3] | {"width": width}, noise=noise, dynamics=dynamics)
        own, reference = (advanced(name, cell, [1, 20], variances) for name in ("fused", "torch"))
        assert_close(own.weights, reference.weights)


@pytest.mark.parametrize("width", [3, 70])
def test_packing_the_weights_for_a_long_block_changes_no_bit(width, monkeypatch):
    model, ends = MODELS[3] | {"width": width}, []
    cells = [
        scenario(model=model, noise=BERNOULLI | {"p": p}, dynamics=MINIBATCH) for p in (0.2, 0.5)
    ]
    for ratings in (0, 10**9):
        monkeypatch.setattr("dropsde.models.factorization.fused.RATINGS_TO_PACK", ratings)
        batch = Batch(cells, range(3), variances=[0.3, 0.1])
        state = batch.start()
        FusedCompletion(batch).advance(state, 20)
        ends.append(state.weights)
    assert not torch.equal(ends[0], batch.start().weights)
    assert torch.equal(*ends)


def test_a_replica_of_the_kernel_is_unchanged_by_its_neighbours_even_if_they_diverge():
    settings = {"model": MODELS[3], "noise": BERNOULLI, "dynamics": DESCENT | {"batch_size": 8}}
    among = run(**settings, replicas=3, sweep={"dynamics.lr": [1e3, 0.05, 1e4]})
    assert among["diverged"].all("replica").values.tolist() == [True, False, True]
    assert np.array_equal(among["v"].sel(lr=0.05, replica=[0, 1]), run(**settings)["v"])


@pytest.mark.parametrize("settings", MODELS)
def test_torchsde_follows_the_same_path(settings):
    assert_close(
        *(advanced(name, scenario(model=settings)).weights for name in ("torchsde", "torch"))
    )


def test_max_norm_limits_every_row():
    assert last(run(model=MODELS[3], dynamics=MINIBATCH)["largest_row_norm"]).max() < 0.9 + 1e-12


@pytest.fixture
def ratings(tmp_path):
    """Forty ratings, of which the last ten have an item to themselves."""
    rows = [f"{k % 5},{k % 6 if k < 30 else k},{1 + k % 4}" for k in range(40)]
    (tmp_path / "ratings.csv").write_text("\n".join(rows))
    data = {"kind": "ratings", "path": tmp_path / "ratings.csv", "test_fraction": 0.25}
    return {
        "model": {"kind": "matrix_completion", "width": 11},
        "data": data,
        "dynamics": MINIBATCH,
    }


@pytest.mark.parametrize("center", [True, False])
def test_an_unseen_item_is_predicted_by_the_training_mean(ratings, center):
    ratings["data"]["center"] = center
    objective, weights = objective_and_weights(**ratings)
    u, v = objective.model.factors(weights[0, 0])
    trained = {(user, item - 5) for user, item in objective.sample.train.inputs[0].tolist()}
    loaded = load_data(objective.cell.data)
    table = dict(zip(map(tuple, loaded.pairs.tolist()), loaded.values, strict=True))
    mean, seen = np.mean([table[pair] for pair in trained]), {item for _, item in trained}
    errors = [
        value - (center * mean + float(u[user] @ v[item]) if item in seen else mean)
        for (user, item), value in table.items()
        if (user, item) not in trained
    ]
    assert len(errors) == 10
    assert len(seen) < 16
    measured = objective.evaluate(weights)
    assert_close(objective.held_out(weights)["loss"], np.mean(np.square(errors)))
    assert_close(measured["loss"], objective.loss(weights))
    assert_close(
        objective.regularizer(weights), objective.regularizer(weights, torch.arange(30)[None])
    )


def test_the_tensor_code_for_other_devices_gives_the_kernels_scores(ratings):
    objective, weights = objective_and_weights(replicas=2, **ratings)
    test = objective.sample.test
    arguments = (
        objective.model.table(weights),
        torch.linspace(-1, 1, 22).double().view(1, 2, 11),
        test.inputs,
        test.targets[..., 0],
    )
    assert_close(
        completion_scores._scores_with_tensors(*arguments), completion_scores.scores(*arguments)
    )


def test_changed_data_is_not_mistaken_for_stored_cells(ratings, tmp_path):
    run(tmp_path / "out", **ratings)
    ratings["data"]["path"].write_text(ratings["data"]["path"].read_text() + "\n1,1,5")
    with pytest.raises(dropsde.InputError, match="other settings"):
        run(tmp_path / "out", **ratings)
