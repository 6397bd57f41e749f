"""The noise as a torch layer, for any training loop."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from dropsde.errors import InputError, ScenarioError
from dropsde.migrate.state_dict import upgrade_layer_state
from dropsde.nn import operators
from dropsde.nn.dropouts import DropoutCall, scaled, unintercepted
from dropsde.nn.operators import PATIENCE_AT_FIRST, PATIENCE_ONCE_DRIVEN, UNCOUNTED
from dropsde.nn.state import NO_SEED, NoiseState
from dropsde.noise.laws import GaussianProcess, MaskProcess, ZeroProcess, drop_chance_of
from dropsde.scenario.noise import Noise
from dropsde.scenario.settings import explained

STATE = "noise_state"
_IDLE_CALLS = 100
# A layer draws without the sampler, and so implements only these.
_PROCESSES = GaussianProcess, MaskProcess, ZeroProcess


class NoiseLayer(nn.Module):
    """Multiplies its input by 1 + eta while training, as `nn.Dropout` does, with any of the noises.

        NoiseLayer("ou", gamma=0.1, sigma=0.5)
        NoiseLayer("telegraph", gamma=0.1, p=0.5, dim=1)

    Fresh noise is drawn from torch's generator at each call, with a value for each entry unless
    `per="batch"`. Correlated noise has a value for each unit: the channels or features of the layer
    that made the input, or the entries along `dim`. It takes a step at each call in training mode,
    so `gamma` is per call; for a gamma per optimizer step, use `replace_dropout`. Its `seed` is by
    default drawn from torch's generator at the first call. A deep copy has independent noise.

    `p`, `sigma` and `gamma` may be set at any time.
    """

    noise_state: Tensor
    # The torch function that it stands for, and that function's option.
    function: Callable[..., Tensor] = staticmethod(nn.functional.dropout)
    inplace = False
    # Once `replace_dropout` has taken the layer over, a call is no step.
    steps_at_each_call = True
    # The hooks of the optimizer that advances it then.
    driver: object = None
    # The p that it had before it was given the noise "none".
    resting_p = 0.0
    _patience: float = PATIENCE_AT_FIRST
    # The number of units in the latest call, and of deep copies that have been made.
    _width = _copies = 0

    def __init__(
        self, kind: str, *, dim: int | None = None, seed: int | None = None, **settings: Any
    ) -> None:
        super().__init__()
        noise = read_noise(kind, settings, seed)
        if noise.strength is None:
            raise ScenarioError("is missing. Add it.", noise.strength_key)
        self.set_up(noise, dim, NoiseState(NO_SEED if seed is None else seed % 2**63))

    def set_up(self, noise: Noise, dim: int | None, state: NoiseState) -> None:
        """Do the work of `__init__`, also for a module that has just been given this class."""
        self.noise, self.dim = noise, dim
        self._idle_calls: Counter[str] = Counter()
        self._known_axes: dict[tuple[str, int, int], tuple[int, int]] = {}
        # Fresh noise has nothing to save.
        self.register_buffer(STATE, state.tensor(), persistent=noise.correlated)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.is_torch_dropout:
            return unintercepted(self.function, inputs, self._p, self.training, self.inplace)
        if not self.training or not inputs.numel():
            return inputs
        factor = self.factor(DropoutCall.of(self.function, inputs, 0.0, True))
        return inputs if factor is None else scaled(inputs, factor, self.inplace)

    def factor(self, dropout: DropoutCall, name: str = "", call: int = UNCOUNTED) -> Tensor | None:
        """Return 1 + eta for one call, in a shape that broadcasts to its entries. None means 1."""
        shape = dropout.entries if self._per_entry else self._units(dropout, name, call)
        if not self.is_correlated:
            return self._fresh_factor(dropout, shape)
        state = self.noise_state
        if self.steps_at_each_call:
            state = operators.step(state, self.settings)
            operators.keep(self.noise_state, state)
        if not torch.compiler.is_compiling():
            self._width = math.prod(shape)
            self._warn_if_idle(name)
        like = dropout.like.detach().new_empty(0)
        return operators.factor(like, state, self.settings, shape, float(dropout.p), name, call)

    def advance(self) -> None:
        """Move the noise on by one step."""
        state = NoiseState.read(self.noise_state).advanced(operators.read_settings(self.settings))
        state.write(self.noise_state)
        self.set_patience(PATIENCE_ONCE_DRIVEN)

    def set_patience(self, changes: float) -> None:
        """Set how often the weights may change while the noise stands still."""
        if changes != self._patience:
            self._patience, self.noise = changes, self.noise

    @property
    def noise(self) -> Noise:
        """The settings of the noise. Setting them keeps the state."""
        return self._noise

    @noise.setter
    def noise(self, noise: Noise) -> None:
        # What a forward pass reads is also kept as plain values, which `torch.compile` can trace.
        self._noise, self._p = noise, noise.strength
        self._is_gaussian = isinstance(noise.process, GaussianProcess)
        self.is_correlated = noise.correlated
        self._per_entry = not noise.correlated and noise.per != "batch"
        # A fresh mask for each entry is what torch's own function draws.
        self.is_torch_dropout = self._per_entry and not self._is_gaussian
        self.has_strength = noise.strength is not None
        if self._is_gaussian and self.has_strength:
            self._p = drop_chance_of(noise.variance)
        strength = noise.strength if self.has_strength else math.nan
        numbers = self._is_gaussian, strength, noise.decay_rate, self._patience
        self.settings = torch.tensor(numbers, dtype=torch.float64, device="cpu")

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
        if self._p is None or self._is_gaussian:
            return self.noise.strength
        return math.sqrt(self.noise.variance)

    @sigma.setter
    def sigma(self, sigma: float) -> None:
        gaussian = read_noise("gaussian", {"sigma": sigma})
        if self._is_gaussian:
            self.noise = _changed(self.noise, sigma=sigma)
        else:
            self.p = drop_chance_of(gaussian.variance)

    @property
    def gamma(self) -> float:
        """The rate per step at which the noise forgets. It is infinite for fresh noise."""
        return self.noise.decay_rate

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        self.noise = _changed(self.noise, gamma=gamma)

    @property
    def seed(self) -> int | None:
        """The seed of correlated noise, once it has one."""
        seed = NoiseState.read(self.noise_state).seed
        return None if seed == NO_SEED else seed

    @property
    def step(self) -> int:
        """The number of steps that correlated noise has taken."""
        return NoiseState.read(self.noise_state).step + self.steps_at_each_call

    @property
    def eta(self) -> Tensor:
        """The present values of correlated noise, for the units of the latest call."""
        state = self.noise_state
        if state.is_meta or not (self._width and self.is_correlated):
            return torch.empty(0, device=state.device)
        settings = operators.read_settings(self.settings)
        return NoiseState.read(state).eta(settings, self._width).to(state.device)

    def extra_repr(self) -> str:
        settings = self.noise.model_dump(exclude_defaults=True)
        return ", ".join(f"{key}={value!r}" for key, value in settings.items())

    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError("TorchScript cannot hold a NoiseLayer. Put an nn.Dropout in its place.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_patience(PATIENCE_AT_FIRST)

    def __getstate__(self) -> dict[str, Any]:
        # No optimizer knows of a copy.
        return super().__getstate__() | {"driver": None, "_idle_calls": Counter()}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Give the copy a seed of its own. Blocks that are copied would else share their masks."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if not self.noise_state.is_meta and self.seed is not None:
            self._copies += 1
            state = NoiseState.read(self.noise_state)
            twin.noise_state.copy_(state.branch(("copy", state.step, self._copies)).tensor())
        return twin

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also take an older state dict, and that of an `nn.Dropout`, which has no state."""
        upgrade_layer_state(state, prefix, self._replay)
        state.setdefault(prefix + STATE, self.noise_state)
        if STATE in self._non_persistent_buffers_set:
            del state[prefix + STATE]
        super()._load_from_state_dict(state, prefix, *rest)

    def _replay(self, seed: int | None, steps: int, width: int) -> tuple[Tensor, Tensor | None]:
        """Return the state after so many steps under the present settings, and the values then."""
        settings, self._width = operators.read_settings(self.settings), width
        seed = NO_SEED if seed is None else seed
        state = NoiseState(seed, steps - 1, max(steps - 1, 0), settings.gamma, settings.strength)
        return state.tensor(), state.eta(settings, width) if width and self.is_correlated else None

    def _fresh_factor(self, dropout: DropoutCall, shape: tuple[int, ...]) -> Tensor | None:
        """Draw 1 + eta from torch's generator, with the layer's p or else the call's own."""
        if not (p := dropout.p if self._p is None else self._p):
            return None
        dtype = torch.promote_types(dropout.like.dtype, torch.float32)
        if self._is_gaussian:
            normals = torch.randn(shape, dtype=dtype, device=dropout.like.device)
            return 1 + (p / (1 - p)) ** 0.5 * normals
        ones = torch.ones(shape, dtype=dtype, device=dropout.like.device)
        return unintercepted(nn.functional.dropout, ones, p)

    def _units(self, dropout: DropoutCall, name: str, call: int) -> tuple[int, ...]:
        """Return the shape of a mask with one value for each unit."""
        entries, where = dropout.entries, f"{name or 'A dropout'} has inputs of shape"
        if dropout.unit == "head":
            return dropout.units
        if self.dim is not None:
            if not -len(entries) <= self.dim < len(entries):
                raise InputError(f"{where} {entries}, which has no axis dim={self.dim}.")
            return dropout.along(self.dim).units
        key, axis = (name, call, len(entries)), dropout.found_axis()
        if axis is None:
            # A pass may lack the history that an earlier one had, as when it is recomputed.
            axis, width = self._known_axes.get(key, (dropout.axis, 0))
            axis = axis if entries[axis] == width else dropout.axis
        elif axis != dropout.axis and not torch.compiler.is_compiling():
            self._known_axes[key] = axis, entries[axis]
        if entries[axis] == 1 and self._p != 0:
            raise InputError(
                f"{where} {entries}, whose axis {axis} of units has length 1, so that one value "
                f"would scale them all. Name the axis with dim; dim={axis} allows this one."
            )
        return dropout.along(axis).units

    def _warn_if_idle(self, name: str) -> None:
        """Notice a forgotten optimizer where no weights are in sight, as under `torch.func`."""
        is_driven = self.steps_at_each_call or self._patience != PATIENCE_AT_FIRST
        if self.gamma and not is_driven and torch.is_grad_enabled():
            self._idle_calls[name] += 1
            if self._idle_calls[name] == _IDLE_CALLS:
                problem = f"Nothing has advanced a dropout's noise in {_IDLE_CALLS} calls."
                warnings.warn(f"{problem} {operators.HOW_TO_ADVANCE}", stacklevel=2)


