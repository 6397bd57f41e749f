"""A module's own dropouts, as the places of a scenario's noise."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import dropsde
from dropsde.engines.batch import Batch
from dropsde.runner.baselines.simulated import averaged, noiseless
from tests.helpers import BERNOULLI, DESCENT, assert_close, last, run, scenario
from tests.nn.test_replacement import Calling
from tests.objectives.test_recipes import TEXT, assert_same_state, ours, trained

SLOW = {"kind": "telegraph", "gamma": 0.1}
ONES = {"kind": "arrays", "x": np.ones((6, 3, 4)), "y": np.zeros((6, 3, 4)), "test_fraction": 0}


class Encoder(nn.Module):
    """A stock encoder, which has the positions first."""

    def __init__(self, p=0.2):
        super().__init__()
        self.embed, self.out = nn.Embedding(5, 4), nn.Linear(4, 5)
        layer = nn.TransformerEncoderLayer(4, 2, 6, p)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.out(self.encoder(self.embed(tokens.T))).transpose(0, 1)


ENCODER = {"model": {"kind": "module", "module": Encoder}, "data": TEXT}
ENCODER |= {"criterion": "cross_entropy", "dynamics": DESCENT | {"steps": 4}, "replicas": 1}
ENCODER["record"] = {"points": 2}


def cell_of(**settings):
    return scenario(**settings).cells[()]


def calling(function, **settings):
    """Settings for a module that gives `function` of its inputs, while its one weight is 1."""
    module = Calling(lambda own, x: own.weight * function(own, x))
    module.weight = nn.Parameter(torch.ones(1))
    return {"model": {"kind": "module", "module": module}, "data": ONES, "noise": SLOW} | settings


def first_losses(cell, replicas):
    """Each replica's loss under the masks of its first step."""
    batch = Batch([cell], range(replicas))
    state = batch.start()
    blocks = zip(batch.take(state, 1).eta, batch.samplers, strict=True)
    eta = [path[:, :, 0, :, : each.width] for path, each in blocks]
    return batch.objective.loss(state.weights, eta)[0].detach().numpy()


def test_with_the_noise_off_a_stock_encoder_follows_a_plain_loop():
    torch.manual_seed(0)
    given, plain = Encoder(), Encoder(0).double()
    plain.load_state_dict(given.state_dict())
    results = ours(model={"kind": "module", "module": given}, data=TEXT, criterion="cross_entropy")
    x, y = torch.tensor(TEXT["x"]), torch.tensor(TEXT["y"])
    expected = trained(plain, x, y, lambda z, y: functional.cross_entropy(z.mT, y))
    assert_same_state(found := dropsde.trained_module(results), expected)
    assert found.encoder.layers[0].dropout.p == 0.2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.MultiheadAttention(4, 2, 0.5), nn.Dropout1d(0.1)

    def forward(self, inputs):
        x = inputs.transpose(0, 1)
        heads = self.drop(self.layer(x, x, 4 * x)[0].transpose(0, 1))[:, None]
        heads = functional.scaled_dot_product_attention(
            heads, heads, heads, None, 0.3 * self.training
        )
        return functional.dropout(heads.flatten(0, 2), 0.2, self.training).view(inputs.shape)


def test_fresh_noise_matches_torchs_dropout_in_law():
    torch.manual_seed(0)
    module, x = Attention().double().requires_grad_(False), torch.randn(1, 3, 4).double()
    expected = module(x.expand(60_000, -1, -1)).square().sum((1, 2)).numpy()
    data = ONES | {"x": x.expand(1000, -1, -1), "y": np.zeros((1000, 12))}
    model = {"kind": "module", "module": module.requires_grad_()}
    losses = first_losses(cell_of(model=model, data=data, noise="bernoulli"), 40)
    assert losses.mean() == pytest.approx(expected.mean(), abs=4 * expected.std() / 24_000**0.5)
    # Masks that examples shared would scatter far more.
    assert losses.std() == pytest.approx(expected.std() / 1000**0.5, rel=0.4)
    assert expected.mean() > 2 * module.eval()(x).square().sum().item()


@pytest.mark.parametrize("kind", ["telegraph", "ou"])
def test_each_dropout_keeps_its_own_variance_in_the_run_and_in_its_baselines(kind):
    """The outputs are 6 ones under each dropout, so the mean loss is 12 + 6 v1 + 6 v2."""

    def halves(own, x):
        first, second = x.chunk(2, -1)
        return torch.cat([own.drop(first), functional.dropout(second, 0.2, own.training)], -1)

    settings = calling(halves, noise=SLOW | {"kind": kind}, dynamics=DESCENT | {"steps": 1})
    results = run(**settings, baselines=["noiseless", "averaged"], record={"points": 2})
    for group in (results, results["noiseless"]):
        assert_close(group["penalty"][:, 0], 6 * 1 + 6 * 0.25)
    losses = first_losses(cell_of(**settings), 400)
    assert losses.mean() == pytest.approx(19.5, abs=4 * losses.std() / 20)
    # The mean loss is 19.5 times the square of the one weight, which starts at 1.
    assert_close(last(results["averaged/position"]), 1 - DESCENT["lr"] * 2 * 19.5)


def test_leaving_p_out_is_giving_the_modules_own_and_the_two_can_run_side_by_side():
    cases = {"own": {}, "given": {"noise.p": 0.2}}
    results = run(**ENCODER, noise=SLOW | {"at": "dropout:*.0"}, cases=cases)
    for name in ("loss", "noisy_loss", "penalty"):
        assert_close(*results[name], 1e-9)


