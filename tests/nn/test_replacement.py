"""`replace_dropout`, in a user's own loop."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from dropsde import InputError, NoiseLayer, advance_noise, replace_dropout
from dropsde.nn.dropouts import Interception
from tests.helpers import assert_close

SLOW = {"kind": "telegraph", "gamma": 0.1}
BOTH = pytest.mark.parametrize("noise", [SLOW, {"kind": "bernoulli"}], ids=["slow", "fresh"])


class Block(nn.Module):
    """It has each sort of dropout, and uses one layer twice."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, 0.3, batch_first=True)
        self.drop, self.out = nn.Dropout(0.2), nn.Linear(8, 8)

    def forward(self, inputs):
        hidden = self.drop(self.out(self.drop(self.layer(inputs))))
        heads = hidden.unflatten(-1, (2, 4)).transpose(1, 2)
        p = 0.25 if self.training else 0.0
        heads = functional.scaled_dot_product_attention(heads, heads, heads, None, p, True)
        return hidden + functional.dropout(heads.transpose(1, 2).flatten(2), 0.4, self.training)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.drop = function, nn.Dropout()

    def forward(self, inputs):
        return self.function(self, inputs)


def replaced(module, noise=SLOW, **options):
    return replace_dropout(module, **noise | {"quiet": True, "seed": 0} | options)


def block(noise=SLOW, seed=0):
    torch.manual_seed(0)
    model = Block().double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return replaced(model, noise, optimizer=optimizer, seed=seed), optimizer


