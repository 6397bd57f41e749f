import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dropsde import InputError, NoiseLayer
from dropsde.nn import state as noise_state
from dropsde.noise.sampler import NoiseSampler
from dropsde.noise.stream import Replicas
from tests.helpers import NOISES, assert_close
from tests.released import stored

CORRELATED = pytest.mark.parametrize("noise", NOISES[3:], ids=lambda noise: noise["kind"])


def test_correlated_noise_has_one_value_per_unit_and_its_memory():
    layer = NoiseLayer("ou", gamma=0.5, sigma=0.5, dim=1, seed=0)
    first, second = (layer(torch.ones(2, 50_000, 3)) - 1 for _ in range(2))
    assert (first == first[:1, :, :1]).all()
    assert_close(
        [(first * first).mean(), (first * second).mean()], [0.25, 0.25 * math.exp(-0.5)], 0.004
    )


def test_fresh_noise_masks_every_entry_as_dropout_does():
    inputs = torch.ones(300, 300, requires_grad=True)
    outputs = NoiseLayer("bernoulli", p=0.2)(inputs)
    outputs.sum().backward()
    assert outputs.unique().tolist() == [0, 1.25]
    assert outputs.detach().mean(0).std() < 0.04
    assert torch.equal(inputs.grad, outputs)


@CORRELATED
def test_eval_mode_is_silent_and_a_saved_layer_goes_on_where_it_was(noise):
    layer, restored, inputs = NoiseLayer(**noise), NoiseLayer(**noise), torch.ones(2, 40)
    layer(inputs)
    torch.save(layer.state_dict(), saved := io.BytesIO())
    assert layer.eval()(inputs) is inputs
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert torch.equal(restored(inputs), layer.train()(inputs))


@pytest.mark.parametrize("noise", NOISES[1:3], ids=lambda noise: noise["kind"])
@pytest.mark.parametrize("per", ["auto", "batch"])
def test_fresh_noise_follows_torchs_generator_and_has_no_state(noise, per):
    layer, ones = NoiseLayer(**noise, per=per), torch.ones(2, 20_000)
    torch.manual_seed(0)
    first, second = layer(ones), layer(ones)
    assert_close([first.mean(), first.var(), (first * second).mean()], [1, 0.25, 1], 0.015)
    assert torch.equal(*first) == (per == "batch")
    torch.manual_seed(0)
    assert torch.equal(layer(ones), first)
    assert torch.equal(*torch.vmap(layer, randomness="same")(ones))
    assert not torch.equal(*torch.vmap(layer, randomness="different")(ones))
    assert not layer.state_dict()


@pytest.mark.parametrize("kind", stored.LAYERS)
@pytest.mark.parametrize(
    ("release", "made"), [("2cfe619", "layer"), ("44a2393", "layer"), ("44a2393", "replaced")]
)
def test_a_releases_state_dict_loads_and_correlated_noise_goes_on(release, made, kind):
    saved = torch.load(stored.HERE / release / "states.pt")[f"{made} {kind}"]
    for source in saved.keys() - {"next"}:
        module, optimizer = NoiseLayer(kind, **stored.LAYERS[kind]), None
        if made == "replaced":
            module, optimizer = stored.replaced(kind)
        (module if source == "model" else optimizer).load_state_dict(saved[source])
        outputs = stored.outputs_of(module, optimizer)
        if "gamma" in stored.LAYERS[kind]:
            torch.testing.assert_close(outputs, saved["next"])
        else:
            assert outputs.diff(dim=0).any()


def test_the_state_moves_with_the_module():
    layer = NoiseLayer("telegraph", gamma=1, p=0.5)
    layer(torch.ones(4))
    assert layer.double()(torch.ones(4, dtype=torch.half)).dtype == torch.half
    assert layer.to("meta").eta.is_meta


@pytest.mark.parametrize("noise", [NOISES[1], NOISES[3]], ids=["fresh", "correlated"])
def test_copies_differ_and_a_checkpointed_backward_pass_sees_the_same_mask(noise):
    layer, inputs = NoiseLayer(**noise), torch.ones(200, requires_grad=True)
    layer(inputs)
    twin = copy.deepcopy(layer)
    outputs = checkpoint(layer, inputs, use_reentrant=False)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs)
    assert not torch.equal(twin(inputs), outputs)


def recursion(layer, width, steps):
    """The values that the runner's process gives, step by step, under the layer's seed."""
    replica = Replicas(layer.seed, [0], torch.float32, torch.device("cpu"))
    process = NoiseSampler([layer.noise.process], 1, replica, width)
    return process.block(process.draw(), 0, steps - 1)[0, 0, :, 0, :width].clone()


def forget():
    """Leave nothing that a new process would not know."""
    noise_state._correlated.cache_clear()
    noise_state._recent_lead_ins.cache_clear()