@pytest.mark.parametrize(
    ("noise", "shapes", "per_example"),
    [
        (SLOW, [(2,), (4,), (6,)], False),
        (BERNOULLI, [(2, 3, 3), (3, 4), (3, 6)], True),
        (BERNOULLI | {"per": "batch"}, [(2,), (4,), (6,)], False),
        (BERNOULLI | {"mask": "unit"}, [(2,), (4,), (6,)], True),
        (SLOW | {"per": "example"}, [(2, 3, 3), (3, 4), (3, 6)], True),
    ],
)
def test_what_a_mask_is_tied_to_also_in_the_baselines(noise, shapes, per_example):
    cell = cell_of(**ENCODER, noise=noise)
    for each in (averaged(cell).cell, noiseless(cell).cell, cell):
        sites = Batch([each], [0]).objective.sites
        assert [site.place.shape for site in sites[:3]] == shapes
    assert [site.per_example for site in sites] == [per_example] * 8


@pytest.mark.parametrize(
    ("noise", "names"),
    [
        ({"at": "dropout:*.1"}, ["1.self_attn", "1.dropout1", "1.dropout", "1.dropout2"]),
        ({"at": "*.dropout1"}, ["0.dropout1", "1.dropout1"]),
        ({"at": "encoder.layers.0.self_attn", "p": 0.1}, ["0.self_attn"]),
    ],
)
def test_dropouts_are_named_by_their_paths(noise, names):
    sites = Batch([cell_of(**ENCODER, noise=SLOW | noise)], [0]).objective.sites
    assert [site.place.name for site in sites] == [f"dropout:encoder.layers.{k}" for k in names]


@pytest.mark.parametrize(
    "function",
    [
        lambda own, x: own.drop(x) if own.training else x,
        lambda own, x: functional.dropout(x),
        lambda own, x: own.drop(x.transpose(0, 1)).transpose(0, 1),
        lambda own, x: own.drop(x.flatten(0, 1)).view(x.shape),
        lambda own, x: x * own.drop(torch.ones(4)),
    ],
    ids=["skipped in eval mode", "always on", "positions first", "flat", "without examples"],
)
def test_however_a_dropout_is_called_a_feature_has_one_value(function):
    batch = Batch([cell_of(**calling(function))], range(3))
    state = batch.start()
    (eta,), objective = batch.noise_at(state), batch.objective
    measured = objective.evaluate(state.weights, [eta])
    assert_close(measured["loss"], 12)
    for loss in (measured["noisy_loss"], objective.loss(state.weights, [eta])):
        assert_close(loss, 3 * (1 + eta[:, :, 0]).square().sum(-1))


def test_a_module_may_cut_off_padding_and_call_a_layer_twice():
    def trimmed(own, x):
        kept = own.drop(own.drop(x[:, : int(x[0, :, 0].count_nonzero())]))
        return functional.pad(kept, (0, 0, 0, 3 - kept.shape[1]))

    data = ONES | {"x": ONES["x"] * [[1], [1], [0]]}
    losses = first_losses(cell_of(**calling(trimmed, data=data, noise="bernoulli")), 100)
    assert losses.mean() == pytest.approx(8 * 4, abs=4 * losses.std() / 10)


def test_a_module_whose_dropout_was_replaced_runs_as_the_plain_one():
    plain = Encoder()
    changed = dropsde.replace_dropout(copy.deepcopy(plain), "ou", gamma=1, quiet=True)
    first, second = (
        run(**ENCODER | {"model": {"kind": "module", "module": each}}, noise=SLOW)
        for each in (plain, changed)
    )
    assert first["loss"].equals(second["loss"])


def test_a_sweep_has_baselines_and_a_crossover_and_goes_on_from_its_folder(tmp_path):
    model = {"kind": "module", "module": nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))}
    settings = {"model": model, "data": ONES, "noise": "telegraph", "record": {"points": 2}}
    settings |= {"sweep": {"noise.gamma": [0.01, 1]}, "baselines": ["averaged", "noiseless"]}
    whole = run(**settings, dynamics=DESCENT | {"steps": 6}, analyses=["crossover", "regularizer"])
    assert not whole.attrs["problems"]
    assert 0 < whole["analysis/crossover/predicted"] < 10
    # The loss is quadratic in eta, so the noise adds exactly vR.
    found = whole["analysis/regularizer"]
    assert (abs(found["sampled"] - 1) < found["sampled_high"] - found["sampled_low"]).all()
    run(tmp_path, **settings, dynamics=DESCENT | {"steps": 3})
    rest = run(**settings, dynamics=DESCENT | {"steps": 3}, start=tmp_path)
    assert (last(rest["loss"]) == last(whole["loss"])).all()


class Recurrent(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0]


RECURRENT = {"model": {"kind": "module", "module": Recurrent(4, 4, 2, True, True, 0.5)}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (calling(lambda own, x: own.drop(x) if own.training else 2 * x), "cannot be measured"),
        (calling(None) | RECURRENT, "dropout:Recurrent drops between its layers"),
        (calling(lambda own, x: x), "no dropout of its own"),
        (calling(lambda own, x: functional.dropout(x, 0.0)), r"noise\.p: .* all have p = 0"),
        (ENCODER | {"noise": SLOW | {"at": "weights"}}, r"noise\.p: is missing, and weights:"),
        (ENCODER | {"noise": BERNOULLI | {"acts": "add"}}, "a dropout only scales"),
        (
            ENCODER | {"noise": BERNOULLI | {"at": "weights", "mask": "unit"}},
            r"noise\.mask: is only",
        ),
        ({"noise": SLOW}, r"noise\.p: is missing\. Add it"),
        ({"noise": BERNOULLI | {"relative": True}}, r"noise\.relative: is only for a module"),
    ],
)
def test_what_cannot_be_run_is_refused_with_its_cause(settings, message):
    with pytest.raises(dropsde.InputError, match=message):
        run(**settings)
