"""A layer's noise as torch operators, which `torch.compile` and `torch.func` take whole.

`state` is a `Position` as a tensor. `settings` is a `Law` as a tensor, so that changing it compiles
nothing again. `like` is an empty tensor with the inputs' precision, device and vmapped axes.
"""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from dropsde.errors import InputError
from dropsde.nn.position import NO_SEED, Law, Position

# The number of a call that no enclosing module has counted.
UNCOUNTED = -1
_MOST_CALLS = 2**14
# The positions of the latest calls, by the seed and the number drawn from torch's generator.
_calls: OrderedDict[tuple[int, int], Position] = OrderedDict()
# By the seed, for the calls since the last recomputation: how many there were.
_unrepeated: OrderedDict[int, int] = OrderedDict()
_tracker = ModuleTracker()


def law_of(settings: Tensor, own_p: float = 0.0) -> Law:
    """Read the settings. Where they have no strength, take that of a dropout with `own_p`."""
    gaussian, strength, gamma = settings.tolist()
    if math.isnan(strength):
        strength = math.sqrt(own_p / (1 - own_p)) if gaussian else own_p
    return Law(bool(gaussian), strength, gamma)


@torch.library.custom_op("dropsde::factor", mutates_args=())
def factor(
    like: Tensor,
    state: Tensor,
    settings: Tensor,
    shape: list[int],
    per_entry: bool,
    own_p: float,
    name: str,
    call: int,
) -> Tensor:
    """Return 1 + eta. Each `name`, and each further `call` under it, has a process of its own."""
    position = Position.read(state)
    if name or call > 0:
        position = position.branch((name, max(call, 0)))
    # Processes hold different examples, but share their state.
    if per_entry and torch.distributed.is_available() and torch.distributed.is_initialized():
        rank = torch.distributed.get_rank()
        position = position.branch(rank) if rank else position
    # Half precision would round slow noise to a standstill.
    dtype = torch.promote_types(like.dtype, torch.float32)
    eta = position.eta(law_of(settings, own_p), math.prod(shape), dtype, like.device)
    return eta.add_(1).view(shape).to(like.dtype)


@factor.register_fake
def _(like: Tensor, state: Tensor, settings: Tensor, shape: list[int], *rest: Any) -> Tensor:
    return like.new_empty(shape)


@factor.register_vmap
def _(
    info: Any, axes: Any, like: Tensor, state: Tensor, settings: Tensor, shape: Any, *rest: Any
) -> tuple[Tensor, int | None]:
    if axes[1] is not None:
        states = state.unbind(axes[1])
        return torch.stack([factor(like, each, settings, shape, *rest) for each in states]), 0
    if info.randomness == "different":
        return factor(like, state, settings, [info.batch_size, *shape], *rest), 0
    return factor(like, state, settings, shape, *rest), None


@torch.library.custom_op("dropsde::step", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def step(state: Tensor, settings: Tensor) -> Tensor:
    """Return the state for one call of a layer that steps at each call.

    Activation checkpointing repeats a call during the backward pass, with torch's generator as it
    was. A number from that generator therefore tells which call it is.
    """
    position, token = Position.read(state), int(torch.randint(2**62, (), device="cpu"))
    if position.seed == NO_SEED:
        position = position._replace(seed=token)
    if _tracker.is_bw:
        return _repeated(position, token).tensor().to(state.device)
    position = position.advanced(law_of(settings))
    _calls[position.seed, token] = position
    _unrepeated[position.seed] = _unrepeated.pop(position.seed, 0) + 1
    for record in (_calls, _unrepeated):
        if len(record) > _MOST_CALLS:
            record.popitem(last=False)
    return position.tensor().to(state.device)


@step.register_fake
def _(state: Tensor, settings: Tensor) -> Tensor:
    return torch.empty_like(state)


@step.register_vmap
def _(info: Any, axes: Any, state: Tensor, settings: Tensor) -> tuple[Tensor, int]:
    return torch.stack([step(each, settings) for each in state.unbind(axes[0])]), 0


@torch.library.custom_op("dropsde::keep", mutates_args=["state"])
def keep(state: Tensor, stepped: Tensor) -> None:
    """Store the state that `step` gave, unless the call is a repetition."""
    if not _tracker.is_bw:
        state.copy_(stepped)


@keep.register_vmap
def _(info: Any, axes: Any, state: Tensor, stepped: Tensor) -> tuple[None, None]:
    keep(state.movedim(axes[0], 0), stepped.movedim(axes[1], 0))
    return None, None


def _repeated(latest: Position, token: int) -> Position:
    found, candidates = _calls.get((latest.seed, token)), _unrepeated.pop(latest.seed, 0)
    if found is None and candidates > 1:
        raise InputError(
            "A NoiseLayer is recomputed, and cannot tell for which of its calls. Leave "
            "preserve_rng_state=True in `checkpoint`, or use dropsde.replace_dropout."
        )
    return found or latest
