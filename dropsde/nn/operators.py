"""A layer's correlated noise as torch operators, which `torch.compile` and `torch.func` take whole.

`state` is a `NoiseState` as a tensor. `settings` holds the three `NoiseParameters` and then the
layer's patience. It is a tensor too, so that changing them compiles nothing again.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from dropsde.errors import InputError
from dropsde.nn.state import NO_SEED, NoiseParameters, NoiseState

# The number of a call that no enclosing module has counted.
UNCOUNTED = -1
# A layer's patience is the number of changes of the weights after which noise that has stood still
# is refused. Loading a checkpoint is one change, and a step of L-BFGS or of a GAN may have many.
PATIENCE_AT_FIRST, PATIENCE_ONCE_DRIVEN = 2, 30
HOW_TO_ADVANCE = (
    "Give replace_dropout the optimizer, or call dropsde.advance_noise after each step. A copy of "
    "the module, or a new optimizer, needs that again. For noise that is frozen, set gamma=0."
)
_MOST_CALLS = 2**14
# To look at weights on a GPU the host must wait. So noise that has moved before may stand still for
# so many passes, as under gradient accumulation, before they are looked at.
_UNWATCHED_PASSES = 64
# The states of the latest calls, by the seed and the number drawn from torch's generator.
_calls: OrderedDict[tuple[int, int], NoiseState] = OrderedDict()
# By the seed, for the calls since the last recomputation: how many there were.
_unrepeated: OrderedDict[int, int] = OrderedDict()
# The seeds and the masks' shapes that forward passes have used.
_shapes: set[tuple[int, ...]] = set()
_tracker = ModuleTracker()


def read_settings(settings: Tensor, call_p: float = 0.0) -> NoiseParameters:
    """Read the settings. Where they have no strength, take that of a dropout with `call_p`."""
    gaussian, strength, gamma, _ = settings.tolist()
    if math.isnan(strength):
        strength = math.sqrt(call_p / (1 - call_p)) if gaussian else call_p
    return NoiseParameters(bool(gaussian), strength, gamma)


@torch.library.custom_op("dropsde::factor", mutates_args=())
def factor(
    like: Tensor, state: Tensor, settings: Tensor, shape: list[int], p: float, name: str, call: int
) -> Tensor:
    """Return 1 + eta in this `shape`. Each `name`, and each further `call` under it, is
    independent.

    `like` is an empty tensor with the inputs' precision, device and vmapped axes. `p` is the
    dropout's own, which counts if the settings have no strength.
    """
    noise = NoiseState.read(state)
    if _tracker.is_bw and (noise.seed, *shape) not in _shapes:
        raise InputError(
            "A checkpointed dropout finds its units along another axis when it is recomputed. "
            "Give dim, or pass use_reentrant=False to `checkpoint`."
        )
    _shapes.add((noise.seed, *shape))
    if name or call > 0:
        noise = noise.branch((name, max(call, 0)))
    # Half precision would round slow noise to a standstill.
    dtype = torch.promote_types(like.dtype, torch.float32)
    parameters, width = read_settings(settings, p), math.prod(shape)
    is_on_its_clock = noise.step >= 0 and noise.seed != NO_SEED and not noise.has_lead_in
    is_on_one_gpu = like.is_cuda and like.device == state.device
    if is_on_one_gpu and is_on_its_clock and (fill_factors := _gpu_kernel(like.device)):
        factors = like.new_empty(width, dtype=dtype)
        fill_factors(factors, state, noise.seed, parameters)
    else:
        factors = noise.eta(parameters, width, dtype).add_(1)
    return factors.view(shape).to(like)


@cache
def _gpu_kernel(device: torch.device) -> Callable[..., None] | None:
    """Return what computes the factors on a GPU, if it gives the CPU's numbers there."""
    state = NoiseState(2**40 + 1, 1, clock=70.3)
    try:
        from dropsde.nn.triton_factors import fill_factors

        for gaussian in (True, False):
            parameters = NoiseParameters(gaussian, 0.25, 1.0)
            factors = torch.empty(32, dtype=torch.float32, device=device)
            fill_factors(factors, state.tensor().to(device), state.seed, parameters)
            torch.testing.assert_close(factors.cpu(), 1 + state.eta(parameters, len(factors)))
    except Exception:  # No Triton, no C compiler or no float64. The host then computes them.
        return None
    return fill_factors


@factor.register_fake
def _(like: Tensor, state: Tensor, settings: Tensor, shape: list[int], *rest: Any) -> Tensor:
    return like.new_empty(shape)


