"""`torch.compile` with its default backend, as one graph."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dropsde import InputError, NoiseLayer
from tests.nn.test_axes import CASES, varying_axes
from tests.nn.test_replacement import Calling, X, block, gradient, replaced, seeded, train

# torch's compiler uses parts of torch that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def assert_same_gradient(model, compiled, reference, inputs=X):
    found = gradient(model, seeded(compiled, inputs).square().sum())
    torch.testing.assert_close(found, gradient(reference, seeded(reference, inputs).square().sum()))


def test_replaced_dropouts_follow_their_steps_and_settings_in_one_compilation():
    model, optimizer = block()
    compiled = torch.compile(model, fullgraph=True)
    assert_same_gradient(model, compiled, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for p in (0.1, 0.6, 0):
            optimizer.step()
            model.drop.p = p
            assert_same_gradient(model, compiled, model)


@pytest.mark.parametrize(
    "noise", [{"kind": "bernoulli"}, {"kind": "bernoulli", "p": 0.1}, {"kind": "gaussian"}]
)
def test_fresh_noise_makes_one_graph(noise):
    model, _ = block(noise)
    assert_same_gradient(model, torch.compile(model, fullgraph=True, backend="aot_eager"), model)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("case", ["pooled", "channels last", "permuted"])
def test_the_axis_is_found_without_an_eager_pass(case, trains):
    layers, shape, axis = CASES[case]
    model = replaced(nn.Sequential(*copy.deepcopy(layers), nn.Dropout())).requires_grad_(trains)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert varying_axes(compiled(torch.randn(shape))) == [axis]


def test_noise_that_stands_still_is_refused():
    model = copy.deepcopy(block()[0])
    with pytest.raises(InputError, match="stood still"):
        train(torch.compile(model, fullgraph=True), torch.optim.SGD(model.parameters()), 3)


def test_sequences_may_vary_in_length():
    model, _ = block()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (5, 3, 2):
        assert_same_gradient(model, compiled, model, X[:, :length])


def test_checkpointing_within_the_graph():
    model = Calling(lambda own, x: checkpoint(own.inner, own.drop(x), use_reentrant=False))
    model.inner = block()[0]
    replaced(model)
    assert_same_gradient(model, torch.compile(model, fullgraph=True, backend="aot_eager"), model)


@pytest.mark.parametrize(
    ("checkpointing", "backend"),
    [("none", "inductor"), ("around", "inductor"), ("within", "inductor"), ("within", "aot_eager")],
)
def test_a_layer_still_steps_once_a_call(checkpointing, backend):
    layer = NoiseLayer("ou", gamma=0.5, sigma=0.5, seed=1)
    model = nn.Sequential(nn.Linear(8, 8), layer, nn.Tanh(), layer).double()
    twin = copy.deepcopy(model)
    twin.load_state_dict(model.state_dict())

    def saving(function):
        return lambda inputs: checkpoint(function, inputs, use_reentrant=False)

    inner = saving(model) if checkpointing == "within" else model
    compiled = torch.compile(inner, fullgraph=True, backend=backend)
    for _ in range(3):
        assert_same_gradient(
            model, saving(compiled) if checkpointing == "around" else compiled, twin
        )
    assert layer.step == 6


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_graph_break_within_a_module_changes_nothing():
    def broken(own, x):
        x = own.drop(nn.functional.dropout(own.inner(x)))
        torch.compiler.disable(lambda: None)()
        return own.drop(nn.functional.dropout(x))

    model = Calling(broken)
    model.inner = block()[0]
    assert_same_gradient(replaced(model), torch.compile(model, backend="aot_eager"), model)
