"""A sweep of any small model as a JAX scan with autodiff, whose cells share their draws."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from dropsde.engines.batch import Batch
from dropsde.noise.laws import MaskProcess

# JAX's default generator, and XLA's own. Which is faster depends on the size of a draw.
GENERATORS = "threefry2x32", "rbg"


@dataclass(frozen=True)
class Sweep:
    """`loss(weights, eta, **constants)` is that of one path. Arrays start with the replica."""

    loss: Callable
    weights: dict[str, np.ndarray]
    constants: dict[str, np.ndarray]
    is_bernoulli: bool
    noise_shape: tuple[int, ...]
    variance: np.ndarray  # (cell)
    persistence: np.ndarray | None  # (cell), or None for fresh noise
    step_size: float

    @classmethod
    def like(cls, batch: Batch, loss: Callable, constants: Callable) -> "Sweep":
        """Take the start, the data and the noise levels from one of the product's batches."""
        noises, (process,), dt = [c.noise for c in batch.cells], batch.samplers, batch.timeline.dt
        start, replicas = batch.model.unpack(batch.model.initial_weights()), batch.shape[1]
        return cls(
            loss,
            {name: each.numpy() for name, each in start.items()},
            {
                name: each.float().expand(replicas, *each.shape[1:]).numpy()
                for name, each in constants(batch.objective).items()
            },
            process.process_type is MaskProcess,
            (process.masks, process.width),
            np.float32([noise.variance for noise in noises]),
            np.exp([-each.gamma * dt for each in noises], dtype="f")
            if process.correlated
            else None,
            float(batch.speeds[0] * dt),
        )


def with_scan(sweep: Sweep, steps: int, devices: int, generator: str) -> Callable[[], dict]:
    """Return a run that gives the final weights by name, each as (replica, cell, ...)."""

    def draw(key, variance):
        if sweep.is_bernoulli:
            is_kept = jax.random.uniform(key, sweep.noise_shape) >= variance / (1 + variance)
            return jnp.where(is_kept, variance, -1.0)
        return jnp.sqrt(variance) * jax.random.normal(key, sweep.noise_shape)

    def path(weights, constants, key, variance, persistence):
        def step(state, step_key):
            (weights, eta), fresh = state, draw(step_key, variance)
            gradient = jax.grad(sweep.loss)(weights, fresh if eta is None else eta, **constants)
            if eta is not None:
                eta = persistence * eta + jnp.sqrt(1 - persistence**2) * fresh
            return (jax.tree.map(lambda w, g: w - sweep.step_size * g, weights, gradient), eta), ()

        eta = None if persistence is None else draw(key, variance)
        return jax.lax.scan(step, (weights, eta), jax.random.split(key, steps))[0][0]

    def replica(weights, constants, key):
        # The key is not mapped over the cells, so each draw is made once for all of them.
        cells = jax.vmap(path, (None, None, None, 0, 0))
        return cells(weights, constants, key, sweep.variance, sweep.persistence)

    replicas = len(next(iter(sweep.weights.values())))
    keys = jax.random.split(jax.random.key(0, impl=generator), replicas)
    given, program = (sweep.weights, sweep.constants, keys), jax.jit(jax.vmap(replica))
    if devices > 1:
        given = jax.tree.map(lambda each: each.reshape(devices, -1, *each.shape[1:]), given)
        program = jax.pmap(jax.vmap(replica))
    shapes = {name: (replicas, -1, *each.shape[1:]) for name, each in sweep.weights.items()}
    return lambda: {k: np.asarray(each).reshape(shapes[k]) for k, each in program(*given).items()}
