"""A user's module is trained as a plain torch loop would train it, stacked or not."""

import random
import types
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dropsde
from dropsde.analysis import crossover
from dropsde.models.own import objective
from dropsde.noise.minibatches import Minibatches
from dropsde.objectives.base import build_objective
from dropsde.runner import checkpoint as checkpoints
from dropsde.runner.recording import Recording
from tests.helpers import DESCENT, FLOW, NOISES, assert_close, last, run, scenario

RANDOM = np.random.default_rng(0)
X, Y = torch.tensor(RANDOM.normal(size=(14, 4))), torch.tensor(RANDOM.normal(size=(14, 1)))
DATA = {"kind": "arrays", "x": X, "y": Y, "test_fraction": 0}
STEPS, BATCH = 7, 5
ADAMW = {"optimizer": "adamw", "weight_decay": 0.1, "eps": 1e-4, "clip": 1.5}


class Net(nn.Module):
    """Two layers, between which a subclass does something."""

    def __init__(self, width=4):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, width), nn.Dropout(), nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.drop(self.between(self.first(x)).tanh()))

    def between(self, hidden):
        return hidden


class Convolution(Net):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 2, (2, 1), bias=False), nn.BatchNorm2d(2)

    def between(self, hidden):
        return self.norm(self.conv(hidden.view(-1, 1, 2, 2))).flatten(1)


class Attention(Net):
    def __init__(self):
        super().__init__(8)
        self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def between(self, hidden):
        return self.block(hidden.view(-1, 2, 4)).flatten(1)


class SpareHead(Net):
    def __init__(self):
        super().__init__()
        self.spare, self.embed = nn.Linear(4, 1), lambda x: self.first(x)
        self.last.weight.requires_grad_(False)

    def between(self, hidden):
        return self.embed(hidden)


class Spectral(Net):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.first)


class Complex(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3, dtype=torch.cdouble))

    def between(self, hidden):
        return torch.fft.irfft(torch.fft.rfft(hidden) * self.gain)


class LowRank(Net):
    """It merges its update into the first layer in eval mode."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.eye(4, 2)), nn.Parameter(torch.zeros(2, 4))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.first.weight.data += (-1 if mode else 1) * (self.down @ self.up).detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        update = 0 if self.merged else x @ (self.down @ self.up).T
        return self.last(self.drop(self.first(x) + update))


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.first.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


class Limited(Net):
    def between(self, hidden):
        if self.training:
            self.last.weight.data = self.last.weight.data.renorm(2, 0, 0.3)
        return hidden


class Counting(Net):
    calls = 0

    def between(self, hidden):
        self.calls += self.training
        return hidden * min(1, self.calls / 5)


class Caching(Net):
    """It keeps what it has computed from a weight for as long as that weight's version holds."""

    version = None

    def between(self, hidden):
        if self.version != self.first.weight._version:
            self.version, self.size = self.first.weight._version, self.first.weight.detach().norm()
        return hidden / self.size


