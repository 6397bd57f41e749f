"""`torch.compile` with its default backend, as one graph."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dropsde import NoiseLayer
from tests.nn.test_replacement import BOTH, Calling, X, block, gradient, replaced

# torch's compiler uses parts of torch that torch has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def assert_same_gradient(model, compiled, reference, inputs=X):
    found = gradient(model, compiled(inputs).square().sum())
    torch.testing.assert_close(found, gradient(reference, reference(inputs).square().sum()))


@BOTH
def test_replaced_dropouts_follow_their_steps_and_settings_in_one_compilation(noise):
    model, optimizer = block(noise)
    compiled = torch.compile(model, fullgraph=True)
    assert_same_gradient(model, compiled, model)
    with torch.compiler.set_stance("fail_on_recompile"):
        for p in (0.1, 0.6, 0):
            optimizer.step()
            model.drop.p = p
            assert_same_gradient(model, compiled, model)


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
