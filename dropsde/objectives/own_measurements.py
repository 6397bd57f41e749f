"""Calling a user's measurement, `f(weights)` or `f(weights, path)`, on one path at a time.

The function gets copies of everything, so that nothing it does can change the run.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dropsde.errors import ScenarioError
from dropsde.objectives.base import Objective, measured_tensors
from dropsde.objectives.curvature import twice_differentiable
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.online import loss_formula
from dropsde.objectives.optional import frozen_tensors, obstacle_to_autograd
from dropsde.objectives.own_code import blamed_on, load_code
from dropsde.objectives.pieces import Piece, Pieces, as_taken
from dropsde.objectives.sample import Examples
from dropsde.objectives.sites import Pass
from dropsde.objectives.snapshot import Snapshot
from dropsde.runtime.torch_settings import plain_attention


class MeasuredPath:
    """One path at one moment: the second argument of a measurement.

    This class serves a loss without examples. `weights` is always a dict of tensors by name, like
    the measurement's first argument.
    """

    def __init__(self, objective: Objective, snapshot: Snapshot, paths: tuple[int, ...]) -> None:
        self._objective, self._snapshot, self._paths = objective, snapshot, paths
        self.time = snapshot.time

    def loss(self, weights: Tensors) -> Tensor:
        """Return the clean training loss at any weights."""
        formula = loss_formula(self._objective)
        loss = formula(self._flat(weights)) if formula else self._mean_over_examples(weights)
        return loss[0, 0].to(self._snapshot.weights.dtype)

    def outputs(self, weights: Tensors, inputs: Any) -> Tensor:
        """Return the clean outputs (example, output) for inputs (example, ...), in eval mode."""
        model, tensors = (
            self._objective.model,
            measured_tensors(self._objective, self._flat(weights)),
        )
        return model.outputs(tensors, self._as_inputs(inputs)[None], Pass((), ()))[0, 0]

    @cached_property
    def train(self) -> tuple[Tensor, Tensor] | None:
        """The training inputs and targets, as the model gets them, or None if there are none."""
        sample = self._objective.sample
        return self._copy_of(sample.train) if sample else None

    @cached_property
    def test(self) -> tuple[Tensor, Tensor] | None:
        """The same of the test set."""
        sample = self._objective.sample
        return self._copy_of(sample.test) if sample and sample.shape.test else None

    @cached_property
    def buffers(self) -> Tensors:
        """The buffers by name, such as batch norm's running statistics."""
        return {name: value[self._paths].clone() for name, value in self._snapshot.buffers.items()}

    @cached_property
    def eta(self) -> Tensors:
        """The noise of `noisy_loss`, which is 0 where none acts.

        That of `noise` goes by the name of its place, as in "units", and another by its key and
        place, as in "extra_noise.jitter at inputs". Each has the shape of its place, behind an
        axis of examples if each of them has a value of its own.
        """
        snapshot, cell, eta = self._snapshot, self._objective.cell, {}
        for position, site in enumerate(self._objective.sites):
            values = snapshot.eta[position] if position < len(snapshot.eta) else None
            if values is None:
                persists = cell.noises[site.key].correlated and not cell.batch_size
                has_rows = site.per_example and (site.place.role == "labels" or persists)
                masks = (self._objective.examples or 1) if has_rows else 1
                values = snapshot.weights.new_zeros((masks, site.place.width))
            else:
                values = values[self._paths] * site.unit_variance**0.5
            name = site.place.name if site.key == "noise" else site.name
            eta[name] = values.reshape(len(values), *site.place.shape).squeeze(0)
        return eta

    def ready(self) -> AbstractContextManager[Any]:
        """Return the context in which `loss` and `outputs` may be called."""
        return nullcontext()

    def _mean_over_examples(self, weights: Tensors) -> Tensor:
        raise NotImplementedError

    def _flat(self, weights: Tensors) -> Tensor:
        """Join the trained tensors into (1, 1, parameter)."""
        layout = self._objective.model.layout
        if not isinstance(weights, dict) or any(
            name not in weights or weights[name].shape != shape for name, shape in layout.items()
        ):
            raise ValueError("path needs a dict with the names and shapes of the first argument")
        flat = torch.cat([weights[name].reshape(-1) for name in layout])
        return flat.to(self._snapshot.weights)[None, None]

    def _as_inputs(self, inputs: Any) -> Tensor:
        like, sample = self._snapshot.weights, self._objective.sample
        inputs = as_taken(torch.as_tensor(inputs, device=like.device), self._objective.model)
        # Keyword inputs lie side by side in float64, which keeps their integers whole.
        keeps_type = not inputs.is_floating_point() or (sample and sample.shape.keywords)
        return inputs if keeps_type else inputs.to(like.dtype)

    def _copy_of(self, examples: Examples) -> tuple[Tensor, Tensor]:
        inputs, targets = examples.take(slice(None), self._paths[1])
        return as_taken(inputs.clone(), self._objective.model), targets.clone()


