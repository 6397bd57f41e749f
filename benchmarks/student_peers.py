"""The student-teacher sweep as a skilled user would write it with torchsde, diffrax or JAX.

Each uses the closed-form gradient, the cheaper planar formula in two dimensions, float32, Euler
steps, and one draw of random numbers per replica for all cells, as the product does. For JAX
the gradient is written in two forms, since which is faster depends on the processor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchsde

Run = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Work:
    weights: np.ndarray  # (replica, unit, dim)
    teacher: np.ndarray  # (teacher, dim)
    gamma: np.ndarray  # (cell)
    sigma: np.ndarray  # (cell)
    dt: float
    steps: int


def gradient(xp, weights, eta, teacher):
    """For `xp` either torch or jax.numpy, with `weights` as (..., unit, dim)."""
    *paths, width, dim = weights.shape
    rows = xp.concatenate([weights, xp.broadcast_to(teacher, (*paths, *teacher.shape))], axis=-2)
    own = (1 + eta) / math.sqrt(width)
    gains = xp.concatenate([own, xp.full_like(rows[..., width:, 0], -1 / len(teacher))], axis=-1)
    squares = (rows * rows).sum(-1)
    if dim == 2:
        x, y = rows[..., 0], rows[..., 1]
        phi = xp.arctan2(y, x)
        supplement = abs(math.pi - abs(phi[..., :width, None] - phi[..., None, :]))
        cross = abs(x[..., :width, None] * y[..., None, :] - y[..., :width, None] * x[..., None, :])
        radial = (cross * gains[..., None, :]).sum(-1) / squares[..., :width]
    else:
        norms = xp.sqrt(squares)
        units = rows / norms[..., None]
        cosine = xp.clip(units[..., :width, :] @ units.mT, -1, 1)
        supplement = xp.arccos(-cosine)
        radial = (xp.sqrt(1 - cosine**2) * (gains * norms)[..., None, :]).sum(-1) / norms[
            ..., :width
        ]
    if dim == 2 and xp is jnp:
        # XLA fuses these sums with the pairs, where a matrix product would store the pairs.
        pull = xp.stack([(supplement * (gains * z)[..., None, :]).sum(-1) for z in (x, y)], -1)
    else:
        pull = supplement @ (gains[..., None] * rows)
    return own[..., None] / math.pi * (pull + radial[..., None] * weights)


def path_gradient(weights, eta, teacher):
    """The same for one path in JAX, with both sums over pairs as matrix products."""
    width, dim = weights.shape
    rows, student_gains = jnp.concatenate([weights, teacher]), (1 + eta) / math.sqrt(width)
    gains = jnp.concatenate([student_gains, jnp.full(len(teacher), -1 / len(teacher))])
    squares = (rows * rows).sum(-1)
    if dim == 2:
        x, y = rows.T
        phi = jnp.arctan2(y, x)
        supplement = abs(math.pi - abs(phi[:width, None] - phi))
        radial = abs(x[:width, None] * y - y[:width, None] * x) @ gains / squares[:width]
    else:
        norms = jnp.sqrt(squares)
        units = rows / norms[:, None]
        cosine = jnp.clip(units[:width] @ units.T, -1, 1)
        supplement = jnp.arccos(-cosine)
        radial = jnp.sqrt(1 - cosine**2) @ (gains * norms) / norms[:width]
    pull = supplement @ (gains[:, None] * rows)
    return student_gains[:, None] / math.pi * (pull + radial[:, None] * weights)


# JAX's gradients of weights (cell, replica, unit, dim), by the name of their form.
FORMS = {
    "batched": partial(gradient, jnp),
    "vmap": jax.vmap(jax.vmap(path_gradient, (0, 0, None)), (0, 0, None)),
}


def with_torchsde(work: Work, device: str = "cpu") -> Run:
    tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    start, teacher = tensor(work.weights), tensor(work.teacher)
    (replicas, width, dim), cells = start.shape, len(work.gamma)
    gamma, sigma = (
        tensor(each).repeat_interleave(replicas)[:, None] for each in (work.gamma, work.sigma)
    )
    scale = sigma * (2 * gamma * work.dt).sqrt()

    class SDE:
        noise_type, sde_type = "additive", "ito"

        def f(self, t, y):
            weights, eta = y[:, :-width].view(-1, width, dim), y[:, -width:]
            slope = gradient(torch, weights, eta, teacher).flatten(1)
            return -work.dt * torch.cat([slope, gamma * eta], dim=1)

        def g_prod(self, t, y, increment):
            return torch.nn.functional.pad(scale * increment, (width * dim, 0))

    class Increments:
        """Plain draws. The default Brownian tree is slower, and fixed steps do not need it."""

        shape, levy_area_approximation = (cells * replicas, width), "none"

        def __call__(self, *times):
            return torch.randn(replicas, width, device=device).repeat(cells, 1)

    @torch.no_grad()
    def run():
        y0 = torch.cat([start.flatten(1).repeat(cells, 1), sigma * Increments()()], dim=1)
        times = torch.tensor([0.0, work.steps])
        end = torchsde.sdeint(SDE(), y0, times, Increments(), method="euler", dt=1.0)[-1]
        return end[:, :-width].view(cells, replicas, width, dim).cpu().numpy()

    return run


def with_jax_scan(work: Work, devices: int, form: str = "batched") -> Run:
    rho = np.exp(-work.gamma * work.dt)[:, None, None]
    kick = work.sigma[:, None, None] * np.sqrt(1 - rho**2)

    def solve(weights, eta, key):
        def step(state, step_key):
            weights, eta = state
            weights = weights - work.dt * FORMS[form](weights, eta, work.teacher)
            return (weights, rho * eta + kick * jax.random.normal(step_key, eta.shape[1:])), None

        return jax.lax.scan(step, (weights, eta), jax.random.split(key, work.steps))[0][0]

    return _compiled(solve, work, devices)


def with_diffrax(work: Work, devices: int, form: str = "batched") -> Run:
    gamma = work.gamma[:, None, None]
    scale = work.sigma[:, None, None] * np.sqrt(2 * gamma)

    class AdditiveNoise(diffrax.ControlTerm):
        def vf_prod(self, t, y, args, control):
            return jnp.zeros_like(y[0]), scale * control

    def drift(t, y, args):
        return -FORMS[form](*y, work.teacher), -gamma * y[1]

    def solve(weights, eta, key):
        # The fastest of diffrax's Brownian paths, and right for fixed steps.
        brownian = diffrax.UnsafeBrownianPath(eta.shape[1:], key)
        noise = AdditiveNoise(lambda t, y, args: None, brownian)
        solution = diffrax.diffeqsolve(
            diffrax.MultiTerm(diffrax.ODETerm(drift), noise),
            diffrax.Euler(),
            0.0,
            work.steps * work.dt,
            work.dt,
            (weights, eta),
            adjoint=diffrax.ForwardMode(),
            max_steps=None,
        )
        return solution.ys[0][0]

    return _compiled(solve, work, devices)


def _compiled(solve, work: Work, devices: int) -> Run:
    """One program under jit, or the replicas shared out over `devices` to keep each core busy."""

    def from_start(start, key):
        first, rest = jax.random.split(key)
        eta = work.sigma[:, None, None] * jax.random.normal(first, start.shape[:2])
        return solve(jnp.broadcast_to(start, (len(work.gamma), *start.shape)), eta, rest)

    if devices == 1:
        jitted = jax.jit(from_start)
        return lambda: np.asarray(jitted(work.weights, jax.random.key(0)))
    mapped = jax.pmap(from_start)
    shares = work.weights.reshape(devices, -1, *work.weights.shape[1:])
    keys = jax.random.split(jax.random.key(0), devices)
    return lambda: np.concatenate(np.asarray(mapped(shares, keys)), axis=1)
