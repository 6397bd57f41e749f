import numpy as np
import pytest
import torch
from numpy.linalg import norm
from scipy.integrate import solve_ivp
from torch import nn
from torch.func import functional_call, grad, jacrev
from torch.nn import functional

from dropsde.errors import InputError
from dropsde.theory.manifold import (
    MAX_RANK,
    Declined,
    DescentResponse,
    FlowResponse,
    Manifold,
    slow_drift,
    slow_flow,
)
from dropsde.theory.manifold.derivatives import plain_operations
from tests.helpers import assert_close


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def normal(*shape, seed=0):
    return tensor(np.random.default_rng(seed).normal(size=shape))


def fitted(outputs, w, components):
    """The mean squared error against the noiseless outputs at w."""
    targets = outputs(w, torch.zeros(components, dtype=torch.float64))
    return lambda w, eta: (outputs(w, eta) - targets).square().mean()


def regularizers(loss, w, components):
    return jacrev(grad(loss, 1), 1)(w, w.new_zeros(components)).diagonal() / 2


def tangent_part(loss, w, components, vector):
    hessian = jacrev(grad(loss))(w, w.new_zeros(components))
    return vector - torch.linalg.pinv(hessian, rtol=1e-9, hermitian=True) @ hessian @ vector


def katzenberger(loss, w, variances):
    gradient = grad(lambda w: regularizers(loss, w, len(variances)) @ variances)(w)
    return -tangent_part(loss, w, len(variances), gradient)


X = tensor([[1, 0.5], [-0.5, 1]])
W = tensor([0.8, -0.4, 0.3, 0.9, 0.7, -0.6, 0.5, 1, 1, -0.7])


def two_layers(w, eta):
    hidden = (X @ w[:4].view(2, 2).T).tanh() * (1 + eta[:2])
    return ((hidden @ w[4:8].view(2, 2).T).tanh() * (1 + eta[2:])) @ w[8:]


TWO_PLACES = fitted(two_layers, W, 4)
LABEL_NOISE = fitted(lambda w, eta: two_layers(w, w.new_zeros(4)) - eta, W, 2)
U, V = tensor([[1.2, 0.1, 0.2], [0, 0.8, 0.1]]), tensor([[1, 0.1, 0.2], [0.2, 0.8, 0.15]])
FACTORS = torch.cat([U, V]).flatten()


def sensing(target):
    def loss(w, eta):
        u, v = w.view(2, len(target), -1)
        return ((u * (1 + eta)) @ v.T - target).square().sum()

    return loss


SENSING = sensing(U @ V.T)


def test_the_worked_example_has_its_regularizers():
    assert_close(regularizers(TWO_PLACES, W, 4), [0.041088, 0.361689, 0.237325, 0.147534], 1e-6)
    for variances in torch.eye(4, dtype=torch.float64):
        drift = slow_drift(TWO_PLACES, W, variances, response=None)
        assert_close(drift, katzenberger(TWO_PLACES, W, variances))


@pytest.mark.parametrize(
    ("loss", "variances", "response", "expected"),
    [
        (
            TWO_PLACES,
            [1, 1, 2, 2],
            DescentResponse(0.1, [0.9, 0.9, 0.5, 0.5]),
            "-0.352775 0.013811 -0.150334 0.201944 -0.267475 "
            "-0.046508 -0.388698 0.122827 -0.283775 0.320704",
        ),
        (
            TWO_PLACES,
            [1, 1, 2, 2],
            DescentResponse(0.1, 0.8, momentum=0.9),
            "-0.488795 -0.030429 -0.313453 1.024935 -0.183720 "
            "-0.113111 -0.389829 0.044123 -0.955218 0.565165",
        ),
        (
            LABEL_NOISE,
            [1, 1],
            DescentResponse(0.3, 0),
            "-0.098973 -0.008142 -0.047824 0.201588 -0.022110 "
            "-0.005021 -0.065849 0.008988 -0.178720 0.101180",
        ),
    ],
)
def test_the_worked_example_has_its_drifts(loss, variances, response, expected):
    drift = slow_drift(loss, W, variances, response=response)
    assert_close(drift, np.array(expected.split(), float), 1e-6)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_label_noise_descends_on_the_trace_of_the_hessian(momentum):
    lr, examples = 1e-6, 2
    gradient = grad(lambda w: jacrev(grad(LABEL_NOISE))(w, w.new_zeros(2)).trace())(W)
    expected = -tangent_part(LABEL_NOISE, W, 2, gradient) / (2 * examples * (1 - momentum))
    drift = slow_drift(LABEL_NOISE, W, [1, 1], response=DescentResponse(lr, 0, momentum))
    assert_close(drift / lr, expected, 1e-5)


