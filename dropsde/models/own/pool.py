"""The torch modules of a batch of paths, and one forward pass through them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from dropsde.errors import ScenarioError
from dropsde.models.own.building import Builder, seeded
from dropsde.models.own.dropouts import (
    DropoutsOff,
    NoisyDropouts,
    calling_dropouts,
    noise_at_outputs,
    submodules_of,
)
from dropsde.models.own.path import PathModule, as_complex, as_real
from dropsde.models.own.trial import Trial, TrialRunner
from dropsde.noise.philox import philox
from dropsde.noise.stream import Purpose
from dropsde.objectives.model import Tensors
from dropsde.objectives.own_code import blamed_on
from dropsde.objectives.sites import Pass
from dropsde.runtime.torch_settings import plain_attention

# How many numbers a pass may make for each path: in training, in measuring one path, and in
# measuring stacked paths, which come many at once.
_VALUES_IN_A_STEP, _VALUES_ALONE, _VALUES_STACKED = 2**25, 2**22, 2**16


class ModulePool:
    """Builds and keeps a module for each path of a batch, from that path's first step on.

    Each replica also has a module that is never trained. It gives the initial tensors, and it runs
    the passes that belong to no path: those of stacked paths, of the analyses and of the theories.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder, self._replicas = builder, builder.replicas
        self._untrained: dict[int, PathModule] = {}
        self.of_paths: dict[tuple[int, ...], PathModule] = {}
        self._entered: PathModule | None = None
        self._training_layers: list[nn.Module] = []
        # The context in which activation checkpointing may repeat parts of the last pass.
        self.repeating: Callable[[], AbstractContextManager[Any]] = nullcontext

    @cached_property
    def trial(self) -> Trial:
        """What a trial shows about the module. It is made once for all jobs of a run."""
        trial_results = self.builder.trial_results
        if "trial" not in trial_results:
            trial_results["trial"] = TrialRunner(self.builder).trial()
        return trial_results["trial"]

    def untrained(self, position: int = 0) -> PathModule:
        """Return the module that is never trained, of the replica at that position."""
        position = 0 if isinstance(self.builder.source, nn.Module) else position
        if position not in self._untrained:
            self._untrained[position] = path = self._new(position)
            if _shapes_of(path) != _shapes_of(self.untrained()):
                problem = "builds modules of different shapes. Make it always build the same one."
                raise ScenarioError(problem, self.builder.key)
        return self._untrained[position]

    def initial(self, names: Iterable[str]) -> Tensors:
        """Return the initial values of some tensors, each as (replica, ...)."""
        tensors = [self.untrained(position).tensors() for position in range(len(self._replicas))]
        return {
            name: torch.stack([of_replica[name].detach() for of_replica in tensors])
            for name in names
        }

    def frozen(self, position: int) -> Tensors:
        """Return the tensors that are not trained, for the replica at that position."""
        return {name: as_real(tensor) for name, tensor in self.untrained(position).frozen.items()}

    def rebuilt(self, tensors: Tensors) -> nn.Module:
        """Return the first replica's module as its author wrote it, with these tensors."""
        module, prefix = self.builder.build(self._replicas.numbers[0]), self.untrained().prefix
        if self.builder.is_whole:
            module.train()  # The tensors are those of training mode.
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if (values := tensors.get(prefix + name)) is not None:
                tensor.detach().copy_(as_complex(values) if tensor.is_complex() else values)
        return module

    def hidden_state(self) -> str:
        """Name an attribute that training has changed and that no checkpoint holds, or return "" if
        none.
        """
        changes = (name for path in self.of_paths.values() for name in path.changes())
        return next((name for name in changes if name not in self.trial.scratch), "")

    def examples_at_once(self, training: bool, may_mix: bool) -> int | None:
        """Return how many examples one pass takes, or None if a batch must not be cut."""
        trial, values = self.trial, self.trial.values_per_example
        if training:
            return None if may_mix or trial.impurity else max(1, _VALUES_IN_A_STEP // values)
        if trial.mixes_in_eval_mode:
            return None
        alone = min(2048, max(1, _VALUES_ALONE // values))
        return alone if trial.stacking_obstacle else min(alone, max(32, _VALUES_STACKED // values))

    @contextmanager
    def entered(
        self,
        paths: tuple[int, ...],
        tensors: Tensors | None,
        training: bool = True,
        step: int | None = None,
        lasts: bool = False,
    ) -> Iterator[PathModule]:
        """Return a context in which passes use the module of the path (cell, replica) on `tensors`.

        What they do to the module is undone afterwards, unless it `lasts`. The random numbers that
        they draw are a function of the seed, the replica and the `step`.
        """
        position = paths[1] if paths else 0
        if lasts and paths not in self.of_paths:
            self.of_paths[paths] = self._new(position)
        path = self.of_paths.get(paths) or self.untrained(position)
        self._training_layers = (
            [] if training else [layer for layer in path.module.modules() if layer.training]
        )
        counter = 0 if step is None else step + 1
        address = counter, counter >> 32, self._replicas.numbers[position], int(Purpose.MODULE)
        bound = path.stepping(tensors or {}) if lasts else path.trying(tensors, training)
        with seeded(philox(*address, self._replicas.seed)[0], self._replicas.device), bound:
            self._entered = path
            try:
                yield path
            finally:
                self._entered, self.repeating = None, nullcontext

    def outputs(self, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Run the module for the path that `visit` names, or for all at once if it names none."""
        path = self._entered or self.untrained(visit.paths[1] if visit.paths else 0)
        with blamed_on(self.builder.key):
            if visit.paths:
                return self._pass(path, tensors, inputs, visit)
            return self._stacked_pass(path, tensors, inputs, visit)

    def _pass(self, path: PathModule, tensors: Tensors, inputs: Tensor, visit: Pass) -> Tensor:
        """Run one path's module on inputs (example, ...), with the noise of `visit`."""
        trial, dropouts = self.trial, DropoutsOff()
        at_dropouts = not visit.noise.keys().isdisjoint(trial.masks)
        if at_dropouts or trial.checkpoints:
            dropouts = NoisyDropouts(
                path.module, trial.masks, visit, len(inputs), trial.checkpoints
            )
        dropouts.is_stacked = not visit.paths
        elsewhere = visit.noise.keys() - trial.masks.keys()
        submodules = submodules_of(path.module, path.prefix) if elsewhere else {}

        @contextmanager
        def disturbed() -> Iterator[None]:
            with noise_at_outputs(submodules, visit) if submodules else nullcontext(), dropouts:
                yield

        forced = at_dropouts and trial.skips_dropouts and not visit.training
        with calling_dropouts(self._training_layers) if forced else nullcontext(), disturbed():
            outputs = self.builder.call(partial(path.run, tensors), inputs)
        if isinstance(dropouts, NoisyDropouts) and trial.checkpoints:
            dropouts.is_repeating, self.repeating = True, disturbed
        return outputs

    def _stacked_pass(
        self, path: PathModule, tensors: Tensors, inputs: Tensor, visit: Pass
    ) -> Tensor:
        """Map one path's pass over all paths. The outputs are (cell, replica, example, ...)."""
        shape = next(iter(tensors.values())).shape[:2]

        def by_path(tensor: Tensor, axes: int | None = None) -> Tensor:
            inner = tensor.shape[2:] if axes is None else tensor.shape[tensor.dim() - axes :]
            return tensor.expand(*shape, *inner).flatten(0, 1)

        def of_one(tensors: Tensors, inputs: Tensor, eta: list[Tensor]) -> Tensor:
            one = Pass(sites, eta, (), visit.training)
            return self._pass(path, tensors, inputs, one)

        inside = {place.name for place in self.trial.places}
        noise = [pair for place, pairs in visit.noise.items() if place in inside for pair in pairs]
        # The sites without eta go last, where a pass expects none.
        sites = [site for site, eta in sorted(noise, key=lambda pair: pair[1] is None)]
        flat = {name: by_path(tensor) for name, tensor in (tensors | self._varying_frozen).items()}
        inputs = by_path(inputs, 1 + len(self.builder.sample.shape.inputs))
        # torch has no stacked form of its fast kernels for attention.
        with plain_attention():
            outputs = torch.vmap(of_one)(
                flat, inputs, [by_path(eta) for _, eta in noise if eta is not None]
            )
        return outputs.unflatten(0, shape)

    @cached_property
    def _varying_frozen(self) -> Tensors:
        """The frozen tensors that differ between the replicas, each as (1, replica, ...)."""
        first, *others = map(self.frozen, range(len(self._replicas)))
        names = [
            key for key in first if not all(torch.equal(first[key], other[key]) for other in others)
        ]
        return {name: tensor[None] for name, tensor in self.initial(names).items()}

    def _new(self, position: int) -> PathModule:
        """Build a module for the replica at that position."""
        return PathModule(self.builder, self._replicas.numbers[position])


def _shapes_of(path: PathModule) -> list[tuple[str, torch.Size, bool]]:
    return [(name, tensor.shape, tensor.requires_grad) for name, tensor in path.tensors().items()]
