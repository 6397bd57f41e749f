"""`replace_dropout`, in a user's own loop."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from dropsde import InputError, NoiseLayer, advance_noise, replace_dropout, restore_dropout
from dropsde.nn.dropouts import Interception
from dropsde.nn.replacement import with_torch_dropouts
from tests.helpers import assert_close

SLOW = {"kind": "telegraph", "gamma": 0.1}
BOTH = pytest.mark.parametrize("noise", [SLOW, {"kind": "bernoulli"}], ids=["slow", "fresh"])


class Block(nn.Module):
    """It has each sort of dropout, and uses one layer twice."""

    def __init__(self, p=None):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, p or 0.3, batch_first=True)
        self.drop, self.out, self.p = nn.Dropout(p or 0.2), nn.Linear(8, 8), p

    def forward(self, inputs):
        hidden = self.drop(self.out(self.drop(self.layer(inputs))))
        heads = hidden.unflatten(-1, (2, 4)).transpose(1, 2)
        p = (self.p or 0.25) if self.training else 0.0
        heads = functional.scaled_dot_product_attention(heads, heads, heads, None, p, True)
        merged = heads.transpose(1, 2).flatten(2)
        return hidden + functional.dropout(merged, self.p or 0.4, self.training)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.drop = function, nn.Dropout()

    def forward(self, inputs):
        return self.function(self, inputs)


def replaced(module, noise=SLOW, **options):
    options = {"quiet": True, "seed": 0} | options
    return replace_dropout(module, **noise | options | ({} if "gamma" in noise else {"seed": None}))


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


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


@pytest.mark.parametrize("p", [None, 0.35])
@pytest.mark.parametrize("before", [None, SLOW])
def test_bernoulli_is_torchs_dropout_to_the_bit_attention_included(p, before):
    def run(**noise):
        torch.manual_seed(0)
        model = Block(p if not noise else None).double()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if noise:
            replace_dropout(replaced(model, before) if before else model, **noise, quiet=True)
        train(model, optimizer, 3)
        return dict(model.named_parameters()), torch.get_rng_state()

    ours = run(kind="bernoulli", **{"p": p} if p else {})
    torch.testing.assert_close(ours, run(), rtol=0, atol=0)


def test_fresh_gaussian_noise_has_each_dropouts_variance_at_each_call():
    def attend(own, x):
        keys = torch.zeros(1, 1, 4, 1)
        return functional.scaled_dot_product_attention(x, keys, keys + 1, dropout_p=0.2)

    model, ones = replaced(Calling(attend), {"kind": "gaussian"}), torch.ones(1, 1, 20_000, 1)
    first, second = seeded(model, ones), model(ones)
    assert_close([first.var(), (first * second).mean()], [0.25 / 4, 1], 0.006)
    assert_close(model.drop(ones).var(), 1, 0.03)


@pytest.mark.parametrize("inner", [{"kind": "bernoulli"}, {"kind": "none"}])
def test_a_part_may_have_another_noise_than_the_whole(inner):
    model = Calling(lambda own, x: own.part(x))
    model.part = Calling(lambda own, x: functional.dropout(own.drop(x)))
    expected = seeded(model, X) if inner["kind"] == "bernoulli" else X
    replaced(replaced(model).part, inner)
    assert torch.equal(seeded(model, X), expected)

    model = replaced(nn.Sequential(*[Calling(lambda _, x: functional.dropout(x)) for _ in "ab"]))
    expected = model[1](X)
    replaced(model[0], inner)
    assert torch.equal(model[1](X), expected)


@pytest.mark.parametrize("noise", [SLOW, {"kind": "bernoulli"}, {"kind": "gaussian"}])
def test_a_given_strength_reaches_attention_without_dropout_unless_in_eval_mode(noise):
    model, heads = Calling(lambda own, x: own.part(x)), X[None].repeat(1, 4, 1, 1)
    model.part = Calling(lambda _, x: functional.scaled_dot_product_attention(x, x, x, None, 0.0))
    clean = model(heads)
    assert torch.equal(replaced(model, noise)(heads), clean)
    replaced(model, noise, **{"sigma" if noise["kind"] == "gaussian" else "p": 0.5})
    assert not torch.allclose(model(heads), clean)
    model.part.eval()
    assert torch.equal(model(heads), clean)


def test_second_derivatives_go_through_attention():
    model, _ = block()
    assert torch.autograd.gradgradcheck(model, X[:1, :2].clone().requires_grad_(), fast_mode=True)


def helper(inputs):
    return functional.dropout(inputs)


class Methods(nn.Module):
    """It has no `forward`."""

    def encode(self, inputs):
        return functional.dropout(inputs)

    def decode(self, inputs):
        return helper(inputs)

    def fit(self, inputs):
        for _ in range(2):
            advance_noise(self)
            outputs = functional.dropout(inputs)
        return outputs


def test_each_method_with_a_dropout_has_noise_of_its_own():
    model, ones = replaced(Methods(), gamma=0), torch.ones(99)
    for method in (model.encode, model.decode, model.fit):
        assert torch.equal(method(ones), method(ones))
    assert not torch.equal(model.encode(ones), model.decode(ones))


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


def test_a_pass_is_a_function_of_the_state_and_eval_mode_is_torchs():
    (model, optimizer), generator = block(), torch.get_rng_state()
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

    def loss(call):
        whole = call(model, call(model, x))
        return (whole + call(model.layer, call(model.drop, x))).square().sum()

    found, expected = seeded(loss, saving), seeded(loss, nn.Module.__call__)
    assert_close(gradient(model, found), gradient(model, expected))


@pytest.mark.parametrize("part", [lambda own: functional.dropout, lambda own: own.drop])
def test_a_checkpointed_part_that_would_get_another_mask_is_refused(part):
    model = Calling(lambda own, x: checkpoint(part(own), own.drop(x), use_reentrant=False))
    with pytest.raises(InputError, match="Calling checkpoints a part"):
        replaced(model)(X)


@pytest.mark.parametrize("source", ["model", "optimizer", "pickle"])
def test_training_goes_on_to_the_same_bits(source):
    (model, optimizer), (resumed, its_optimizer) = block(), block(seed=1)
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
        replaced(resumed, optimizer=(its_optimizer := torch.optim.Adam(resumed.parameters())))
    else:
        resumed.load_state_dict(weights)
    its_optimizer.load_state_dict(moments)
    train(model, optimizer, 2)
    train(resumed, its_optimizer, 2)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_copies_have_independent_noise_until_they_load_a_state_dict():
    model, ones = (
        replaced(Calling(lambda own, x: functional.dropout(own.drop(x)))),
        torch.ones(9000),
    )
    copies = [model, copy.deepcopy(model), copy.deepcopy(model)]
    copies.append(copy.deepcopy(copies[1]))
    kept = torch.stack([twin(ones) for twin in copies])
    assert_close(kept.corrcoef(), torch.eye(4), 0.04)
    copies[3].load_state_dict(model.state_dict())
    assert torch.equal(copies[3](ones), kept[0])


def test_weights_can_be_averaged():
    model, optimizer = block()
    average = AveragedModel(model, avg_fn=lambda old, new, _: (old + new) / 2, use_buffers=True)
    for _ in range(2):
        train(model, optimizer, 1)
        average.update_parameters(model)
    assert average(X).isfinite().all()


class Forgetful(Calling):
    def __getstate__(self):
        return {"function": self.function}

    def __setstate__(self, state):
        self.__init__(**state)


def test_a_part_that_pickles_only_its_settings_keeps_its_noise():
    model = replaced(Forgetful(lambda _, x: functional.dropout(x)))
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict(), strict=False)
    assert torch.equal(twin(X), model(X))


def small():
    return nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 3)).double()


def descend_by_hand(model, steps):
    for _ in range(steps):
        gradient(model, model(X).square().mean())
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad


@pytest.mark.parametrize(
    "make",
    [
        lambda: replaced(small()),
        lambda: replaced(nn.ModuleDict({"part": small()}))["part"],
        lambda: copy.deepcopy(block()[0]),
        lambda: copy.deepcopy(block()[0].layer.train()).requires_grad_(),
    ],
)
def test_noise_that_nothing_advances_is_refused_once_the_weights_move(make):
    model = make()
    for _ in range(5):
        model(X).sum().backward()
    with pytest.raises(InputError, match=r"stood still\. Give replace_dropout the optimizer"):
        descend_by_hand(model, 3)


def test_a_new_optimizer_that_was_not_handed_over_is_refused():
    model = small()
    replaced(model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    train(model, optimizer, 2)
    with pytest.raises(InputError, match="or a new optimizer"):
        train(model, torch.optim.SGD(model.parameters()), 31)


def test_noise_may_be_frozen_and_a_step_may_try_many_weights():
    descend_by_hand(replaced(small(), gamma=0), 5)
    model, losses = small(), []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=40)

    def closure():
        losses.append(model(X).square().mean())
        gradient(model, losses[-1])
        return losses[-1].detach()

    replaced(model, optimizer=optimizer)
    optimizer.step(closure)
    assert (len(losses), model[0].step) == (40, 1)


def test_a_forgotten_layer_that_sees_no_weights_warns():
    layer = replaced(nn.Dropout())
    with pytest.warns(UserWarning, match="Nothing has advanced"):
        [layer(X) for _ in range(100)]


class Twice(torch.optim.SGD):
    def step(self):
        super().step()
        super().step()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, weights):
        self.inner = torch.optim.SGD(weights)

    def step(self):
        self.inner.step()


@pytest.mark.parametrize("kind", [Twice, Wrapper, lambda weights: torch.optim.SGD(weights, 0)])
def test_any_optimizers_step_counts_once(kind):
    model = small()
    torch.optim.SGD(model.parameters())  # From here on, torch runs the hooks in SGD's own step.
    replaced(model, optimizer=(optimizer := kind(model.parameters())))
    train(model, optimizer, 3)
    assert model[0].step == 3


def test_a_distributed_checkpoint_is_no_step():
    model = small()
    replaced(model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    get_state_dict(model, optimizer)
    assert model[0].step == 0


def test_the_model_looks_as_it_did():
    model, _ = block()
    assert [type(child).__name__ for child in model.children()] == [
        type(child).__name__ for child in Block().children()
    ]
    assert all(buffer.is_meta for buffer in model.to("meta").buffers())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_restoring_gives_back_the_model_as_it_was():
    (model, optimizer), stock = block(), Block().double()
    replaced(model, p=0.6)
    with pytest.raises(InputError, match="restore_dropout"):
        torch.jit.script(model)
    stock.load_state_dict(restore_dropout(model).state_dict())
    optimizer.step()
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert torch.equal(seeded(model, X), seeded(stock, X))
    assert torch.equal(seeded(torch.jit.script(model.drop), X), seeded(stock.drop, X))


def test_a_noise_layer_is_given_back_or_made_a_dropout():
    model = nn.Sequential(NoiseLayer("ou", gamma=1, sigma=1, dim=1), nn.Dropout(0.1))
    restore_dropout(replaced(model))(X)
    assert (model[0].noise.kind, model[0].step) == ("ou", 2)
    first, second = with_torch_dropouts(replaced(model))
    assert (type(first), first.p, first.dropsde_dim) == (nn.Dropout, 0.5, 1)
    assert vars(second).keys() == vars(nn.Dropout()).keys()
    assert not model.state_dict()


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


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_example_gradients_and_ensembles():
    models = [block(SLOW, seed)[0] for seed in range(2)]

    def loss(tensors, inputs):
        return torch.func.functional_call(models[0], tensors, inputs).square().sum()

    weights = dict(models[0].named_parameters())
    found = torch.vmap(torch.func.grad(loss), (None, 0))(weights, X[:, None])
    expected = gradient(models[0], models[0](X[3:]).square().sum())
    assert_close(torch.cat([each[3].flatten() for each in found.values()]).detach(), expected)
    losses = torch.vmap(loss, (0, None))(torch.func.stack_module_state(models), X)
    torch.testing.assert_close(losses, torch.stack([each(X).square().sum() for each in models]))


def test_autocast_and_data_parallel_copies_see_the_same_masks():
    model, x = block()[0].float(), X.float()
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
        assert replace_dropout(model, "gaussian") is model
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
        (lambda: NoiseLayer("gaussian", sigma=1, seed=0), "seed: .* torch.manual_seed"),
        (lambda: replace_dropout(nn.Dropout(), "bernoulli", seed=0), "seed: .* torch.manual_seed"),
        (lambda: replaced(nn.Dropout(), dim=3)(X), "no axis dim=3"),
        (lambda: replaced(nn.Dropout())(X[..., :1]), "length 1.* with dim"),
    ],
)
def test_a_mistake_gets_its_remedy(call, message):
    with pytest.raises(InputError, match=message):
        call()
