"""Trying a user's module on a few real examples, before any run.

The trial finds the module's places, and whether it mixes examples, keeps state or draws random
numbers. That decides whether its paths can be stacked, and which theories apply.
"""

import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.building import TRIAL_EXAMPLES, Builder, seeded
from dropsde.models.own.dropouts import (
    DropoutsOff,
    MaskShape,
    NamedDropouts,
    calling_dropouts,
    place_of,
    submodules_of,
    with_objection,
)
from dropsde.models.own.path import PathModule, as_real, backward
from dropsde.nn.dropouts import DropoutCall, is_checkpointed, objection_to
from dropsde.objectives.own_code import blamed_on
from dropsde.objectives.places import Place, of_dropout
from dropsde.runtime.memory import refuse_over_half_the_memory
from dropsde.scenario.contents import hooks_of

_SIZES = TRIAL_EXAMPLES, 2
_STEPS, _FURTHER_PASSES = 3, 24
# An example with more values than this is first tried without memory, on torch's meta device.
_LARGE_EXAMPLE = 4096


@dataclass
class Trial:
    """What the trial has found. It holds no module, so it can be kept for all jobs of a run."""

    output_shape: tuple[int, ...]
    # Roughly how many numbers the forward pass makes for one example.
    values_per_example: int
    places: list[Place]
    masks: dict[str, MaskShape] = field(default_factory=dict)
    # Whether eval mode skips some dropout, which `calling_dropouts` then brings back.
    skips_dropouts: bool = False
    # Whether it uses activation checkpointing.
    checkpoints: bool = False
    # Whether an example's output depends on the rest of its batch, in each mode.
    mixes_examples: bool = False
    mixes_in_eval_mode: bool = False
    takes_lone_examples: bool = True
    # Where it draws random numbers, apart from its dropouts.
    randomness: str = ""
    # Attributes that each pass writes before it reads them, and so are no state.
    scratch: set[str] = field(default_factory=set)
    # An attribute that training changes and that no checkpoint holds.
    hidden_state: str = ""
    # Why its training is more than autograd on a function of its tensors.
    impurity: str = ""
    # The same of its eval mode, in which it may well have no randomness.
    obstacle_to_autograd: str = ""
    # Why its paths cannot be stacked. A run adds what it finds later.
    stacking_obstacle: str = ""
    stacking_was_tried: bool = False


