import copy
import io
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from dropsde import NoiseLayer
from tests.helpers import NOISES, assert_close


def test_correlated_noise_has_one_value_per_unit_and_its_memory():
    layer = NoiseLayer("ou", gamma=0.5, sigma=0.5, dim=1, seed=0)
    first, second = (layer(torch.ones(2, 50_000, 3)) - 1 for _ in range(2))
    assert (first == first[:1, :, :1]).all()
    assert_close(
        [(first * first).mean(), (first * second).mean()], [0.25, 0.25 * math.exp(-0.5)], 0.004
    )


def test_fresh_noise_masks_every_entry_as_dropout_does():
    inputs = torch.ones(300, 300, requires_grad=True)
    outputs = NoiseLayer("bernoulli", p=0.2, seed=0)(inputs)
    outputs.sum().backward()
    assert outputs.unique().tolist() == [0, 1.25]
    assert outputs.detach().mean(0).std() < 0.04
    assert torch.equal(inputs.grad, outputs)


@pytest.mark.parametrize("noise", NOISES[1:], ids=lambda noise: noise["kind"])
def test_eval_mode_is_silent_and_a_saved_layer_goes_on_where_it_was(noise):
    layer, restored, inputs = NoiseLayer(**noise), NoiseLayer(**noise), torch.ones(2, 40)
    layer(inputs)
    torch.save(layer.state_dict(), saved := io.BytesIO())
    assert layer.eval()(inputs) is inputs
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert torch.equal(restored(inputs), layer.train()(inputs))


def test_the_state_moves_with_the_module():
    layer = NoiseLayer("telegraph", gamma=1, p=0.5)
    layer(torch.ones(4))
    assert layer.double()(torch.ones(4, dtype=torch.half)).dtype == torch.half
    assert layer.to("meta").eta.is_meta


@pytest.mark.parametrize("noise", [NOISES[1], NOISES[3]], ids=["fresh", "correlated"])
def test_copies_differ_and_a_checkpointed_backward_pass_sees_the_same_mask(noise):
    layer, inputs = NoiseLayer(**noise), torch.ones(200, requires_grad=True)
    twin = copy.deepcopy(layer)
    outputs = checkpoint(layer, inputs, use_reentrant=False)
    outputs.sum().backward()
    assert torch.equal(inputs.grad, outputs)
    assert not torch.equal(twin(inputs), outputs)
