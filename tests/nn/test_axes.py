"""The axis along which correlated noise varies."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dropsde import InputError, NoiseLayer
from dropsde.nn.dropouts import Interception
from tests.nn.test_replacement import replaced


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


# Most axes have one length, so that it cannot give the answer away.
N = 12
CONV, LINEAR, CUBE, IMAGES = nn.Conv1d(N, N, 1), nn.Linear(N, N), (N, N, N), (2, N, N, N)
# The layers before the dropout, the shape of their input, and the axis of the units.
CASES = {
    "no layer": ([], CUBE, 2),
    "no layer, images": ([], IMAGES, 1),
    "norm": ([CONV, nn.GroupNorm(2, N), nn.InstanceNorm1d(N), nn.ELU(inplace=True)], CUBE, 1),
    "pooled": ([CONV, nn.BatchNorm1d(N), nn.MaxPool1d(2)], CUBE, 1),
    "one position": ([CONV, nn.AdaptiveAvgPool1d(1)], CUBE, 1),
    "one example": ([CONV], (N, N), 0),
    "sum": ([Apply(lambda x: x + CONV(x).tanh())], CUBE, 1),
    "joined and cut": ([CONV, Apply(lambda x: torch.cat([x, x], 1)[..., :-2]), nn.GLU(1)], CUBE, 1),
    "upsampled": ([nn.ConvTranspose1d(N, N, 2), nn.Upsample(scale_factor=2)], CUBE, 1),
    "flattened": ([CONV, nn.Flatten()], CUBE, 1),
    "mean": ([CONV, Apply(lambda x: x.mean(-1))], CUBE, 1),
    "channels last": ([LINEAR, nn.GELU(), nn.LayerNorm(N)], IMAGES, 3),
    "no bias": ([Apply(lambda x: x @ LINEAR.weight)], IMAGES, 3),
    "embedding": ([Apply(lambda x: x.gt(0).long()), nn.Embedding(2, N)], CUBE, 3),
    "split into heads": ([LINEAR, nn.Unflatten(-1, (1, N))], CUBE, 3),
    "transposed": ([LINEAR, Apply(lambda x: x.mT)], CUBE, 1),
    "permuted": ([CONV, Apply(lambda x: x.permute(-1, 0, 1))], CUBE, 2),
    "patches": ([nn.Conv2d(N, N, 1), nn.Flatten(2), Apply(lambda x: x.transpose(1, 2))], IMAGES, 2),
    "the later layer": ([CONV, LINEAR], CUBE, 2),
    "attention": ([LINEAR, Apply(lambda x: (x @ x.mT / 9).softmax(-1))], IMAGES, 1),
    "weights on the left": ([Apply(lambda x: (LINEAR.weight @ x.T).T)], (N, N), 1),
}
EACH_CASE = pytest.mark.parametrize(("layers", "shape", "axis"), CASES.values(), ids=CASES)


def varying_axes(outputs):
    return [axis for axis in range(outputs.dim()) if outputs.eq(0).diff(dim=axis).any()]


def noise_layer(**options):
    return NoiseLayer("telegraph", p=0.5, gamma=0, seed=0, **options)


class Axis(Interception):
    finds_axes = True

    def factor(self, dropout):
        self.axis = dropout.axis


@EACH_CASE
def test_one_rule_serves_layers_functions_and_interceptions(layers, shape, axis):
    inputs, layers = seeded_inputs(shape), copy.deepcopy(layers)
    assert varying_axes(nn.Sequential(*layers, noise_layer())(inputs)) == [axis]
    with Axis() as interception:
        nn.Sequential(*layers, nn.Dropout())(inputs)
    assert interception.axis == axis
    model = replaced(nn.Sequential(*layers, Apply(functional.dropout)))
    assert varying_axes(model(inputs)) == [axis]


@EACH_CASE
def test_it_needs_no_gradients(layers, shape, axis):
    model = replaced(nn.Sequential(*copy.deepcopy(layers), nn.Dropout()))
    with torch.no_grad():
        assert varying_axes(model(seeded_inputs(shape))) == [axis]


def seeded_inputs(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_a_frozen_layer_counts_before_one_that_trains():
    model = nn.Sequential(nn.Conv1d(N, N, 1).requires_grad_(False), nn.BatchNorm1d(N), nn.Tanh())
    assert varying_axes(replaced(model.append(nn.Dropout()))(seeded_inputs(CUBE))) == [1]


def test_dim_overrides_the_rule_and_allows_an_axis_of_length_one():
    inputs = seeded_inputs(CUBE)
    assert varying_axes(noise_layer(dim=-1)(CONV(inputs))) == [2]
    one_channel = nn.Conv1d(N, 1, 1)(inputs)
    assert not varying_axes(noise_layer(dim=1)(one_channel))
    with pytest.raises(InputError, match=r"length 1.*dim"):
        noise_layer()(one_channel)


def test_a_layer_remembers_its_axis_for_passes_without_a_graph():
    model, inputs = nn.Sequential(CONV, noise_layer()), seeded_inputs(CUBE)
    expected = model(inputs)
    with torch.no_grad():
        assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("start", [0, 1])
def test_a_recomputed_dropout_has_the_axis_that_it_had(reentrant, start):
    def forward(inputs):
        return checkpoint(layers[start:], layers[:start](inputs), use_reentrant=reentrant)

    model, inputs = Apply(forward), seeded_inputs(CUBE).requires_grad_()
    model.layers = layers = nn.Sequential(copy.deepcopy(CONV), nn.Tanh(), nn.Dropout())
    replaced(model)(inputs).sum().backward()
    assert torch.equal(inputs.grad, *torch.autograd.grad(layers(inputs).sum(), inputs))


def test_a_layer_that_first_finds_its_axis_when_recomputed_is_refused():
    model, inputs = nn.Sequential(nn.Conv1d(3, 5, 1), noise_layer()), torch.ones(2, 3, 7)
    with pytest.raises(InputError, match="another axis when it is recomputed"):
        checkpoint(model, inputs.requires_grad_(), use_reentrant=True).sum().backward()