X = torch.randn(4, 5, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def train(model, optimizer, steps):
    for _ in range(steps):
        gradient(model, model(X).square().mean())
        optimizer.step()


@pytest.mark.parametrize("kind", ["ou", "telegraph"])
@pytest.mark.parametrize("gamma", [0, 1e-3, 0.3, 25])
def test_the_law_is_exact_at_any_gamma_and_counts_optimizer_steps(kind, gamma):
    layer, ones = nn.Dropout(0.2), torch.ones(20_000)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    replaced(layer, {"kind": kind, "gamma": gamma}, optimizer=optimizer)
    path = []
    for _ in range(6):
        path.append(layer(ones) - 1)
        assert torch.equal(layer(ones[:77]) - 1, path[-1][:77])
        optimizer.step()
    path, lags = torch.stack(path), (torch.arange(6)[:, None] - torch.arange(6)).abs()
    assert_close(path @ path.T / len(ones), 0.25 * torch.exp(-gamma * lags), 0.01)
    # Small changes are lost in that tolerance, so they get one of their own.
    change = float(path.diff(dim=0).square().mean())
    assert change == pytest.approx(-0.5 * math.expm1(-gamma), rel=0.03 if kind == "ou" else 0.4)


@pytest.mark.parametrize(
    ("layer", "shape", "slow", "fresh"),
    [
        (nn.Dropout(), (9, 8, 30), [2], [0, 1, 2]),
        (nn.Dropout(inplace=True), (9, 30, 8, 7), [1], [0, 1, 2, 3]),
        (nn.Dropout1d(), (9, 30, 8), [1], [0, 1]),
        (nn.Dropout1d(), (30, 8), [0], [0]),
        (nn.Dropout2d(), (9, 30, 8, 7), [1], [0, 1]),
        (nn.Dropout3d(), (30, 9, 8, 7), [0], [0]),
        (Calling(lambda _, x: functional.dropout2d(x)), (9, 30, 8, 7), [1], [0, 1]),
        (Calling(lambda _, x: torch.dropout_(x, 0.5, True)), (9, 30), [1], [0, 1]),
    ],
)
def test_a_mask_varies_along_the_units_or_else_as_torchs_does(layer, shape, slow, fresh):
    def varies(module):
        mask = module(torch.ones(shape))
        assert mask.unique().tolist() == [0, 2]
        return [axis for axis in range(mask.dim()) if mask.diff(dim=axis).any()]

    assert varies(layer) == fresh
    assert varies(replaced(copy.deepcopy(layer), {"kind": "bernoulli"})) == fresh
    assert varies(replaced(copy.deepcopy(layer))) == slow


class Ones(Interception):
    """Takes our own way through attention, with a mask that changes nothing."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def factor(self, dropout):
        return torch.ones(getattr(dropout, self.shape), dtype=torch.float64)


PADDING = torch.arange(5) >= torch.tensor([5, 3, 4, 1])[:, None]
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("shape", ["entries", "units"])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("made", "inputs", "given"),
    [
        ({}, [X] * 3, {"attn_mask": FUTURE, "is_causal": True}),
        ({"bias": False}, [X[0]] * 3, {"key_padding_mask": PADDING[1]}),
        ({"kdim": 3, "vdim": 2}, [X[:, :2], X[..., :3], X[..., :2]], {}),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            [X] * 3,
            {"attn_mask": FUTURE, "key_padding_mask": PADDING},
        ),
        (
            {},
            [X] * 3,
            {"attn_mask": X.mT[..., None].mean(0) * X[0, :, :5], "average_attn_weights": False},
        ),
    ],
)
def test_multi_head_attention_is_torchs(made, inputs, given, need_weights, shape):
    layer = nn.MultiheadAttention(8, 2, batch_first=True, dtype=torch.float64, **made)
    for each in layer.requires_grad_(False).parameters():
        each.normal_()
    expected = layer(*inputs, need_weights=need_weights, **given)
    with Ones(shape):
        found = layer(*inputs, need_weights=need_weights, **given)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", ["entries", "units"])
@pytest.mark.parametrize(
    ("keys", "given"),
    [
        (X[None, :, :3], {"is_causal": True, "scale": 0.7}),
        (X[None, :2], {"enable_gqa": True}),
        (X[None], {"attn_mask": FUTURE}),  # The last query may see no key.
    ],
)
def test_scaled_dot_product_attention_is_torchs(keys, given, shape):
    def attend():
        query = X[None].clone().requires_grad_()
        output = functional.scaled_dot_product_attention(query, keys, keys.cos(), **given)
        return output, *torch.autograd.grad(output.square().sum(), query)

    expected = attend()
    with Ones(shape):
        torch.testing.assert_close(attend(), expected)


def test_fresh_noise_matches_torchs_dropout_in_law_attention_included():
    torch.manual_seed(0)
    stock, inputs = Block().double().requires_grad_(False), X[:1].expand(6000, -1, -1)
    ours = replaced(copy.deepcopy(stock), {"kind": "bernoulli"})
    first, second = (model(inputs).flatten(1) for model in (stock, ours))
    assert ((first.mean(0) - second.mean(0)).abs() < 4.5 * first.std(0) / 3000**0.5).all()
    assert_close(second.std(0) / first.std(0), 1, 0.04)
    assert_close(second.T.corrcoef(), first.T.corrcoef(), 0.08)


def test_attention_drops_whole_heads_at_every_length():
    layer = replaced(nn.MultiheadAttention(32, 32, 0.5, batch_first=True))
    sums = [
        layer(x, x, x, average_attn_weights=False)[1].sum(-1).detach()
        for x in (torch.randn(2, 3, 32), torch.randn(1, 7, 32))
    ]
    heads = sums[0][0, :, 0].round()
    assert heads.unique().tolist() == [0, 2]
    for each in sums:
        assert_close(each, heads[:, None].expand(each.shape), 1e-5)


@pytest.mark.parametrize(
    "twice",
    [
        Calling(lambda own, x: own.drop(own.drop(x))),
        Calling(lambda own, x: functional.dropout(functional.dropout(x))),
        nn.Sequential(*[nn.Dropout()] * 2),
    ],
)
def test_each_call_within_a_pass_has_a_mask_of_its_own(twice):
    kept = replaced(twice)(torch.ones(9000)) != 0
    assert float(kept.double().mean()) == pytest.approx(0.25, abs=0.02)


@BOTH
def test_a_pass_is_a_function_of_the_state_and_eval_mode_is_torchs(noise):
    (model, optimizer), generator = block(noise), torch.get_rng_state()
    first = model(X)
    assert torch.equal(model.forward(X), first)
    assert torch.equal(torch.get_rng_state(), generator)
    optimizer.step()
    assert not torch.equal(model(X), first)
    torch.manual_seed(0)
    assert torch.equal(model.eval()(X), Block().double().eval()(X))


def test_micro_batches_add_up_to_the_whole_batch():
    model, _ = block()
    parts = sum(gradient(model, model(part).square().sum()) for part in X.split(1))
    assert_close(parts, gradient(model, model(X).square().sum()))


@BOTH
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_any_module_changes_no_gradient(noise, reentrant):
    (model, _), x = block(noise), X.clone().requires_grad_()

    def saving(module, inputs):
        return checkpoint(module, inputs, use_reentrant=reentrant)

    found = saving(model, saving(model, x)) + saving(model.layer, saving(model.drop, x))
    expected = model(model(x)) + model.layer(model.drop(x))
    assert_close(*(gradient(model, each.square().sum()) for each in (found, expected)))


@pytest.mark.parametrize("part", [lambda own: functional.dropout, lambda own: own.drop])
def test_a_checkpointed_part_that_would_get_another_mask_is_refused(part):
    model = Calling(lambda own, x: checkpoint(part(own), own.drop(x), use_reentrant=False))
    with pytest.raises(InputError, match="Calling checkpoints a part"):
        replaced(model)(X)


@BOTH
@pytest.mark.parametrize("source", ["model", "optimizer", "pickle"])
def test_training_goes_on_to_the_same_bits(noise, source):
    (model, optimizer), (resumed, its_optimizer) = block(noise), block(noise, seed=1)
    shapes = {name: each.shape for name, each in model.state_dict().items()}
    train(model, optimizer, 2)
    weights, moments = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    assert {name: each.shape for name, each in weights.items()} == shapes
    if source == "optimizer":
        weights = {name: weights[name] for name in Block().state_dict()}
    else:
        del moments["dropsde_noise"]
    if source == "pickle":
        resumed = pickle.loads(pickle.dumps(model))
        replaced(
            resumed, noise, optimizer=(its_optimizer := torch.optim.Adam(resumed.parameters()))
        )
    else:
        resumed.load_state_dict(weights)
    its_optimizer.load_state_dict(moments)
    train(model, optimizer, 2)
    train(resumed, its_optimizer, 2)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_copy_is_on_its_own_and_says_so_if_nothing_advances_it():
    model, optimizer = block()
    twin, expected = copy.deepcopy(model), model(X)
    average = AveragedModel(model, avg_fn=lambda old, new, _: (old + new) / 2, use_buffers=True)
    for _ in range(2):
        train(model, optimizer, 1)
        average.update_parameters(model)
    assert torch.equal(twin(X), expected)
    assert average(X).isfinite().all()
    with pytest.warns(UserWarning, match="nothing has advanced its noise"):
        [twin.drop(X) for _ in range(100)]


def test_a_new_optimizer_that_was_not_handed_over_is_noticed():
    model, optimizer = block()
    for _ in range(2):
        [model.drop(X) for _ in range(3)]
        optimizer.step()
    [model.drop(X) for _ in range(299)]
    with pytest.warns(UserWarning, match="or a new optimizer"):
        model.drop(X)


def test_a_dropout_keeps_its_p_through_a_spell_without_noise():
    layer = replaced(nn.Dropout(0.3), {"kind": "telegraph", "gamma": 1})
    for _ in range(2):
        assert replaced(layer, {"kind": "none"})(X).equal(X)
    assert replaced(layer, {"kind": "telegraph", "gamma": 1}).p == 0.3


def test_a_second_call_changes_the_settings_and_still_steps_once():
    model, optimizer = block()
    optimizer.step()
    replaced(model, {"kind": "ou", "gamma": 2, "sigma": 0.1}, optimizer=optimizer)
    optimizer.step()
    advance_noise(model)
    layers = [each for each in model.modules() if isinstance(each, NoiseLayer)]
    assert {(each.step, each.gamma, each.sigma) for each in layers} == {(3, 2, 0.1)}


def test_a_schedule_for_torchs_dropout_still_works():
    model = replaced(nn.Sequential(nn.Dropout(0.1), NoiseLayer("gaussian", sigma=1)))
    assert [each.p for each in model] == [0.1, 0.5]
    assert torch.equal(model(X), model(X))
    assert isinstance(model[0], nn.Dropout)
    model[0].p = model[1].p = 0
    assert torch.equal(model(X), X)


@BOTH
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_example_gradients_and_ensembles(noise):
    models = [block(noise, seed)[0] for seed in range(2)]

    def loss(tensors, inputs):
        return torch.func.functional_call(models[0], tensors, inputs).square().sum()

    weights = dict(models[0].named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0))(weights, X[:, None])
    expected = gradient(models[0], models[0](X[3:]).square().sum())
    assert_close(torch.cat([each[3].flatten() for each in found.values()]).detach(), expected)
    losses = torch.vmap(loss, (0, None))(torch.func.stack_module_state(models), X)
    torch.testing.assert_close(losses, torch.stack([each(X).square().sum() for each in models]))


@BOTH
def test_autocast_and_data_parallel_copies_see_the_same_masks(noise):
    model, x = block(noise)[0].float(), X.float()
    expected = model(x)
    with torch.autocast("cpu"):
        assert (model(x) - expected).abs().mean() < 0.03
    # What `nn.DataParallel` does for each device.
    replica = model._replicate_for_data_parallel()
    replica.out = nn.Linear(8, 8)
    assert not torch.equal(replica(x), expected)
    replica.out, replica.drop = model.out, model.drop._replicate_for_data_parallel()
    assert torch.equal(replica(x), expected)


def test_an_interrupted_pass_leaves_torchs_own_dropout_alone():
    def interrupt(own, inputs):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replaced(Calling(interrupt))(X)
    assert functional.dropout(X).eq(0).diff(dim=0).any()


def test_it_says_what_it_replaced_and_what_it_could_not(capsys):
    model = nn.ModuleDict(
        {"a": Block(), "b": nn.LSTM(2, 2, 2, dropout=0.1), "c": nn.AlphaDropout()}
    )
    with pytest.warns(UserWarning, match="b drops between its layers.* c is an alpha dropout"):
        assert replace_dropout(model, "bernoulli") is model
    model["a"](X.float())
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("a.drop,", "a.layer.self_attn", "that a calls"))
    with pytest.warns(UserWarning, match="Calling calls rand_like"):
        replaced(Calling(lambda own, x: x * (torch.rand_like(x) > 0.5)))(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replaced(nn.Linear(1, 1)), "no dropout to replace"),
        (lambda: advance_noise(nn.Dropout()), "Call replace_dropout"),
        (lambda: replace_dropout(nn.Dropout(), "ou"), "gamma: is missing"),
        (lambda: replaced(nn.Dropout(), at="0"), "at: is a key of scenarios"),
        (lambda: replaced(nn.Dropout(), optimizer=1), "needs a torch optimizer"),
        (lambda: NoiseLayer("ou", gamma=1), "sigma: is missing"),
    ],
)
def test_a_mistake_gets_its_remedy(call, message):
    with pytest.raises(InputError, match=message):
        call()