class _PathOnExamples(MeasuredPath):
    """The path of a loss on examples, which passes through the model in pieces.

    A module is put into eval mode once, around the whole measurement, and is then called as a
    function of the weights. So backward passes and torch.func work. A module that is no such
    function is set up for each pass instead, which gives its values but no derivatives.
    """

    _objective: ExampleObjective

    def _mean_over_examples(self, weights: Tensors) -> Tensor:
        objective = self._objective

        def measure(piece: Piece) -> Tensors:
            return {"loss": objective.mean_loss(piece, *self._outputs_of(piece))}

        return self._pieces(weights, *self._training_set).mean(measure)["loss"]

    def outputs(self, weights: Tensors, inputs: Any) -> Tensor:
        inputs, target = self._as_inputs(inputs), self._training_set[1][0]
        pieces = self._pieces(weights, inputs, target.expand(len(inputs), *target.shape))
        parts = [self._outputs_of(piece)[0] for piece in replace(pieces, ignores=False)]
        return torch.cat(parts, 2)[0, 0] if pieces.stacked else torch.cat(parts)

    def ready(self) -> AbstractContextManager[Any]:
        if obstacle_to_autograd(self._objective):
            return nullcontext()
        weights = self._objective.model.unpack(self._snapshot.weights[self._paths])
        return self._within(next(iter(self._pieces(weights, *self._training_set))))

    @property
    def _training_set(self) -> tuple[Tensor, Tensor]:
        return self._objective.sample.train.take(slice(None), self._paths[1])

    def _pieces(self, weights: Tensors, inputs: Tensor, targets: Tensor) -> Pieces:
        """Cut some examples into pieces, for a batch that holds only this path."""
        stored = self._snapshot.buffers.items()
        buffers = {name: value[self._paths][None, None].clone() for name, value in stored}
        pieces = self._objective.eval_pieces(self._flat(weights), (), buffers)
        examples = Examples(inputs[None], targets[None])
        return replace(pieces, examples=examples, within=nullcontext, frozen=None)

    def _within(self, piece: Piece) -> AbstractContextManager[Piece]:
        """Return the context in which a piece passes through this path's own module, if any."""
        within = self._objective.eval_pieces(self._snapshot.weights[:1, :1]).within
        return within(piece._replace(paths=self._paths) if piece.paths else piece)

    def _outputs_of(self, piece: Piece) -> tuple[Tensor, Tensor]:
        if not obstacle_to_autograd(self._objective):
            return self._objective.eval_outputs(piece)
        with torch.no_grad(), self._within(piece) as prepared:
            return self._objective.eval_outputs(prepared)


class OwnMeasurement:
    """A user's function, as a measurement of all paths. `key` is the setting that names it.

    It is tried on the initial weights at once, which shows the `shape` of what it returns.
    """

    def __init__(self, code: str, key: str, objective: Objective) -> None:
        self._function, self._key = load_code(code, key), key
        self._takes_path = _takes_two_arguments(self._function)
        self._objective = twice_differentiable(objective) if self._takes_path else objective
        weights, buffers = objective.init(1)
        self.shape = self._of_path(Snapshot(objective, weights, (), buffers), (0, 0)).shape

    def __call__(self, snapshot: Snapshot) -> Tensor:
        """Return its values as (cell, replica, *shape), with NaN where a path has diverged."""
        grid = snapshot.weights.shape[:2]
        values = snapshot.weights.new_full((*grid, *self.shape), torch.nan)
        for paths in np.ndindex(*grid):
            if snapshot.healthy is None or snapshot.healthy[paths]:
                value = self._of_path(snapshot, paths)
                if value.shape != self.shape:
                    problem = f"gave the shape {tuple(self.shape)} and then {tuple(value.shape)}."
                    raise ScenarioError(f"{problem} Make it always give the same.", self._key)
                values[paths] = value
        return values

    def _of_path(self, snapshot: Snapshot, paths: tuple[int, ...]) -> Tensor:
        """Call the function on the path (cell, replica). It must give real numbers."""
        objective = self._objective
        weights = {
            name: tensor.detach().clone().requires_grad_(self._takes_path)
            for name, tensor in objective.model.unpack(snapshot.weights[paths]).items()
        }
        frozen = frozen_tensors(objective, paths[1]).items()
        weights |= {name: tensor.detach().clone() for name, tensor in frozen}
        if self._takes_path:
            on_examples = isinstance(objective, ExampleObjective)
            path = (_PathOnExamples if on_examples else MeasuredPath)(objective, snapshot, paths)
            with path.ready(), plain_attention():
                value = self._called(weights, path)
        else:
            value = self._called(weights)
        with suppress(TypeError, ValueError, RuntimeError), torch.no_grad():
            value = _detached(value)
            if not torch.as_tensor(value).is_complex():
                return objective.replicas.tensor(value)
        problem = f"must return a real number or a tensor, not this {type(value).__name__}."
        raise ScenarioError(problem, self._key)

    def _called(self, *arguments: Any) -> Any:
        """Call the function with autograd on. Whatever fails in it is blamed on its key."""
        obstacle = self._takes_path and obstacle_to_autograd(self._objective)
        hint = f"Autograd cannot pass through this module, since {obstacle}." if obstacle else ""
        with blamed_on(self._key, hint), torch.enable_grad():
            try:
                return self._function(*arguments)
            except ScenarioError as error:
                # The model's code has failed on what the function gave it, such as wrong inputs.
                raise error.__cause__ or RuntimeError(str(error)) from None


def _detached(value: Any) -> Any:
    """Return a tensor, or nested lists of them, without their graphs."""
    if isinstance(value, list | tuple):
        return list(map(_detached, value))
    return value.detach() if isinstance(value, Tensor) else value


def _takes_two_arguments(function: Callable[..., Any]) -> bool:
    """Tell whether a function has a second argument that is required, or is called `path`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return False
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    second = [parameter for parameter in parameters if parameter.kind in kinds][1:2]
    return any(one.default is one.empty or one.name == "path" for one in second)
