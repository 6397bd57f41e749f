"""The three ways to sum a student's population loss, beside the arc-cosine kernel itself."""

import math

import pytest
import torch

from dropsde.theory import relu_kernel
from tests.helpers import assert_close

# Parallel and opposite rows, and rows on both axes, where the fold of the plane changes sides.
AWKWARD = [[1, 2], [2, 4], [-1, -2], [0, 1], [0, -3], [2, 0], [-1, 0], [-0.0, 1]]


@pytest.fixture
def student():
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(3, 20, 2, generator=random, dtype=torch.float64)
    rows[0, : len(AWKWARD)] = torch.tensor(AWKWARD)
    return rows, torch.randn(3, 20, generator=random, dtype=torch.float64)


def test_the_planar_loss_is_that_of_the_arc_cosine_kernel(student):
    rows, gains = student
    points = torch.view_as_complex(rows)
    products = points[..., None] * points[..., None, :].conj()
    angle = products.angle().abs()
    pairs = products.abs() * (angle.sin() + (math.pi - angle) * angle.cos()) / (2 * math.pi)
    expected = (gains[..., None] * pairs * gains[..., None, :]).sum((-2, -1))
    assert_close(relu_kernel.loss(rows, gains), expected)


def test_the_planar_gradient_is_the_same_with_autograd_under_vmap_and_in_three_dimensions(student):
    rows, gains = student
    rows[1, 0] = 0
    compiled = relu_kernel.gradient(rows, gains)
    traced = relu_kernel.gradient(rows.clone().requires_grad_(), gains)
    assert traced.requires_grad
    assert_close(compiled, traced.detach())
    mapped = torch.vmap(relu_kernel.gradient)(rows, gains)
    assert_close(compiled, mapped)
    lifted = relu_kernel.gradient(torch.nn.functional.pad(rows, (0, 1)), gains)
    torch.testing.assert_close(compiled, lifted[..., :2], atol=1e-7, rtol=0)


def test_a_diverged_path_is_nan_and_leaves_the_others_alone(student):
    rows, gains = student
    before = relu_kernel.loss(rows, gains)
    rows[1, 4, 0] = math.nan
    after = relu_kernel.loss(rows, gains)
    assert after[1].isnan()
    assert after[::2].equal(before[::2])
