"""The noise as a torch layer, for any training loop."""

import math
import warnings
from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, nn

from dropsde.errors import InputError, ScenarioError
from dropsde.nn import operators
from dropsde.nn.clock import FORGOTTEN
from dropsde.nn.dropouts import Dropout, scaled
from dropsde.nn.operators import UNCOUNTED
from dropsde.nn.position import NO_SEED, Position
from dropsde.scenario.explain import explained
from dropsde.scenario.noise import Noise

STATE = "noise_state"
_FORMER_STATE = "_extra_state"
_IDLE_STEPS, _CALLS_IN_A_FIRST_STEP = 100, 10


class NoiseLayer(nn.Module):
    """Multiplies its input by 1 + eta while training, as `nn.Dropout` does, with any of the noises.

        NoiseLayer("ou", gamma=0.1, sigma=0.5)
        NoiseLayer("telegraph", gamma=0.1, p=0.5, dim=1)

    Each call in training mode is one step, so `gamma` is per call. For a gamma per optimizer
    step, use `replace_dropout`. The units lie along `dim`. Correlated noise has one value per
    unit; fresh noise has one per entry, unless `per="batch"`. `p`, `sigma` and `gamma` may be set
    at any time. Without a `seed`, one is drawn from torch's generator at the first call, so copies
    differ.
    """

    noise_state: Tensor
    # Once `replace_dropout` has taken the layer over, a call is no step.
    steps_at_each_call = True
    # A mark of the hook of the optimizer that advances it then.
    driver: object = None
    # The p that it had before it was given the noise "none".
    resting_p = 0.0
    _width = _calls_in_a_step = 0

    def __init__(
        self, kind: str, *, dim: int = -1, seed: int | None = None, **settings: Any
    ) -> None:
        super().__init__()
        noise = read_noise(kind, settings)
        if noise.strength is None:
            raise ScenarioError("is missing. Add it.", noise.strength_key)
        self.set_up(noise, dim, Position(NO_SEED if seed is None else seed % 2**63))

    def set_up(self, noise: Noise, dim: int | None, position: Position) -> None:
        """Do the work of `__init__`, also for a module that has just been given this class."""
        self.noise, self.dim = noise, dim
        self._idle_calls: Counter[str] = Counter()
        self.register_buffer(STATE, position.tensor())

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or not inputs.numel():
            return inputs
        dropout = Dropout.of(nn.functional.dropout, inputs, 0.0, True)
        return scaled(inputs, self.factor(dropout), in_place=False)

    def factor(self, dropout: Dropout, name: str = "", call: int = UNCOUNTED) -> Tensor:
        """Return 1 + eta for one call, in a shape that broadcasts to the dropout's entries."""
        if self.dim is not None and dropout.unit != "head":
            dropout = dropout._replace(axis=self.dim % len(dropout.entries))
        state = self.noise_state
        if self.steps_at_each_call:
            state = operators.step(state, self._settings)
            operators.keep(self.noise_state, state)
        if not torch.compiler.is_compiling():
            self._width = dropout.entries[dropout.axis]
            self._warn_if_idle(name)
        shape = list(dropout.entries if self._per_entry else dropout.units)
        like = dropout.like.detach().new_empty(0)
        conditions = shape, self._per_entry, float(dropout.p), name, call
        return operators.factor(like, state, self._settings, *conditions)

    def advance(self) -> None:
        """Move the noise on by one step."""
        law = operators.law_of(self._settings)
        self.noise_state.copy_(Position.read(self.noise_state).advanced(law).tensor())
        self._calls_in_a_step = max([1, self._calls_in_a_step, *self._idle_calls.values()])
        self._idle_calls.clear()

    @property
    def noise(self) -> Noise:
        return self._noise

    @noise.setter
    def noise(self, noise: Noise) -> None:
        # What a forward pass reads is also kept as plain values, which `torch.compile` can trace.
        self._noise, gaussian = noise, noise.law == "gaussian"
        self._per_entry = not noise.correlated and noise.per != "batch"
        self._p = noise.strength
        if gaussian and noise.strength is not None:
            self._p = noise.variance / (1 + noise.variance)
        law = gaussian, math.nan if noise.strength is None else noise.strength, noise.decay_rate
        self._settings = torch.tensor(law, dtype=torch.float64, device="cpu")

    @property
    def p(self) -> float | None:
        """The chance of a drop. For Gaussian noise, that of a dropout with the same variance."""
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        self.noise = with_p(self.noise, p)

    @property
    def sigma(self) -> float | None:
        """The standard deviation of eta."""
        if self._p is None or self.noise.law == "gaussian":
            return self.noise.strength
        return math.sqrt(self.noise.variance)

    @sigma.setter
    def sigma(self, sigma: float) -> None:
        gaussian = read_noise("gaussian", {"sigma": sigma})
        if self.noise.law == "gaussian":
            self.noise = _changed(self.noise, sigma=sigma)
        else:
            self.p = gaussian.variance / (1 + gaussian.variance)

    @property
    def gamma(self) -> float:
        """The rate per step at which the noise forgets. It is infinite for fresh noise."""
        return self.noise.decay_rate

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self.noise = _changed(self.noise, gamma=gamma)

    @property
    def seed(self) -> int | None:
        seed = Position.read(self.noise_state).seed
        return None if seed == NO_SEED else seed

    @seed.setter
    def seed(self, seed: int | None) -> None:
        self._move(seed=NO_SEED if seed is None else seed % 2**63)

    @property
    def step(self) -> int:
        """The number of steps that the noise has taken."""
        return Position.read(self.noise_state).step + self.steps_at_each_call

    @step.setter
    def step(self, step: int) -> None:
        step -= self.steps_at_each_call
        clock = 0 if self.steps_at_each_call else step * min(self.gamma, FORGOTTEN)
        self._move(step=step, lead_steps=max(step, 0) * self.steps_at_each_call, clock=clock)

    @property
    def eta(self) -> Tensor:
        """The present values of correlated noise, for the units of the latest call."""
        state = self.noise_state
        if state.is_meta or not (self._width and self.noise.correlated):
            return torch.empty(0, device=state.device)
        law = operators.law_of(self._settings)
        return Position.read(state).eta(law, self._width, torch.float32, state.device)

    def extra_repr(self) -> str:
        settings = self.noise.model_dump(exclude_defaults=True)
        return ", ".join(f"{key}={value!r}" for key, value in settings.items())

    def __getstate__(self) -> dict[str, Any]:
        # No optimizer knows of a copy.
        return super().__getstate__() | {"driver": None, "_idle_calls": Counter()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "noise" in state:  # The whole layer was pickled when it still stored eta.
            former = {key: vars(self).pop(key) for key in ("seed", "step")}
            eta = state["_buffers"].pop("eta")
            noise = Noise.read(vars(self).pop("noise").model_dump(exclude_unset=True))
            self.set_up(cast(Noise, noise), self.dim, Position())
            self.noise_state.copy_(self._from_former(**former, eta=eta))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also take a checkpoint of `nn.Dropout`, which has no state, and one that holds eta."""
        if former := state.pop(prefix + _FORMER_STATE, None):
            state[prefix + STATE] = self._from_former(**former)
        state.setdefault(prefix + STATE, self.noise_state)
        super()._load_from_state_dict(state, prefix, *rest)

    def _from_former(self, seed: int | None, step: int, eta: Tensor) -> Tensor:
        law, self._width = operators.law_of(self._settings), len(eta)
        seed = NO_SEED if seed is None else seed
        position = Position(seed, step - 1, max(step - 1, 0), law.gamma, law.strength)
        if len(eta) and self.noise.correlated:
            found = position.eta(law, len(eta), torch.float32, torch.device("cpu"))
            if not torch.allclose(found, eta.cpu().float(), rtol=0.02, atol=1e-3):
                warnings.warn(
                    "This state was saved by a NoiseLayer with other settings, so the noise goes "
                    "on from new values. To keep the old ones, load it under the old settings, and "
                    "then set p, sigma or gamma.",
                    stacklevel=2,
                )
        return position.tensor()

    def _move(self, **changes: Any) -> None:
        self.noise_state.copy_(Position.read(self.noise_state)._replace(**changes).tensor())

    def _warn_if_idle(self, name: str) -> None:
        if self.steps_at_each_call or not torch.is_grad_enabled():
            return
        self._idle_calls[name] += 1
        # Micro-batches and recurrent models make many calls in each step.
        usual = self._calls_in_a_step or (_CALLS_IN_A_FIRST_STEP if self.driver else 1)
        if (calls := self._idle_calls[name]) == _IDLE_STEPS * usual:
            warnings.warn(
                f"A replaced dropout has been called {calls} times, and nothing has advanced its "
                "noise. Call dropsde.advance_noise after each step, or give replace_dropout the "
                "optimizer. A copy of the module, or a new optimizer, needs that again.",
                stacklevel=2,
            )


def read_noise(kind: str, settings: dict[str, Any]) -> Noise:
    """Return the noise that a layer's arguments describe. Its strength may be left open."""
    with explained():
        noise = cast(Noise, Noise.read({"kind": kind, **settings}))
    for key in settings.keys() & noise.placement.keys() - {"per"}:
        raise ScenarioError("is a key of scenarios, which a layer does not take.", key)
    if noise.correlated and noise.per == "example":
        problem = "a layer's correlated noise has one value per unit. Use per='batch'."
        raise ScenarioError(problem, "per")
    return noise


def with_p(noise: Noise, p: float) -> Noise:
    """Return the noise with the variance of a dropout that has this p."""
    dropout = read_noise("bernoulli", {"p": p})
    if noise.law == "gaussian":
        return _changed(noise, sigma=math.sqrt(dropout.variance))
    return _changed(noise, p=p) if p or noise.law != "zero" else noise


def _changed(noise: Noise, **changes: float | None) -> Noise:
    for key in (key for key, value in changes.items() if value is None):
        raise InputError(f"{key} needs a number, not None.")
    return read_noise(
        noise.kind, noise.model_dump(exclude_defaults=True, exclude={"kind"}) | changes
    )
