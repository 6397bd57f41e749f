"""A user's own model: a torch module as the feature map, or a plain loss(w, eta)."""

import copy
import runpy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import grad, jacrev, vmap
from torch.overrides import TorchFunctionMode

from dropsde.data.source import existing, until_changed
from dropsde.errors import InputError, ScenarioError
from dropsde.models.base import Model
from dropsde.models.network import NetworkModel, Parameters, Paths
from dropsde.noise.stream import Purpose, Stream
from dropsde.scenario import Cell
from dropsde.scenario.network import Custom
from dropsde.scenario.objects import is_object, object_called


def build_custom(cell: Cell, replicas: Sequence[int], device: torch.device) -> Model:
    own_loss = cast(Custom, cell.model).loss
    return (LossModel if own_loss else FeatureModel)(cell, replicas, device)


class FeatureModel(NetworkModel):
    """A module is used as it is. A function of the width makes a fresh one for each replica."""

    def make_features(self, stream: Stream | None = None) -> nn.Module:
        stream = stream or self.streams(Purpose.INIT)[0]
        with _blamed_on("model.features"), torch.random.fork_rng([]):
            given = _resolve(cast(Custom, self.cell.model).features or "")
            torch.default_generator.manual_seed(int(stream.uniform(1)[0] * 2**32))
            module = copy.deepcopy(given) if isinstance(given, nn.Module) else given(self.width)
            return module.to(self.device, self.dtype)

    @cached_property
    def architecture(self) -> nn.ModuleDict:
        features = self.make_features()
        self._refuse_what_breaks_the_theory(copy.deepcopy(features))
        return self.with_readout(features)

    def initial_weights(self) -> Tensor:
        weights = super().initial_weights()
        for own, made in zip(weights, self._made, strict=True):
            for name, values in self.unpack(own).items():
                values.copy_(made.get(name, values))
        return weights

    def constants(self, paths: Paths) -> Parameters:
        made = self._made[paths[1].start]
        return {name: each[None, None] for name, each in made.items() if name not in self.layout}

    @cached_property
    def _made(self) -> list[Parameters]:
        """Each replica's initial parameters and buffers."""
        return [
            {
                name: each.detach()
                for name, each in (
                    *module.named_parameters("features"),
                    *module.named_buffers("features"),
                )
            }
            for module in map(self.make_features, self.streams(Purpose.INIT))
        ]

    @torch.no_grad()
    def _refuse_what_breaks_the_theory(self, features: nn.Module) -> None:
        inputs = self.tensor(
            Stream(0, Purpose.PROBE).uniform(4 * np.prod(self.shape.inputs).item())
        )
        inputs = inputs.view(4, *self.shape.inputs)
        with (
            _blamed_on("model.features"),
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
        ):
            before = torch.get_rng_state()
            outputs, again, fewer = features(inputs), features(inputs), features(inputs[:2])
            draws = not torch.equal(torch.get_rng_state(), before)
        problem = None
        if not isinstance(outputs, Tensor) or outputs.shape != (4, self.width):
            given = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            problem = f"gives {given} for 4 examples, where model.width asks for (4, {self.width})."
        elif draws or not torch.equal(outputs, again):
            problem = (
                "is random, as with its own dropout, and that noise is not in vR. Remove it, or "
                "call .eval()."
            )
        elif not torch.allclose(outputs[:2], fewer, rtol=1e-3, atol=1e-4):
            problem = (
                "mixes examples, as batch norm in training mode does, so the loss is no mean "
                "over them. Call .eval()."
            )
        if problem:
            raise ScenarioError(f"the module {problem}", "model.features")


class LossModel(Model):
    """R is half the trace of the loss's Hessian in eta, which is exact for a squared loss."""

    @cached_property
    def function(self) -> Callable[[Tensor, Tensor], Tensor]:
        with _blamed_on("model.loss"):
            given = _resolve(cast(Custom, self.cell.model).loss or "")

            def function(weights: Tensor, eta: Tensor) -> Tensor:
                with _Matching(self.dtype, self.device):
                    return given(weights, eta)

            value = vmap(function)(
                self.initial_weights()[:1], self.tensor(np.zeros((1, self.width)))
            )
        if value.shape != (1,):
            raise ScenarioError(
                f"must give one number, not {tuple(value.shape[1:])}.", "model.loss"
            )
        return function

    @property
    def size(self) -> int:
        return len(cast(Custom, self.cell.model).init or ())

    @property
    def working_values(self) -> int:
        self.function  # noqa: B018 - a faulty loss is refused with the plan, before any work
        return 16 * self.size * self.width

    def initial_weights(self) -> Tensor:
        return self.tensor(cast(Custom, self.cell.model).init).expand(len(self.replicas), -1)

    def loss(self, weights: Tensor, eta: Tensor, rows: Tensor | None = None) -> Tensor:
        masks = eta[:, :, 0].expand(*weights.shape[:2], -1)
        return vmap(vmap(self.function))(weights, masks)

    def energies(self, weights: Tensor, rows: Tensor | None = None) -> Tensor:
        silence = weights.new_zeros(self.width)
        curvature = jacrev(grad(self.function, argnums=1), argnums=1)
        return vmap(vmap(lambda own: curvature(own, silence).diagonal() / 2))(weights)


class _Matching(TorchFunctionMode):
    """Brings the tensors that a loss closes over to the run's precision and device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return function(*self._matched(arguments), **options or {})

    def _matched(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._matched, value))
        if isinstance(value, Tensor):
            return value.to(self._device, self._dtype if value.is_floating_point() else None)
        return value


def _resolve(reference: str) -> Any:
    if is_object(reference):
        return object_called(reference)
    file, _, name = reference.rpartition(":")
    if name not in (names := _executed((existing(file, "the model's file"),))):
        raise InputError(f"{file} does not define '{name}'. Check the name after the colon.")
    return names[name]


@until_changed
def _executed(files: tuple[Path]) -> dict[str, Any]:
    return runpy.run_path(str(files[0]))


@contextmanager
def _blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise ScenarioError(f"your code raised {type(error).__name__}: {error}", key) from error