def read_noise(kind: str, settings: dict[str, Any], seed: int | None = None) -> Noise:
    """Return the noise that a layer's arguments describe. Its strength may be left open."""
    with explained():
        noise = cast(Noise, Noise.read({"kind": kind, **settings}))
    for key in settings.keys() & noise.where_and_when.keys() - {"per"}:
        raise ScenarioError("is a key of scenarios, which a layer does not take.", key)
    for key in noise.schedules:
        problem = "a layer does not know how long your loop is, and so takes no schedule."
        raise ScenarioError(f"{problem} Give a number, and set layer.{key} as you train.", key)
    if type(noise.process) not in _PROCESSES:
        what = "noise with lags" if noise.correlations else f"{noise.kind} noise"
        problem = f"a layer cannot draw {what}."
        raise ScenarioError(f"{problem} Use it in a scenario, or another kind.", noise.process_key)
    if noise.correlated and noise.per == "example":
        problem = "a layer's correlated noise has one value per unit. Use per='batch'."
        raise ScenarioError(problem, "per")
    if seed is not None and not noise.is_none and not noise.correlated:
        problem = f"'{noise.kind}' noise is drawn from torch's generator, as nn.Dropout's is."
        raise ScenarioError(f"{problem} Leave seed out, and call torch.manual_seed.", "seed")
    return noise


def with_p(noise: Noise, p: float) -> Noise:
    """Return the noise with the variance of a dropout that has this p."""
    dropout = read_noise("bernoulli", {"p": p})
    if isinstance(noise.process, GaussianProcess):
        return _changed(noise, sigma=math.sqrt(dropout.variance))
    return _changed(noise, p=p) if p or not noise.is_none else noise


def _changed(noise: Noise, **changes: float | None) -> Noise:
    """Return the noise with some keys changed, and validated again."""
    for key in (key for key, value in changes.items() if value is None):
        raise InputError(f"{key} needs a number, not None.")
    return read_noise(
        noise.kind, noise.model_dump(exclude_defaults=True, exclude={"kind"}) | changes
    )