def test_label_noise_under_a_flow_and_a_frozen_mask_do_not_move_the_weights():
    assert_close(slow_drift(LABEL_NOISE, W, [1, 1], response=FlowResponse(2)), 0)
    for frozen in FlowResponse(0), DescentResponse(0.1, 1), DescentResponse(0.1, 1, 0.9, True):
        path = slow_flow(TWO_PLACES, W, [1, 1, 2, 2], [0, 1, 100], response=frozen)
        assert not path.stopped
        assert_close(path.weights, W.expand(3, -1))


def test_with_one_output_the_path_is_katzenbergers_slowed_by_a_known_factor():
    gamma, rate, variance = 3, 2, 0.5

    def velocity(time, w):
        u, v = w.reshape(2, -1)
        across, gradient = np.r_[v, u], 2 * variance * np.r_[u * v**2, v * u**2]
        along = gradient - across * (across @ gradient) / (across @ across)
        return -along * gamma / (gamma + rate * 2 * across @ across)

    start, times = np.array([1, 0.5, 0.8, 0.4]), np.linspace(0, 20, 41)
    expected = solve_ivp(velocity, (0, 20), start, t_eval=times, rtol=1e-10, atol=1e-10).y.T
    loss, response = sensing(tensor([[1]])), FlowResponse(gamma, rate)
    path = slow_flow(loss, start, [variance] * 2, times, response=response)
    assert_close(path.weights, expected, 3e-5)


@pytest.mark.parametrize(("nesterov", "decay"), [(False, 0), (True, 5e-4)])
def test_the_path_is_the_mean_of_sgd_with_momentum(nesterov, decay):
    lr, momentum, rho, sigma, steps, replicas = 0.1, 0.7, 0.6, 0.03, 500, 1024
    random = torch.Generator().manual_seed(0)
    weights = FACTORS.repeat(replicas, 1).requires_grad_()
    optimizer = torch.optim.SGD([weights], lr, momentum, weight_decay=decay, nesterov=nesterov)
    eta = sigma * torch.randn(replicas, 3, generator=random)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.vmap(SENSING)(weights, eta).sum().backward()
        optimizer.step()
        eta = rho * eta + sigma * (1 - rho**2) ** 0.5 * torch.randn(eta.shape, generator=random)

    manifold = Manifold.through(lambda w: SENSING(w, 0), FACTORS)
    simulated = manifold.retract(weights).mean(0)

    def miss(response):
        times = [0, lr * steps / (1 - momentum)]
        start, end = slow_flow(
            SENSING, FACTORS, [sigma**2] * 3, times, response=response, weight_decay=decay
        ).weights
        return norm(simulated - end) / norm(end - start)

    assert miss(DescentResponse(lr, rho, momentum, nesterov)) < 0.02
    assert miss(DescentResponse(lr, rho, momentum, not nesterov)) > 0.05
    assert miss(None) > 0.05


