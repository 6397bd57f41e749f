"""The slow flow: the path that the drift along a manifold of minima traces out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm
from numpy.typing import ArrayLike
from torch import Tensor

from dropsde.errors import InputError
from dropsde.runtime.threads import one_blas_thread
from dropsde.theory.arguments import Declined
from dropsde.theory.manifold.derivatives import as_array, check_derivatives, magnitude
from dropsde.theory.manifold.drift import Loss, SlowLaw
from dropsde.theory.manifold.geometry import CORNER, Manifold
from dropsde.theory.response import Response

_TOLERANCE = 1e-5
_MAX_EVALUATIONS = 3000
# Steps that leave the law's range are retried, until they are this share of the time so far.
_LEAST_STEP = 1e-3


@dataclass(frozen=True)
class SlowPath:
    """The `weights` (time, parameter) of a slow flow.

    If the path ends early, `stopped` is the reason and the later weights are NaN. Otherwise it is
    empty. `start` is the manifold as seen from the path's first point.
    """

    weights: np.ndarray
    stopped: str
    start: Manifold


def slow_flow(
    loss: Loss,
    start: ArrayLike | Tensor,
    variances: ArrayLike | Tensor,
    times: ArrayLike | Tensor,
    *,
    response: Response | None,
    weight_decay: float = 0.0,
    floor: float | None = None,
    explicit: float = 1.0,
    implicit: float = 1.0,
    on_gradient: ArrayLike = False,
) -> SlowPath:
    """Integrate `slow_drift` from the minimum near `start`, and record the weights at `times`.

    The times are on the response's clock tau, which is 0 at the start. The arguments are otherwise
    those of `slow_drift`. If the law does not apply at the start, this raises `Declined`. If it
    ceases to apply on the way, the path stops there.

    A path has reached a fixed point when its speed has stopped rising and, kept up until the last
    time, would move it by less than 1e-5 of the weights' length. Only then is it held constant.
    """
    times = as_array(times)
    if times.ndim != 1 or not (np.isfinite(times).all() and (np.diff(times, prepend=0) >= 0).all()):
        raise InputError("times must be finite, at least 0 and in rising order.")
    # numpy's threads wait by spinning, and would take the cores from torch's between the calls.
    with one_blas_thread():
        law = SlowLaw(response, weight_decay, explicit, implicit, on_gradient)
        manifold = law.begin(loss, start, variances, floor)
        field = _Field(law, manifold)
        weights, filled, stopped = np.full((len(times), manifold.loss.size), np.nan), 0, ""
        try:
            for row in _integrate(field, times):
                weights[filled] = row
                filled += 1
        except Declined as reason:
            stopped = str(reason)
        weights = manifold.polish(weights)
    lost = np.isnan(weights).any(1)
    if lost[:filled].any():
        weights[lost.argmax() :], stopped = np.nan, CORNER
    return SlowPath(weights, stopped, manifold)


class _Field:
    """The drift as the ODE solver sees it, at points that lie slightly off the manifold.

    Such a point is first returned to the manifold along the normals of `anchor`, which is the end
    of the last accepted step. `velocity` is the drift at the anchor.
    """

    def __init__(self, law: SlowLaw, manifold: Manifold) -> None:
        self.law, self.evaluations, self.latest_time = law, 0, 0.0
        self.anchor = self._latest = manifold
        self.velocity = self._latest_velocity = law.drift(manifold)

    def __call__(self, time: float, point: np.ndarray) -> np.ndarray:
        self.latest_time = time
        if np.array_equal(point, self.anchor.point):
            self._latest, self._latest_velocity = self.anchor, self.velocity
        else:
            self.evaluations += 1
            self._latest = self.anchor.moved_to(point)
            self._latest_velocity = self.law.drift(self._latest)
        return self._latest_velocity

    def accept(self) -> None:
        """Move the anchor to the latest point, which after a step of RK45 is that step's end."""
        _check_smooth_between(self.anchor, self._latest)
        check_derivatives(self._latest.loss, self._latest.point)
        self.law.check_noise(self._latest)
        self.anchor, self.velocity = self._latest, self._latest_velocity


def _check_smooth_between(before: Manifold, after: Manifold) -> None:
    """Decline if H jumps between two points, as it does where a ReLU turns on or off.

    Without a jump, H changes by the integral of the third derivative, which the trapezoid rule
    gives closely. The solver's error estimate can miss a path that zigzags over a corner.
    """
    size, move = before.loss.size, (after.point - before.point)[None]
    direction = np.random.default_rng(0).normal(size=(1, size))
    first, last = (end.expansion.second(direction)[0, :size] for end in (before, after))
    changes = np.array([end.expansion.third(move, direction)[:size] for end in (before, after)])
    if norm(last - first - changes.mean(0)) > 0.1 * norm(changes) + _TOLERANCE * norm(first):
        raise Declined(CORNER)


def _integrate(field: _Field, times: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the weights at each time, within the tolerance of the manifold, until declined."""
    from scipy.integrate import RK45  # It is slow to import.

    length, end = magnitude(field.anchor.point), times.max(initial=0)
    accuracy = {"rtol": _TOLERANCE, "atol": _TOLERANCE * length / field.anchor.loss.size**0.5}
    now, solver, done = 0.0, None, np.count_nonzero(times == 0)
    yield from [field.anchor.point] * done
    step = first_step = min(end, 0.02 * length / (norm(field.velocity) or np.finfo(float).eps))
    while done < len(times):
        if field.evaluations > _MAX_EVALUATIONS:
            raise Declined(f"the slow time is too long for {_MAX_EVALUATIONS:,} evaluations")
        point, velocity = field.anchor.point, field.velocity
        solver = solver or RK45(field, now, point, end, first_step=min(step, end - now), **accuracy)
        try:
            if solver.step():
                raise Declined(CORNER)
            field.accept()
        except Declined:
            # Only the trial step may have gone too far, and not the path.
            solver, step = None, (field.latest_time - now) / 2
            if step < _LEAST_STEP * max(now, first_step):
                raise
            continue
        now, step = solver.t, solver.step_size
        reached = np.count_nonzero(times <= now)
        yield from solver.dense_output()(times[done:reached]).T
        done = reached

        speed = norm(field.velocity)
        if speed <= norm(velocity) and speed * (end - now) <= _TOLERANCE * length:
            yield from [field.anchor.point] * (len(times) - done)
            return
        # Near a fixed point the solver would lengthen its steps until they are barely stable, and
        # then hover. Steps of at most two relaxation times let it converge. That bound is loosened
        # only slowly, because a fast mode that has died out no longer shows in the velocity.
        change = norm(field.velocity - velocity)
        relaxation = norm(field.anchor.point - point) / change if change else np.inf
        solver.max_step = max(min(2 * relaxation, 1.1 * solver.max_step), step / 2)