@CORRELATED
def test_it_steps_once_a_call_and_goes_on_from_a_state_that_holds_eta(noise):
    layer, ones = NoiseLayer(**noise, seed=3), torch.ones(40)
    expected = recursion(layer, 40, 203)
    assert torch.equal(torch.stack([layer(ones) for _ in range(3)]), 1 + expected[:3])
    forget()
    eta = expected[199]
    loaded = nn.Sequential(NoiseLayer(**noise))
    loaded.load_state_dict({"0._extra_state": {"seed": 3, "step": 200, "eta": eta}})
    assert torch.equal(loaded[0].eta, eta)
    assert torch.equal(torch.stack([loaded(ones) for _ in range(3)]), 1 + expected[200:])
    assert (loaded[0].seed, loaded[0].step) == (3, 203)


def test_an_eta_of_other_settings_is_not_dropped_in_silence():
    layer = NoiseLayer("ou", gamma=0.1, sigma=1, seed=3)
    state = {"_extra_state": {"seed": 3, "step": 5, "eta": 2 * recursion(layer, 9, 5)[-1]}}
    with pytest.warns(UserWarning, match="other settings"):
        layer.load_state_dict(state)


@CORRELATED
def test_the_state_is_tensors_of_fixed_shapes_which_survive_casting_and_pickling(noise):
    layer, ones = NoiseLayer(**noise), torch.ones(2, 30)
    before = {name: each.shape for name, each in layer.state_dict().items()}
    layer(ones)
    assert {name: each.shape for name, each in layer.state_dict().items()} == before
    twin = pickle.loads(pickle.dumps(layer)).half()
    nn.Sequential(twin).load_state_dict(nn.Sequential(nn.Dropout()).state_dict())
    assert torch.equal(twin(ones), layer(ones))


@CORRELATED
def test_settings_take_effect_at_once_and_the_noise_keeps_its_memory(noise):
    layer, ones = NoiseLayer(**noise | {"gamma": 0.1}, seed=0), torch.ones(40_000)
    before = [layer(ones) - 1 for _ in range(3)][-1]
    layer.gamma = 0.7
    after = layer(ones) - 1
    assert_close([after.var(), (before * after).mean()], [0.25, 0.25 * math.exp(-0.7)], 0.006)
    layer.gamma, layer.p = 0, 0.5
    stronger = layer(ones) - 1
    assert (layer.sigma, float(stronger.var())) == pytest.approx((1, 1), abs=0.03)
    assert (stronger[after < 0] < 0).all()
    forget()
    restored = NoiseLayer(**noise | {"gamma": 0})
    restored.load_state_dict(layer.state_dict())
    restored.sigma = 1
    assert torch.equal(restored(ones) - 1, stronger)
    layer.p = 0
    assert torch.equal(layer(ones), ones)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("p", 1, "p: must be less than 1"), ("sigma", -1, "sigma: must"), ("gamma", 1, "ou or tele")],
)
def test_a_bad_setting_is_refused_and_changes_nothing(key, value, message):
    layer = NoiseLayer("bernoulli", p=0.2)
    with pytest.raises(InputError, match=message):
        setattr(layer, key, value)
    assert layer.p == 0.2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("noise", [NOISES[1], NOISES[3]], ids=["fresh", "correlated"])
def test_each_checkpointed_call_is_recomputed_with_its_own_mask(noise, reentrant):
    layer, ones = NoiseLayer(**noise), torch.ones(200, requires_grad=True)
    first = checkpoint(layer, ones, use_reentrant=reentrant)
    second = checkpoint(lambda x: layer(x) + 2 * layer(x), ones, use_reentrant=reentrant)
    (total := first + 4 * second + 16 * layer(ones)).sum().backward()
    assert_close(ones.grad, total.detach(), 1e-5)
    assert layer.step == (4 if "gamma" in noise else 0)


def test_without_the_generators_state_one_call_is_recomputed_and_two_are_refused():
    layer, ones = NoiseLayer("telegraph", p=0.5, gamma=1), torch.ones(200, requires_grad=True)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    for _ in range(2):
        outputs = checkpoint(layer, ones, **options)
        assert torch.equal(*torch.autograd.grad(outputs.sum(), ones), outputs)
    with pytest.raises(InputError, match="cannot tell for which of its calls"):
        (checkpoint(layer, ones, **options) + layer(ones)).sum().backward()


@CORRELATED
def test_function_transforms_see_the_same_steps(noise):
    layer, twin, ones = NoiseLayer(**noise, seed=1), NoiseLayer(**noise, seed=1), torch.ones(2, 99)
    assert torch.equal(torch.func.grad(lambda x: layer(x).sum())(ones), twin(ones))
    assert torch.equal(torch.func.jacrev(layer)(ones[0]).diagonal(), twin(ones[0]))
    assert torch.equal(*torch.vmap(layer, randomness="same")(ones))
    assert not torch.equal(*torch.vmap(layer, randomness="different")(ones))
    assert layer.step == 4