def test_a_long_path_converges_to_the_induced_regularizer():
    start = FACTORS + 1e-3 * normal(12)
    path = slow_flow(SENSING, start, [1, 1, 1], [0, 37, 1e6], response=None, floor=0)
    weights = tensor(path.weights)
    assert not path.stopped
    assert max(SENSING(w, 0) for w in weights) < 1e-16
    induced = torch.linalg.matrix_norm(U @ V.T, "nuc") ** 2 / 3
    assert_close([regularizers(SENSING, w, 3).sum() / induced for w in weights[1:]], 1, 1e-3)


def test_a_path_that_only_creeps_is_not_held_constant():
    def loss(w, eta):
        return w[0] ** 2 + (w[1] ** 2 + 1e-6 * w[2]) * eta[0] ** 2

    path = slow_flow(loss, [0, 1, 0], [1], [50], response=None)
    assert_close(path.weights, [[0, 0, -5e-5]], 1e-5)


def test_a_path_that_loses_its_spectral_gap_stops_there_and_says_so():
    def loss(w, eta):
        # The drift is dw_1/dtau = -1, and the least curvature is exp(w_1) of the largest.
        return w[0] ** 2 + w[1].exp() * w[2] ** 2 + w[1] * eta[0] ** 2

    times = np.arange(13.0)
    path = slow_flow(loss, [0, 0, 0], [1], times, response=FlowResponse(1))
    assert "no spectral gap" in path.stopped
    assert_close(path.weights[:10, 1], -times[:10])
    assert np.isnan(path.weights[10:]).all()


def test_a_path_stops_where_a_relu_turns_off():
    def loss(w, eta):
        # On the manifold w_0 = 0 the drift is dw_1/dtau = -1, and H jumps where w_1 = 0.
        return (w[0] + (w[0] + w[1]).relu() - w[1].relu()) ** 2 + w[1] * eta[0] ** 2

    path = slow_flow(loss, [0, 1], [1], [0.5, 0.99, 1.01, 2], response=None)
    assert "corner" in path.stopped
    assert_close(path.weights[:2], [[0, 0.5], [0, 0.01]])
    assert np.isnan(path.weights[2:]).all()


def drop_connect(inputs, hidden):
    def outputs(w, eta):
        first, second = (w * (1 + eta)).split([inputs.shape[1] * hidden, hidden])
        return (inputs @ first.view(-1, hidden)).tanh() @ second

    return outputs


def test_noise_on_every_weight_has_the_exact_regularizer():
    w, variances = normal(60) / 2, normal(60, seed=1).square()
    loss = fitted(drop_connect(normal(3, 5, seed=2), 10), w, 60)
    assert_close(slow_drift(loss, w, variances, response=None), katzenberger(loss, w, variances))


def test_a_regularizer_of_full_rank_is_exact_or_declined():
    def loss(w, eta):
        return w[0] ** 2 + w[1].exp() * eta.square().sum()

    assert_close(slow_drift(loss, [0, 0], np.ones(100), response=None), [0, -100])
    with pytest.raises(Declined, match="second derivative in eta has too many"):
        slow_drift(loss, [0, 0], np.ones(MAX_RANK + 50), response=None)


def classifier(targets):
    def logits(w, eta):
        return ((X @ w[:6].view(2, 3)).tanh() * (1 + eta)) @ w[6:].view(3, 3)

    if targets is None:
        targets = logits(normal(15), 0).softmax(-1)
    return lambda w, eta: functional.cross_entropy(logits(w, eta), targets), targets


def test_cross_entropy_with_soft_targets_has_a_manifold_above_zero():
    (loss, targets), w = classifier(None), normal(15)
    entropy, variances = float(torch.special.entr(targets).sum(-1).mean()), tensor([1, 2, 3])
    assert_close(slow_drift(loss, w, variances, response=None), katzenberger(loss, w, variances))
    start = w + 1e-3 * normal(15, seed=1)
    path = slow_flow(loss, start, variances, [0, 1], response=FlowResponse(1), floor=entropy)
    assert_close([loss(each, 0) for each in tensor(path.weights)], entropy, 1e-14)
    assert norm(path.weights[0] - w.numpy()) < 0.01 < norm(path.weights[1] - w.numpy())