class Experts(Net):
    """Each batch goes to one of two layers, so each of them sits some steps out."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        return super().forward(self.experts[int(self.training and x[0, 0] > 0)](x))


class RandomFeatures(Net):
    def __init__(self):
        super().__init__()
        self.mix = torch.tensor(np.random.normal(size=(4, 4))) * random.uniform(1, 2)

    def between(self, hidden):
        return hidden @ self.mix


class HookedInside(Net):
    def between(self, hidden):
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return hidden


class Growing(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("sizes", torch.ones(1))

    def between(self, hidden):
        if self.training:
            self.sizes.resize_(len(self.sizes) + 1)[-1] = hidden.detach().std()
        return hidden / self.sizes.mean()


class Helped(Net):
    """It keeps state in a helper object, in a cache for eval mode, and in its own generator."""

    def __init__(self):
        super().__init__()
        self.helper, self.cache = types.SimpleNamespace(calls=torch.zeros(())), OrderedDict()
        self.generator = np.random.default_rng(0)

    def between(self, hidden):
        if not self.training:
            return hidden * self.cache.setdefault("size", self.first.weight.detach().norm())
        self.helper.calls += 1
        return hidden * self.generator.uniform(1, 2) / self.helper.calls


class OnGraph(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("neighbours", torch.eye(4).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.neighbours, x.T).T)


class Checkpointed(Net):
    def forward(self, x):
        hidden = checkpoint(lambda x: self.drop(self.first(x)).relu(), x, use_reentrant=False)
        return checkpoint(lambda x: self.last(self.drop(x)), hidden, use_reentrant=False)


class NotCheckpointed(Net):
    def forward(self, x):
        return self.last(self.drop(self.drop(self.first(x)).relu()))


STACKED = [Net, Convolution, Attention, SpareHead]
ALONE = {
    LowRank: "eval mode changes",
    Hooked: "first.weight has a hook",
    Limited: "it changes last.weight itself",
    Counting: "it keeps state in calls",
    Caching: "it keeps state in",
    Experts: "torch.vmap cannot run it",
    RandomFeatures: "mix differs between replicas",
    HookedInside: "has a hook",
    Growing: "it keeps state in sizes",
    Helped: "it keeps state in",
    Checkpointed: "activation checkpointing",
}


def settings_for(module, steps=STEPS, recipe=(), **settings):
    return {
        "model": {"kind": "module", "module": module},
        "data": DATA,
        "noise": "none",
        "dynamics": DESCENT | {"steps": steps, "batch_size": BATCH, **dict(recipe)},
        "record": {"points": 3, "weights": True},
    } | settings


def plain_loop(module, replica, loss=functional.mse_loss, x=X, y=Y):
    """Train with the dropouts off, as ADAMW says, and return the module in eval mode."""
    for layer in module.modules():
        vars(layer).update(p=0.0, dropout=0.0 if hasattr(layer, "num_heads") else None)
        if vars(layer)["dropout"] is None:
            del vars(layer)["dropout"]
    optimizer = torch.optim.AdamW(module.train().parameters(), 0.05, weight_decay=0.1, eps=1e-4)
    batches = Minibatches(0, [replica], len(y), BATCH)
    for rows, count in zip(batches.rows(0, STEPS)[0], batches.sizes(0, STEPS), strict=True):
        optimizer.zero_grad()
        loss(module(x[rows[:count]]), y[rows[:count]]).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.5)
        optimizer.step()
    return module.eval().requires_grad_(False)


def as_built(settings, replica):
    return build_objective(scenario(**settings), [replica]).modules.builder.build(replica)


def remark_on(settings):
    return build_objective(scenario(**settings), [0]).remark


@pytest.fixture
def never_stacked(monkeypatch):
    return lambda: monkeypatch.setattr(objective, "_MOST_STACKED_VALUES", 0)


@pytest.mark.parametrize(
    ("module", "stacks"),
    [(module, stacks) for module in [*STACKED, Spectral, Complex] for stacks in (True, False)]
    + [(module, True) for module in [*ALONE, OnGraph]],
)
def test_with_the_noise_off_a_module_follows_a_plain_loop(module, stacks, never_stacked):
    if not stacks:
        never_stacked()
    settings = settings_for(module, recipe=ADAMW)
    results = run(**settings)
    if module in STACKED or module in ALONE:
        way = ALONE.get(module, "run stacked" if stacks else "too large")
        assert way in remark_on(settings)
    for replica in (0, 1):
        expected = plain_loop(as_built(settings, replica), replica)
        assert_close(last(results["loss"])[replica], functional.mse_loss(expected(X), Y), 1e-9)
    if module not in (Counting, Growing, Helped, OnGraph):
        rebuilt = dropsde.trained_module(results, replica=1).state_dict()
        for name, tensor in expected.state_dict().items():
            assert_close(rebuilt[name], tensor, 1e-9)


@pytest.mark.parametrize(
    ("module", "changes"),
    [
        (Convolution, {"noise": NOISES[1], "recipe": {"momentum": 0.9, "max_norm": 1}}),
        (Attention, {"noise": NOISES[4], "recipe": ADAMW}),
        (Attention, {"noise": NOISES[2] | {"at": ["dropout", "first", "inputs", "labels"]}}),
        (
            Convolution,
            {
                "noise": NOISES[3] | {"at": "weights"},
                "dynamics": FLOW | {"dt": 0.5, "method": "heun", "rate": 0.1},
            },
        ),
    ],
)
def test_stacking_changes_nothing_under_noise(module, changes, never_stacked, monkeypatch):
    monkeypatch.setattr(objective, "_FEWEST_TRACED_STEPS", 1 if module is Convolution else 100)
    settings = settings_for(module, **changes, baselines=["averaged"], record={"points": 2})
    assert "run stacked" in remark_on(settings)
    stacked = run(**settings)
    never_stacked()
    alone = run(**settings)
    for name in ("position", "loss", "noisy_loss", "regularizer", "averaged/position"):
        assert_close(stacked[name], alone[name], 1e-8)


def test_a_difference_that_shows_only_during_the_run_starts_the_paths_again(monkeypatch):
    expected, by_autograd = (
        run(**settings_for(Net))["position"],
        objective.UserObjective._by_autograd,
    )

    def wrong_later(self, *given):
        return [each * (2 if (self._step or 0) > 0 else 1) for each in by_autograd(self, *given)]

    monkeypatch.setattr(objective.UserObjective, "_by_autograd", wrong_later)
    assert_close(run(**settings_for(Net))["position"], expected)


def test_a_checkpointed_part_is_recomputed_with_its_own_masks():
    first, second = (
        run(**settings_for(each, noise=NOISES[3])) for each in (Checkpointed, NotCheckpointed)
    )
    for name in ("position", "regularizer"):
        assert_close(first[name], second[name])


def test_an_instance_keeps_its_hooks_and_a_reused_layer_is_left_untouched():
    settings = settings_for(given := Hooked(), recipe=ADAMW)
    found = dropsde.trained_module(run(**settings))
    assert_close(found(X).detach(), plain_loop(given.double(), 0)(X))
    shared = nn.Linear(4, 4)
    before = shared.weight.detach().clone()
    results = run(**settings_for(lambda: nn.Sequential(shared, nn.Linear(4, 1))))
    assert torch.equal(shared.weight, before)
    assert_close(results["position"][1, 0, :16], before.flatten())


class Shaky(Net):
    """It skips its dropout now and then, and draws from all three generators."""

    def forward(self, x):
        hidden = self.first(x)
        if not self.training or random.random() < 0.5:
            hidden = self.drop(hidden)
        shake = torch.randn_like(hidden) + np.random.normal() if self.training else 0
        return self.last(hidden + shake)


def test_other_randomness_is_shared_by_cells_and_survives_a_break(tmp_path):
    noise, sweep = {"kind": "ou", "sigma": 1e-9}, {"noise.gamma": [0.1, 1]}
    settings = {"noise": noise, "sweep": sweep, "baselines": ["noiseless"]}
    outside = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    whole = run(**settings_for(Shaky, 6, **settings))
    assert torch.equal(outside[0], torch.get_rng_state())
    assert (outside[1], *outside[2]) == (random.getstate(), *np.random.get_state()[1])
    assert_close(whole["position"][0], whole["position"][1], 1e-7)
    assert_close(whole["position"], whole["noiseless/position"], 1e-7)
    assert not np.allclose(last(whole["loss"]), last(run(**settings_for(Net, 6))["loss"]))
    run(tmp_path, **settings_for(Shaky, 3, **settings))
    rest = run(**settings_for(Shaky, 3, **settings), start=tmp_path)
    assert_close(last(rest["position"]), last(whole["position"]))


def test_state_that_no_checkpoint_holds_starts_again_and_is_never_gone_on_from(
    tmp_path, monkeypatch
):
    settings, add = settings_for(Counting), Recording.add
    monkeypatch.setattr(checkpoints, "INTERVAL_SECONDS", 0)

    def interrupted(self, snapshot, state):
        if snapshot == 2:
            raise KeyboardInterrupt
        add(self, snapshot, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recording, "add", interrupted) or run(tmp_path, **settings)
    results = run(tmp_path, **settings)
    assert results["loss"].equals(run(**settings)["loss"])
    with pytest.raises(dropsde.InputError, match=r"start: .* kept state in calls"):
        run(**settings, start=tmp_path)
    with pytest.raises(dropsde.InputError, match="keeps state outside"):
        dropsde.trained_module(results)


def test_a_tensor_that_each_pass_overwrites_is_no_state(tmp_path):
    class Watched(Net):
        def between(self, hidden):
            self.seen = hidden
            return hidden

    run(tmp_path, **settings_for(Watched, 3))
    rest = run(**settings_for(Watched, 4), start=tmp_path)
    assert_close(last(rest["position"]), last(run(**settings_for(Net))["position"]))


def test_a_trained_part_leaves_eval_mode_and_a_frozen_or_single_one_stays():
    def build():
        parts = [nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval() for _ in range(2)]
        return nn.Sequential(parts[0], parts[1].requires_grad_(False), nn.Dropout().eval(), Net())

    sites = build_objective(scenario(**settings_for(build, noise=NOISES[1])).cells[()], [0]).sites
    assert [site.place.name for site in sites] == ["dropout:0.1", "dropout:3.drop"]


def test_a_builders_arguments_can_be_swept_and_keep_their_case_and_their_types(tmp_path):
    seen = []

    def build(Width, act=nn.Tanh, sizes=(), norm="layer", flag=None):  # noqa: N803
        seen.append((act, sizes, norm, flag))
        return nn.Sequential(nn.Linear(4, Width), act(), nn.Linear(Width, 1))

    arguments = {"act": nn.GELU, "sizes": {0: (1, 2)}, "norm": None, "flag": True}
    settings = settings_for(lambda **given: build(**given), sweep={"model.arguments.Width": [2, 3]})
    settings["model"]["arguments"] = arguments
    run(tmp_path, **settings)
    assert seen[-1] == (nn.GELU, {0: (1, 2)}, None, True)
    network = dropsde.trained_module(dropsde.open_results(tmp_path), Width=3)
    assert (network[0].out_features, type(network[1])) == (3, nn.GELU)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.out = nn.Embedding(5, 4, 2), nn.Dropout(), nn.Linear(4, 3)

    def forward(self, ids, Mask, scale):  # noqa: N803
        assert (ids.dtype, Mask.dtype) == (torch.int64, torch.bool)
        hidden = self.drop(self.embed(ids)) * Mask[..., None] * scale[:, None, None]
        return types.SimpleNamespace(logits=self.out(hidden + hidden.mean(1, keepdim=True)))


class Rows(dict):
    def __getitem__(self, rows):
        return Rows({name: values[rows] for name, values in self.items()})


class Unpacking(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, rows):
        return self.module(**dict(rows.items())).logits


@pytest.mark.parametrize("stacks", [True, False])
def test_keyword_inputs_ignored_classes_and_a_given_test_set(stacks, never_stacked, monkeypatch):
    if not stacks:
        never_stacked()
    monkeypatch.setattr("dropsde.models.own.pool._VALUES_ALONE", 500)
    mask = torch.arange(4) < torch.tensor(RANDOM.integers(1, 5, (20, 1)))
    x = Rows(
        ids=torch.tensor(RANDOM.integers(5, size=(20, 4))), Mask=mask, scale=torch.rand(20).double()
    )
    y = torch.tensor(RANDOM.integers(3, size=(20, 4))).where(mask, -100)
    data = {"kind": "arrays", "x": dict(x[:14].items()), "y": y[:14]}
    data |= {"x_test": dict(x[14:].items()), "y_test": y[14:]}
    criterion = {"kind": "cross_entropy", "smoothing": 0.1}
    settings = settings_for(Tagger, recipe=ADAMW, data=data, criterion=criterion)
    results = run(**settings)
    assert ("run stacked" in remark_on(settings)) == stacks

    def loss(outputs, targets):
        return functional.cross_entropy(outputs.mT, targets, label_smoothing=0.1)

    for replica in (0, 1):
        expected = plain_loop(Unpacking(as_built(settings, replica)), replica, loss, x, y[:14])
        assert_close(last(results["loss"])[replica], loss(expected(x[:14]), y[:14]))
        assert_close(last(results["test_loss"])[replica], loss(expected(x[14:]), y[14:]))
        hits = (expected(x[14:]).argmax(-1) == y[14:])[mask[14:]]
        assert_close(last(results["test_accuracy"])[replica], hits.double().mean())


def test_an_example_whose_only_target_is_ignored_counts_for_no_model():
    y = np.array([0, 1, -100, 2] * 3 + [0, 1])
    settings = {"model": {"kind": "linear"}, "criterion": "cross_entropy", "dynamics": DESCENT}
    kept = DATA | {"x": X[y >= 0], "y": y[y >= 0]}
    assert_close(*(run(**settings, data=data)["loss"] for data in (DATA | {"y": y}, kept)))


def gaussian_likelihood(outputs, targets):
    return (outputs[:, 0] - targets).square() * outputs[:, 1].exp() - outputs[:, 1]


def read_as_a_number(outputs, targets):
    return gaussian_likelihood(outputs, targets) + 0 * outputs.max().item()


@pytest.mark.parametrize("loss", [gaussian_likelihood, read_as_a_number])
def test_a_custom_criterion_gets_outputs_and_targets_as_a_plain_loop_would(loss):
    criterion, data = {"kind": "custom", "loss": loss}, DATA | {"y": Y[:, 0]}
    settings = settings_for(lambda: nn.Linear(4, 2), recipe=ADAMW, criterion=criterion, data=data)
    expected = plain_loop(as_built(settings, 1), 1, lambda *pair: loss(*pair).mean(), y=Y[:, 0])
    assert_close(last(run(**settings)["loss"])[1], loss(expected(X), Y[:, 0]).mean())


def test_a_custom_criterion_on_classes_equals_the_built_in_one_with_its_accuracy():
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets, reduction="none")

    settings = {"model": {"kind": "mlp", "width": 3}, "data": DATA | {"y": np.arange(14) % 3}}
    own = run(**settings, criterion=(criterion := {"kind": "custom", "loss": loss}))
    built_in = run(**settings, criterion="cross_entropy")
    for name in ("loss", "accuracy", "noisy_loss", "regularizer"):
        assert_close(own[name], built_in[name], 1e-8)
    assert "does not cover this criterion" in crossover.objection(
        scenario(**settings, criterion=criterion).cells[()]
    )


def test_logits_of_one_class_may_be_squeezed_and_in_a_dict_and_a_loss_may_hold_tensors():
    class Binary(Net):
        def forward(self, x):
            return {"logits": super().forward(x).squeeze()}

    weighted, y = (
        nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(2.0)),
        Y[:11, 0] > 0,
    )
    criterion = {
        "kind": "custom",
        "loss": lambda outputs, targets: weighted(outputs, 1.0 * targets),
    }
    data = DATA | {"x": X[:11], "y": y.long()}
    results = run(**settings_for(Binary, criterion=criterion, data=data))
    outputs = dropsde.trained_module(results)(X[:11])["logits"].detach()
    assert_close(last(results["loss"])[0], weighted(outputs, y.double()).mean())
    assert "accuracy" not in results


def test_a_last_layer_of_zeros_does_not_hide_that_examples_mix(monkeypatch):
    def build():
        nn.init.zeros_((last := nn.Linear(4, 1)).weight)
        return nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), last)

    monkeypatch.setattr("dropsde.models.own.pool._VALUES_ALONE", 50)
    results = run(**settings_for(build))
    outputs = dropsde.trained_module(results)(X).detach()
    assert_close(last(results["loss"])[0], functional.mse_loss(outputs, Y))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["script", "trace", "compile"])
def test_a_scripted_or_compiled_module_trains_as_the_plain_one(how):
    def build():
        return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))

    change = {
        "script": torch.jit.script,
        "trace": lambda module: torch.jit.trace(module, torch.ones(2, 4)),
        "compile": torch.compile,
    }[how]
    noise = NOISES[3] | {"at": "inputs"}
    changed, plain = (
        run(**settings_for(each, noise=noise)) for each in (lambda: change(build()), build)
    )
    assert_close(changed["position"], plain["position"])


def tied_through_memory():
    module = Net()
    module.last.weight.data = module.first.weight.data[:1]
    return module


class Rebinding(Net):
    def between(self, hidden):
        self.last.bias = nn.Parameter(self.last.bias.detach() / 2)
        return hidden


class Unseeded(Net):
    def between(self, hidden):
        return hidden + np.random.default_rng().normal()


def with_unseeded_weights():
    layer = nn.Linear(4, 1)
    layer.weight.data = torch.tensor(np.random.default_rng().normal(size=(1, 4)))
    return layer


def custom(loss):
    return settings_for(Net, criterion={"kind": "custom", "loss": loss})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (settings_for(Rebinding), "replaces its parameter last.bias"),
        (settings_for(tied_through_memory), "first.weight and last.weight are tied"),
        (settings_for(Unseeded), "different outputs for the same inputs and seeds"),
        (settings_for(with_unseeded_weights), "starts differently each time"),
        (settings_for(SpareHead()), "model.module: cannot be copied .* lambda"),
        (
            settings_for(Net, model={"kind": "module", "module": Net, "arguments": {"a": 1}}),
            "argument 'a'",
        ),
        (
            settings_for(Net, model={"kind": "module", "module": Net(), "arguments": {"a": 1}}),
            "already built",
        ),
        (
            settings_for(
                lambda: Net(1),
                noise=NOISES[3],
                data=DATA | {"x": X[:, None].repeat(1, 2, 1), "y": X[:, :2]},
            ),
            "has one feature.* dim",
        ),
        (settings_for(Checkpointed, noise=NOISES[3] | {"at": "weights"}), "would recompute"),
        (
            settings_for(
                Net, noise="bernoulli", dynamics={"kind": "descent", "lr": 0.1, "slow_duration": 1}
            ),
            "slow time needs one variance",
        ),
        (
            settings_for(Net, model={"kind": "linear"}, data=DATA | {"x": {"a": X}}),
            "takes no keyword inputs",
        ),
        (custom(functional.mse_loss), r"criterion\.loss: gives \(\) .* reduction='none'"),
        (
            custom(lambda outputs, targets: outputs - targets[:, 0]),
            r"criterion\.loss: gives \(\d, \d\)",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_before_the_run(settings, message, monkeypatch, tmp_path):
    monkeypatch.setattr("dropsde.runner.execute.run_task", lambda *_: pytest.fail("it has begun"))
    with pytest.raises(dropsde.InputError, match=message):
        run(tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