class ObservedPass(NamedDropouts):
    """One forward pass with the dropouts off, and a record of what happened in it.

    It notes each dropout, the shapes that each submodule returned, other draws of random numbers,
    and roughly how many values the pass made.
    """

    finds_axes = True

    def __init__(self, path: PathModule, call: Callable[[nn.Module], Any]) -> None:
        super().__init__(path.module)
        self.dropouts: dict[str, DropoutCall] = {}
        self.returns: dict[str, list[Any]] = {}
        self.draws: list[str] = []
        self.values, self.checkpoints, self.hooks_at = 0, False, ""
        before = _other_generators()
        with ExitStack() as stack, torch.enable_grad():
            for place, layer in submodules_of(path.module, path.prefix).items():
                stack.enter_context(layer.register_forward_hook(partial(self._note_return, place)))
            with self:
                self.outputs = call(path.module)
        after = _other_generators()
        self.draws += [
            f"it uses {name} generator" for name in before if before[name] != after[name]
        ]

    @property
    def zero_p_acts(self) -> bool:  # type: ignore[override]
        return self.caller()[1].training

    def factor(self, dropout: DropoutCall) -> None:
        """Note a dropout, and leave it off."""
        self.checkpoints |= is_checkpointed(since=ObservedPass.__init__.__code__)
        dim = getattr(self.caller()[1], "dropsde_dim", None)
        if dropout.unit != "head" and dim is not None:
            dropout = dropout.along(dim)
        self.dropouts[self.next_name()] = dropout._replace(like=torch.empty(0))
        self.values += math.prod(dropout.entries)

    def other(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """Run any other torch function, and note whether it draws random numbers or adds a hook."""
        if any(isinstance(value, nn.Parameter) for value in (*arguments, *options.values())):
            self.checkpoints |= is_checkpointed(since=ObservedPass.__init__.__code__)
        if function is Tensor.register_hook:
            self.hooks_at = self.caller()[0]
        before, result = _generator_state(), super().other(function, arguments, options)
        if _generator_state() != before:
            self.draws.append(f"{self.caller()[0]} calls {function.__name__}")
        if isinstance(result, Tensor) and not result._is_view():
            self.values += result.numel()
        return result

    def _note_return(self, place: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        is_floats = isinstance(output, Tensor) and output.is_floating_point()
        self.returns.setdefault(place, []).append(tuple(output.shape) if is_floats else None)


class TrialRunner:
    """Runs the trial on the module of replica 0, and refuses one that no run could train."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._path = builder, PathModule(builder, 0)

    def trial(self) -> Trial:
        """Run the trial.

        Comparing a larger batch with its first two examples shows which axes count examples, and
        whether one example's output depends on the others.
        """
        self._nudge_weights()
        if math.prod(self._builder.sample.shape.inputs) > _LARGE_EXAMPLE:
            self._refuse_if_too_large()
        many, few = (self._observe(examples=size) for size in _SIZES)
        outputs = many.outputs
        if not (torch.is_tensor(outputs) and outputs.shape[:1] == (TRIAL_EXAMPLES,)):
            returned = tuple(outputs.shape) if torch.is_tensor(outputs) else type(outputs).__name__
            self._refuse(
                f"gives {returned} for {TRIAL_EXAMPLES} examples. Return a tensor with the "
                "examples first, or an object with such `.logits`."
            )
        for path, layer in self._path.module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule) and objection_to(layer):
                problem = f"has a dropout in TorchScript, at {path or 'its top'}, which cannot be"
                self._refuse(f"{problem} switched off. Give the module as it was before scripting.")
        places = [
            _place(name, calls, few.returns.get(name)) for name, calls in many.returns.items()
        ]
        values = max(1, (many.values - few.values) // (_SIZES[0] - _SIZES[1]))
        trial = Trial(tuple(outputs.shape[1:]), values, places, checkpoints=many.checkpoints)
        trial.mixes_examples = _differ(outputs[:2], few.outputs)
        trial.takes_lone_examples = not trial.mixes_examples or self._takes_lone_examples()
        measured, fewer = (self._observe(examples=size, training=False) for size in _SIZES)
        trial.mixes_in_eval_mode = _differ(measured.outputs[:2], fewer.outputs)
        self._find_dropouts(trial, many, few, measured)
        self._take_steps(trial, many.hooks_at)
        return trial

    @torch.no_grad()
    def _nudge_weights(self) -> None:
        """Move the weights a little, since a last layer of zeros would hide all before it."""
        with seeded(0, self._builder.replicas.device):
            for parameter in map(as_real, self._path.trained.values()):
                size = parameter.abs() if parameter.any() else 1
                parameter += 0.1 * size * torch.randn_like(parameter)

    def _observe(
        self,
        number: int = 0,
        examples: int = TRIAL_EXAMPLES,
        training: bool = True,
        within: AbstractContextManager[None] | None = None,
    ) -> ObservedPass:
        """Observe a pass on the trial batch with this number, under a seed of the same number."""
        builder, inputs = self._builder, self._builder.trial_batch(number)[:examples]
        hint = "Its inputs are integers, as in the data; for floats, convert the data."
        blame = blamed_on(builder.key, hint if builder.is_whole and builder.takes_integers else "")
        undone, within = self._path.trying(None, training), within or nullcontext()
        with seeded(number, inputs.device), undone, blame, within:
            return ObservedPass(self._path, partial(builder.call, inputs=inputs))

    def _find_dropouts(
        self, trial: Trial, many: ObservedPass, few: ObservedPass, measured: ObservedPass
    ) -> None:
        """Add the module's dropouts to the trial's places.

        `many` and `few` are passes in training mode on the two batches, and `measured` is one in
        eval mode.
        """
        pairs, draws = [(many, few)], list(many.draws)
        # Chance or the inputs may have passed a layer over, as in stochastic depth.
        for number in range(1, _FURTHER_PASSES):
            seen = {name for first, _ in pairs for name in (*first.dropouts, *first.returns)}
            layers = self._path.module.named_modules()
            expected = {of_dropout(path) for path, part in layers if isinstance(part, nn.Dropout)}
            if seen >= {*measured.dropouts, *(expected if number < 8 else ())}:
                break
            observed = self._observe(number)
            draws += observed.draws
            if observed.dropouts.keys() - seen:
                pairs.append((observed, self._observe(number, _SIZES[1])))
        trial.randomness = draws[0] if draws else ""
        places = {}
        for first, second in pairs:
            for name, dropout in first.dropouts.items():
                if dropout.acts and name not in places:
                    other = second.dropouts.get(name, dropout)
                    places[name], trial.masks[name] = place_of(name, dropout, other, _SIZES)
        if not places.keys() <= measured.dropouts.keys():
            trial.skips_dropouts = True
            training = [layer for layer in self._path.module.modules() if layer.training]
            forced = self._observe(training=False, within=calling_dropouts(training))
            if _differ(forced.outputs, measured.outputs, 1e-5):
                reason = "cannot be measured: eval mode skips a dropout, and changes more than that"
                places = {name: with_objection(place, reason) for name, place in places.items()}
        trial.places += places.values()
        for path, reason in self._path.switched_off.items():
            trial.places.append(with_objection(Place(of_dropout(path), (), "dropout"), reason))

    def _take_steps(self, trial: Trial, hooks_at: str) -> None:
        """Train two modules of the same seed for a few steps, and note what state they keep.

        A module is refused if the two differ, since then no seed could reproduce a path.
        """
        path = self._path = PathModule(self._builder, 0)
        twin = PathModule(self._builder, 0)
        first, second = (list(copy.tensors().values()) for copy in (path, twin))
        if len(first) != len(second) or any(map(_differ, first, second)):
            self._refuse(
                "starts differently each time that it is built, whatever the seed. Draw its "
                "initial values from torch's, NumPy's or Python's global generator."
            )
        moved: list[str] = []
        for number in range(_STEPS):
            if _differ(self._step(path, number, moved), self._step(twin, number, moved)):
                self._refuse(
                    "gives different outputs for the same inputs and seeds. It has an unseeded "
                    "generator, or state that its copies share, such as a global counter. Use "
                    "torch's global generator, and keep state in the module."
                )
        changes = path.changes()
        trial.scratch = set(filter(self._is_scratch, changes))
        trial.hidden_state = next((name for name in changes if name not in trial.scratch), "")
        hooked = [name for name, tensor in path.trained.items() if any(hooks_of(tensor))]
        layers = list(path.module.named_modules())
        hooked += [
            name or "it"
            for name, layer in layers
            if layer._backward_hooks or layer._backward_pre_hooks
        ]
        hooked += [hooks_at] if hooks_at else []
        is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for _, layer in layers)
        reasons = [
            trial.randomness and f"it draws random numbers ({trial.randomness})",
            trial.hidden_state and f"it keeps state in {trial.hidden_state}",
            hooked and f"{hooked[0]} has a hook on its gradient",
            moved and f"it changes {moved[0]} itself",
            trial.checkpoints and "it uses activation checkpointing",
            is_scripted and "it is compiled by TorchScript",
        ]
        trial.impurity = str(next(filter(None, reasons), ""))
        written = changes and f"it writes to {changes[0]}"
        in_eval_mode = next(filter(None, reasons[1:]), "") or self._change_in_eval_mode()
        trial.obstacle_to_autograd = str(in_eval_mode)
        trial.stacking_obstacle = trial.impurity or written or trial.obstacle_to_autograd

    def _step(self, path: PathModule, number: int, moved: list[str]) -> Tensor:
        """Take a small step on a made-up loss, and return the outputs.

        Parameters that the forward pass itself changes are added to `moved`.
        """
        builder, tensors = (
            self._builder,
            {key: tensor.detach().clone() for key, tensor in path.tensors().items()},
        )
        before = {name: tensors[name].clone() for name in path.trained}
        inputs, blame = builder.trial_batch(number), blamed_on(builder.key)
        with (
            seeded(number, inputs.device),
            blame,
            path.stepping(tensors),
            torch.enable_grad(),
            DropoutsOff(),
        ):
            outputs = builder.call(path.module, inputs)
            backward((outputs - 1).abs().square().mean())
        for name, parameter in path.trained.items():
            moved += [name] if _differ(before[name], tensors[name], 0) else []
            if parameter.grad is not None:
                change = as_real(parameter.grad).nan_to_num(0, 0, 0)
                as_real(parameter.data).sub_(0.01 * change / (1 + change.abs().max()))
            parameter.grad = None
        return outputs.detach()

    def _is_scratch(self, name: str) -> bool:
        """Tell whether an attribute is a tensor whose old value the next pass does not need."""
        owner, _, attribute = name.rpartition(".")
        with suppress(AttributeError, ScenarioError):
            attributes = vars(self._path.module.get_submodule(owner))
            if torch.is_tensor(value := attributes.get(attribute)) and value.is_floating_point():
                expected = self._observe().outputs
                attributes[attribute] = torch.full_like(value, math.nan)
                try:
                    with self._path.trying(), seeded(0, value.device), DropoutsOff():
                        outputs = self._builder.call(
                            self._path.module, self._builder.trial_batch(0)
                        )
                        return not (
                            _differ(outputs, expected) or attributes[attribute].isnan().any()
                        )
                except Exception:  # The module has read it, and could not go on.
                    return False
                finally:
                    attributes[attribute] = value
        return False

    def _change_in_eval_mode(self) -> str:
        """Say what a change to eval mode does beyond setting `training`, if anything."""
        path = self._path
        before, tensors = path.fingerprint(), path.tensors()
        tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        with path.trying(training=False):
            after = path.fingerprint()
            changed = [name for name in after if after[name] != before.get(name)]
            changed += [
                key for key, tensor in path.tensors().items() if _differ(tensor, tensors[key], 0)
            ]
        changed = [name for name in changed if name.rpartition(".")[2] != "training"]
        return f"eval mode changes {changed[0]}" if changed else ""

    def _takes_lone_examples(self) -> bool:
        """Tell whether a batch of one example passes. Batch norm raises a `ValueError` on it."""
        try:
            self._observe(examples=1)
        except ScenarioError as error:
            return not isinstance(error.__cause__, ValueError)
        return True

    def _refuse_if_too_large(self) -> None:
        """Refuse a module whose trial would not fit in memory, by a pass on the meta device."""
        builder, path = self._builder, self._path
        tensors = {name: tensor.to("meta") for name, tensor in path.tensors().items()}
        inputs = builder.trial_batch(0).to("meta")
        try:
            with seeded(0, builder.replicas.device), path.trying():
                observed = ObservedPass(
                    path, lambda _: builder.call(partial(path.run, tensors), inputs)
                )
        except Exception:  # It needs the values, and only the real passes can tell its size.
            return
        subject = f"a step on only {TRIAL_EXAMPLES} examples needs about"
        size = 2 * observed.values * builder.replicas.dtype.itemsize
        refuse_over_half_the_memory(size, subject, "Shorten them, or shrink the model.", "model")

    def _refuse(self, problem: str) -> NoReturn:
        raise ScenarioError(f"the module {problem}", self._builder.key)


def _differ(first: Tensor, second: Tensor, tolerance: float = 1e-3) -> bool:
    """Tell whether two tensors differ in shape, or by more than a relative tolerance."""
    if first.shape != second.shape:
        return True
    return not torch.allclose(first, second, tolerance, tolerance / 10, equal_nan=True)


def _place(name: str, shapes: list[Any], shapes_with_two: list[Any] | None) -> Place:
    """Describe a submodule's output, from the shapes that it returned for the two batches."""
    remedy = "so it can take no noise. Name another submodule."
    if len(shapes) > 1 or not shapes_with_two or len(shapes_with_two) > 1:
        return Place(name, (), objection=f"is not called exactly once in a pass, {remedy}")
    if shapes[0] is None:
        return Place(name, (), objection=f"does not return one tensor of floats, {remedy}")
    shape = shapes[0][1:]
    if (shapes[0], shapes_with_two[0]) != tuple((size, *shape) for size in _SIZES):
        return Place(name, (), objection=f"does not return the examples first, {remedy}")
    return Place(name, shape)


def _generator_state() -> bytes:
    """Return the state of torch's generators, which changes with every draw."""
    states = [torch.get_rng_state()]
    states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return b"".join(state.numpy().tobytes() for state in states)


def _other_generators() -> dict[str, Any]:
    """Return the states of Python's and NumPy's global generators."""
    state: Any = np.random.get_state()
    return {"Python's": random.getstate(), "NumPy's": (state[1].tobytes(), *state[2:])}