def network_loss(middle):
    network = nn.Sequential(nn.Linear(4, 4), middle, nn.Tanh(), nn.Linear(4, 1)).double()
    shapes = {name: each.shape for name, each in network.named_parameters()}
    sizes, inputs = [shape.numel() for shape in shapes.values()], normal(3, 4, 4)

    def outputs(w, eta):
        named = {k: part.view(shapes[k]) for k, part in zip(shapes, w.split(sizes), strict=True)}
        return functional_call(network, named, inputs * (1 + eta))[:, 0]

    w = normal(sum(sizes), seed=1) / 2
    return fitted(outputs, w, 4), w


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def standardize(axes):
    return lambda x: (
        (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()
    )


@pytest.mark.parametrize(
    ("native", "plain"),
    [
        (nn.LayerNorm(4, elementwise_affine=False), standardize(2)),
        (nn.BatchNorm1d(4, affine=False, track_running_stats=False), standardize((0, 2))),
        (nn.InstanceNorm1d(4), standardize(2)),
        (nn.GroupNorm(1, 4, affine=False), standardize((1, 2))),
        (
            nn.RMSNorm(4, 1e-5, elementwise_affine=False),
            lambda x: x / (x.square().mean(2, keepdim=True) + 1e-5).sqrt(),
        ),
        (
            Applies(lambda x: functional.scaled_dot_product_attention(*[x[None]] * 3)[0]),
            lambda x: (x @ x.mT / 2).softmax(-1) @ x,
        ),
    ],
)
def test_fused_operations_drift_as_their_plain_forms_do(native, plain):
    drifts = [
        slow_drift(*network_loss(each), np.ones(4), response=FlowResponse(1))
        for each in (native, Applies(plain))
    ]
    assert norm(drifts[1]) > 1e-3
    assert_close(*drifts)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm((4, 5)),
        nn.BatchNorm1d(4),
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    ],
)
def test_plain_normalizations_have_torchs_values(layer, training):
    layer, x = layer.double().train(training), normal(3, 4, 5)
    for seed, each in enumerate(layer.state_dict().values()):
        each.copy_(normal(*each.shape, seed=seed).abs())
    with torch.no_grad():
        with plain_operations():
            plain = layer(x)
        assert_close(plain, layer(x))


def sine_with(derivative):
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * derivative(*ctx.saved_tensors)

    return Applies(Sine.apply)


def cosine_to_first_order(x):
    fixed = x.detach()
    return fixed.cos() - fixed.sin() * (x - fixed)


def test_a_custom_function_with_the_right_derivatives_is_accepted():
    custom, native = (
        slow_drift(*network_loss(each), np.ones(4), response=None)
        for each in (sine_with(torch.cos), Applies(torch.sin))
    )
    assert_close(custom, native)


@pytest.mark.parametrize(
    ("derivative", "order"),
    [(lambda x: 1.01 * x.cos(), "second|first"), (lambda x: x.detach().cos(), "third")],
)
def test_a_custom_function_with_a_wrong_derivative_is_declined(derivative, order):
    with pytest.raises(Declined, match=f"its ({order}) derivative disagrees"):
        slow_drift(*network_loss(sine_with(derivative)), np.ones(4), response=None)


def test_a_fault_in_the_third_derivative_alone_is_declined():
    sine = sine_with(cosine_to_first_order)
    with pytest.raises(Declined, match="its third derivative disagrees"):
        slow_drift(lambda w, eta: sine(w[0] + eta[0]), [-np.pi / 2 + 0.01, 1], [1], response=None)


DIAGONAL, FAINT = tensor([[1, 0], [0, 0.5]]), tensor([[1, 0], [0, 1e-6]])