@factor.register_vmap
def _(
    info: Any, axes: Any, like: Tensor, state: Tensor, settings: Tensor, shape: Any, *rest: Any
) -> tuple[Tensor, int | None]:
    if axes[1] is not None:
        states = state.unbind(axes[1])
        return torch.stack([factor(like, member, settings, shape, *rest) for member in states]), 0
    if info.randomness == "different":
        return factor(like, state, settings, [info.batch_size, *shape], *rest), 0
    return factor(like, state, settings, shape, *rest), None


@torch.library.custom_op("dropsde::step", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def step(state: Tensor, settings: Tensor) -> Tensor:
    """Return the state for one call of a layer that steps at each call.

    Activation checkpointing repeats a call during the backward pass, with torch's generator as it
    was. A number from that generator therefore tells which call it is.
    """
    noise, token = NoiseState.read(state), int(torch.randint(2**62, (), device="cpu"))
    if noise.seed == NO_SEED:
        noise = noise._replace(seed=token)
    if _tracker.is_bw:
        return _repeated(noise, token).tensor().to(state.device)
    noise = noise.advanced(read_settings(settings))
    _calls[noise.seed, token] = noise
    _unrepeated[noise.seed] = _unrepeated.pop(noise.seed, 0) + 1
    for record in (_calls, _unrepeated):
        if len(record) > _MOST_CALLS:
            record.popitem(last=False)
    return noise.tensor().to(state.device)


@step.register_fake
def _(state: Tensor, settings: Tensor) -> Tensor:
    return torch.empty_like(state)


@step.register_vmap
def _(info: Any, axes: Any, state: Tensor, settings: Tensor) -> tuple[Tensor, int]:
    return torch.stack([step(member, settings) for member in state.unbind(axes[0])]), 0


@torch.library.custom_op("dropsde::keep", mutates_args=["state"])
def keep(state: Tensor, stepped: Tensor) -> None:
    """Store the state that `step` gave, unless the call is a repetition."""
    if not _tracker.is_bw:
        state.copy_(stepped)


@keep.register_vmap
def _(info: Any, axes: Any, state: Tensor, stepped: Tensor) -> tuple[None, None]:
    keep(state.movedim(axes[0], 0), stepped.movedim(axes[1], 0))
    return None, None


def _repeated(latest: NoiseState, token: int) -> NoiseState:
    """Return the state of the call that is being recomputed, which drew the same `token`."""
    original, candidates = _calls.get((latest.seed, token)), _unrepeated.pop(latest.seed, 0)
    if original is None and candidates > 1:
        raise InputError(
            "A NoiseLayer is recomputed, and cannot tell for which of its calls. Leave "
            "preserve_rng_state=True in `checkpoint`, or use dropsde.replace_dropout."
        )
    return original or latest


@torch.library.custom_op("dropsde::refuse_standstill", mutates_args=["record"])
def refuse_standstill(
    record: Tensor, weights: list[Tensor], state: Tensor, settings: Tensor, trains: bool
) -> None:
    """Raise an error if the weights keep changing from pass to pass, and the noise does not.

    `record` holds the last pass's step of the noise, a hash of its weights, and the number of times
    that they have changed at that step. That number is negative while passes go unwatched. `trains`
    says whether the pass has gradients.
    """
    _, strength, gamma, patience = settings.tolist()
    if not (strength and gamma and (trains or patience == PATIENCE_AT_FIRST)):
        return
    step, (last_step, last_digest, changes) = NoiseState.read(state).step, record.tolist()
    if not state.is_cpu and patience != PATIENCE_AT_FIRST and (step != last_step or changes < 0):
        countdown = changes + 1 if step == last_step else 1 - _UNWATCHED_PASSES
        record.copy_(torch.tensor([step, 0, countdown], device="cpu"))
        return
    samples = [weight.flatten()[:: 1 + weight.numel() // 64].tolist() for weight in weights]
    digest = hash(tuple(map(tuple, samples)))
    changes = changes + (digest != last_digest) if step == last_step else 0
    if changes >= patience:
        problem = f"The weights have changed {changes} times, while the noise has stood still."
        raise InputError(f"{problem} {HOW_TO_ADVANCE}")
    record.copy_(torch.tensor([step, digest, changes], device="cpu"))


@refuse_standstill.register_vmap
def _(info: Any, axes: Any, *arguments: Any) -> tuple[None, None]:
    return None, None