@pytest.mark.parametrize(
    ("loss", "w", "components", "settings", "reason"),
    [
        (sensing(DIAGONAL), [1, 0, 1, 0], 1, {"floor": 0}, "no zero-loss point.*does not fit"),
        (lambda w, eta: (w - 1 - eta).square().sum(), [1, 1], 2, {}, "no zero-loss.*isolated"),
        (SENSING, 2 * FACTORS, 3, {}, "no zero-loss point.*no minimum near"),
        (SENSING, np.nan * FACTORS, 3, {}, "no zero-loss point.*not finite"),
        (classifier(torch.tensor([0, 1]))[0], normal(15), 3, {}, "no zero-loss point"),
        (lambda w, eta: w[0] ** 2 + w[1] * eta[0], [0, 1], 1, {}, "pushes along the manifold"),
        (lambda w, eta: w[0] ** 2 - w[1] ** 2, [0, 0, 1], 1, {}, "unstable mode"),
        (sensing(FAINT), [1, 0, 0, 0, 1e-3, 0] * 2, 3, {}, "no spectral gap"),
        (SENSING, FACTORS, 3, {"weight_decay": 0.5}, "weight decay is not small"),
        (lambda w, eta: w[50:].square().sum(), np.zeros(MAX_RANK + 60), 1, {}, "H has too many"),
        (lambda w, eta: w[0] ** 2 + w[1] * eta @ eta, [0, 0], 50, {}, "changes its rank"),
    ],
)
def test_where_the_law_does_not_apply_it_says_why(loss, w, components, settings, reason):
    with pytest.raises(Declined, match=reason):
        slow_flow(loss, w, np.ones(components), [0, 1], response=FlowResponse(1), **settings)


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.8, False), (0.8, True)])
def test_a_step_is_declined_exactly_where_sgd_is_unstable(momentum, nesterov):
    limit = float(DescentResponse(1, 0, momentum, nesterov).curvature_limit)

    def amplitude(lr):
        x = tensor(1).requires_grad_()
        optimizer = torch.optim.SGD([x], lr, momentum, nesterov=nesterov)
        for _ in range(300):
            x.grad = x.detach().clone()
            optimizer.step()
        return abs(x.item())

    assert amplitude(0.98 * limit) < 1 < amplitude(1.02 * limit)
    response = DescentResponse(1.02 * limit, 0, momentum, nesterov)
    with pytest.raises(Declined, match="unstable mode"):
        slow_drift(lambda w, eta: (w[0] - eta[0]) ** 2 / 2, [0, 1], [1], response=response)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variances": [1, -1, 1]}, "variance"),
        ({"times": [1, 0]}, "rising order"),
        ({"response": FlowResponse([1, 2])}, "one gamma"),
        ({"loss": lambda w, eta: SENSING(w, eta).float()}, "float64"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    given = {"loss": SENSING, "start": FACTORS, "variances": [1, 1, 1], "times": [1]}
    with pytest.raises(InputError, match=message):
        slow_flow(**given | {"response": None} | changes)


def test_retraction_finds_the_nearest_point_anywhere_along_the_manifold():
    sphere = Manifold.through(lambda w: (w @ w - 1) ** 2, [1.001, 0, 0])
    assert_close(sphere.curvatures, [8])
    nearest = functional.normalize(normal(2, 20, 3), dim=-1)
    nearest[0, 0] = np.nan
    points = nearest * (1 + 0.1 * normal(2, 20, 1, seed=1))
    np.testing.assert_allclose(sphere.retract(points), nearest, atol=1e-10)

    manifold = Manifold.through(lambda w: SENSING(w, 0), FACTORS)
    hessian = jacrev(grad(SENSING))(FACTORS, 0)
    assert_close(manifold.curvatures, torch.linalg.eigvalsh(hessian)[-4:])
    offsets = 0.01 * normal(8, 12) @ hessian
    assert_close(manifold.retract(FACTORS + offsets), FACTORS.expand(8, -1), 1e-6)
