"""The objective of a user's module.

A path is defined by a plain torch loop: its own module's forward and backward pass. Stacking all
paths under `torch.vmap` is only a faster way to the same numbers. It is tried before the run and
checked after each snapshot, and the batch starts again without it if it ever differs.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dropsde.errors import Failure, ScenarioError
from dropsde.models.own.building import TRIAL_EXAMPLES
from dropsde.models.own.path import as_real, backward
from dropsde.models.own.pool import ModulePool
from dropsde.models.own.tracing import TracedStep
from dropsde.noise.stream import Purpose, Stream
from dropsde.objectives.base import build_objective
from dropsde.objectives.examples import ExampleObjective
from dropsde.objectives.model import Tensors
from dropsde.objectives.optional import RunsModules, ShortcutError
from dropsde.objectives.own_code import blamed_on, is_out_of_memory
from dropsde.objectives.pieces import Piece, Pieces
from dropsde.objectives.sites import Eta, Pass, Site, sites_of
from dropsde.scenario.timeline import Timeline

# On a CPU, a step that handles more numbers than this gains nothing from stacking.
_MOST_STACKED_VALUES = 2**20
# A shorter run would not win back the time that tracing takes.
_FEWEST_TRACED_STEPS = 200
_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-8}
Gradients = tuple[Tensor | None, ...]


class UserObjective(ExampleObjective, RunsModules):
    """The objective of a model whose `modules` are a `ModulePool`."""

    model: Any

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.modules: ModulePool = self.model.modules
        # The present step of training, if any, and whether what it does to a module lasts.
        self._step: int | None = None
        self._lasts = False
        # For each path of the present step, the tensors that have had no gradient so far.
        self._without_gradient: dict[tuple[int, ...], list[bool]] = {}
        # The checks of stacked steps that have passed, and how many more may fail in a row.
        self._checks, self._chances = 0, 0
        # The norm of the largest gradient that a check has seen.
        self._scale = 0.0

    @cached_property
    def sites(self) -> list[Site]:
        """The cell's noises at their places. Noise that the module would lose is refused."""
        sites = sites_of(self.cell, self.places)
        if self.modules.trial.checkpoints and any(site.place.role == "weights" for site in sites):
            problem = "activation checkpointing would recompute without the noise on the weights."
            raise ScenarioError(f"{problem} Switch it off.", self.modules.builder.key)
        return sites

    @contextmanager
    def at_step(self, step: int, is_repeat: bool) -> Iterator[None]:
        self._step, self._lasts = step, not is_repeat
        if not is_repeat:
            self._without_gradient = {}
        try:
            yield
        finally:
            self._step, self._lasts = None, False

    def skipped(self, weights: Tensor) -> Tensor | None:
        if not any(map(any, self._without_gradient.values())):
            return None
        skipped = torch.zeros((*weights.shape[:2], len(self.model.layout)), dtype=torch.bool)
        for paths, tensors in self._without_gradient.items():
            skipped[paths] = torch.tensor(tensors)
        return skipped.to(weights.device)

    def repeats_its_kernels(self, weights: Tensor) -> bool:
        """They do if they replay a trace, no check is due, and every tensor gets a gradient."""
        is_traced = self._stacks(weights) and self._traced_step and self._traced_step.is_traced
        return bool(is_traced) and not (self._chances or any(self._without_gradient[()]))

    def hidden_state(self) -> str:
        return self.modules.hidden_state()

    def frozen(self, replica: int) -> Tensors:
        return self.modules.frozen(replica)

    def constants(self) -> Tensors:
        return self.modules.untrained().constants

    @property
    def impurity(self) -> str:
        return self.modules.trial.impurity

    @property
    def obstacle_to_autograd(self) -> str:
        return self.modules.trial.obstacle_to_autograd

    @property
    def takes_lone_examples(self) -> bool:
        return self.modules.trial.takes_lone_examples

    @property
    def remark(self) -> str:
        trial, stacking_obstacle = self.modules.trial, self._stacking_obstacle
        way = (
            f"one at a time, because {stacking_obstacle}"
            if stacking_obstacle
            else "stacked, where a batch has several"
        )
        sentences = [f"its paths run {way}"]
        if count := sum(place.role == "dropout" for place in trial.places):
            sentences.append(f"the noise replaces its {count} dropout{'s' if count > 1 else ''}")
        if self.cell.criterion.classifies and trial.output_shape[-1] in trial.output_shape[:-1]:
            sentences.append("the last axis of its outputs is read as the classes")
        if trial.hidden_state:
            sentences.append(
                "no checkpoint can hold its state, so an interrupted path starts again"
            )
        return "; ".join(sentences)

    def evaluate(
        self,
        weights: Tensor,
        eta: Eta = (),
        rows: Tensor | None = None,
        buffers: Tensors | None = None,
    ) -> Tensors:
        """Measure the paths, and have the next stacked step checked against a plain one."""
        if self._stacks(weights):
            # A corner of a ReLU may set one step's two gradients apart, but hardly two in a row.
            self._chances = self._chances or 2
        return super().evaluate(weights, eta, rows, buffers)

    def needs_hidden_state(self, weights: Tensor, buffers: Tensors) -> Tensor | None:
        """Tell whether each path's outputs depend on state outside its weights and buffers.

        The result is (cell, replica), or None if no module has such state. A new module gets each
        path's weights and buffers, and its outputs are compared with those of the trained one.
        """
        if not self.modules.hidden_state():
            return None

        def measure(piece: Piece) -> Tensors:
            return {"outputs": self._forward(piece, Pass(self.sites, (), piece.paths, False))[0]}

        pieces = self._pieces(weights, (), self._trial_rows, buffers)
        trained, kept = pieces.mean(measure)["outputs"], self.modules.of_paths
        self.modules.of_paths = {}
        rebuilt, self.modules.of_paths = pieces.mean(measure)["outputs"], kept
        differs = ~torch.isclose(trained, rebuilt, 1e-4, 1e-6, True).flatten(2).all(-1)
        return differs | any(path.reshaped for path in kept.values())

    def _pieces(
        self,
        weights: Tensor,
        eta: Eta,
        rows: Tensor | None,
        buffers: Tensors | None = None,
        training: bool = False,
    ) -> Pieces:
        within = self._in_training_mode if training else self._undone
        pieces = super()._pieces(weights, eta, rows, buffers, training)
        return replace(pieces, within=within, frozen=self.frozen)

    def _examples_at_once(self, training: bool) -> int | None:
        return self.modules.examples_at_once(training, self.model.mixes_examples)

    def _in_training_mode(self, piece: Piece) -> AbstractContextManager[Piece]:
        """Return the context for a pass in training mode that is no step.

        A pure module runs on the piece's own tensors, so that autograd can reach them.
        """
        return self._undone(piece, training=True) if self.impurity else nullcontext(piece)

    @contextmanager
    def _undone(self, piece: Piece, training: bool = False) -> Iterator[Piece]:
        """Return a context in which a piece can be run without changing any module."""
        bound = piece.tensors if piece.paths else None
        with self.modules.entered(piece.paths, bound, training) as path:
            copies = (
                path.tensors()
                if bound
                else {name: tensor.clone() for name, tensor in piece.tensors.items()}
            )
            yield piece._replace(tensors=piece.tensors | copies)

    def _by_layer(self, piece: Piece, variance: Tensor | None) -> tuple[Tensor, ...]:
        """Return a piece's gradient for each tensor, and note the tensors that got none."""
        if piece.paths:
            gradients = self._plain_gradients(piece, variance, self._lasts)
        elif self._chances and self._lasts:
            gradients = self._checked_gradients(piece, variance)
        else:
            gradients = self._stacked_gradients(piece, variance)
        absent = [gradient is None for gradient in gradients]
        before = self._without_gradient.get(piece.paths, absent)
        self._without_gradient[piece.paths] = list(map(min, before, absent))
        return self._filled(piece, gradients)

    def _plain_gradients(self, piece: Piece, variance: Tensor | None, lasts: bool) -> Gradients:
        """Run one path's module forward and backward, as its author would."""
        entered = self.modules.entered(piece.paths, piece.tensors, step=self._step, lasts=lasts)
        with entered as path, torch.enable_grad():
            added = [name for name in self.model.layout if name not in path.trained]
            readout = {name: piece.tensors[name].detach().requires_grad_() for name in added}
            loss = self._training_loss(piece._replace(tensors=path.tensors() | readout), variance)
            with blamed_on(self.modules.builder.key), self.modules.repeating():
                backward(loss)
            leaves = [(path.trained | readout)[name] for name in self.model.layout]
            gradients = [leaf.grad for leaf in leaves]
            for leaf in leaves:
                leaf.grad = None
        return tuple(
            None if gradient is None else as_real(gradient.to_dense()) for gradient in gradients
        )

    def _stacked_gradients(self, piece: Piece, variance: Tensor | None) -> Gradients:
        """Return the gradients of all paths at once. In a long run, a step replays a trace."""
        if self._step is not None and self._traced_step:
            return self._traced_step(piece, variance)
        return self._by_autograd(piece, variance)

    def _by_autograd(self, piece: Piece, variance: Tensor | None) -> Gradients:
        """Return the gradients of all paths at once, without a trace."""
        leaves = {name: piece.tensors[name].detach().requires_grad_() for name in self.model.layout}
        with torch.enable_grad():
            total = self._training_loss(piece._replace(tensors=piece.tensors | leaves), variance)
            return torch.autograd.grad(total.sum(), list(leaves.values()), allow_unused=True)

    @cached_property
    def _traced_step(self) -> TracedStep | None:
        is_long = Timeline.of(self.cell, self.examples).steps >= _FEWEST_TRACED_STEPS
        return TracedStep(self._by_autograd) if is_long else None

    def _filled(self, piece: Piece, gradients: Gradients) -> tuple[Tensor, ...]:
        """Put zeros in place of the gradients that are missing."""
        return tuple(
            torch.zeros_like(piece.tensors[name]) if gradient is None else gradient
            for name, gradient in zip(self.model.layout, gradients, strict=True)
        )

    def _stacks(self, weights: Tensor) -> bool:
        return weights.shape[0] * weights.shape[1] > 1 and not self._stacking_obstacle

    @cached_property
    def _stacking_obstacle(self) -> str:
        """Why this objective's paths cannot be stacked, or "" if they can."""
        trial, shape = self.modules.trial, self.sample.shape
        examples = min(shape.train, self.cell.batch_size or shape.train)
        is_large = examples * trial.values_per_example + self.model.size > _MOST_STACKED_VALUES
        if not trial.stacking_obstacle and is_large and self.replicas.device.type == "cpu":
            return "a step is too large to gain from stacking"
        if not (trial.stacking_obstacle or trial.stacking_was_tried):
            pair: Any = build_objective(self.cell, [0, 1], str(self.replicas.device))
            trial.stacking_obstacle = pair._difference_of_replicas() or pair._try_stacking()
            trial.stacking_was_tried = True
        return trial.stacking_obstacle or self._difference_of_replicas()

    def _difference_of_replicas(self) -> str:
        """Name an attribute in which the replicas' modules differ, which one stacked module cannot
        hold.
        """
        modules = map(self.modules.untrained, range(len(self.replicas)))
        first, *others = (path.fingerprint(with_frozen=False) for path in dict.fromkeys(modules))
        names = (name for other in others for name in other if other[name] != first.get(name))
        return next((f"{name} differs between replicas" for name in names), "")

    @property
    def _trial_rows(self) -> Tensor:
        rows = torch.arange(TRIAL_EXAMPLES, device=self.replicas.device) % self.sample.shape.train
        return rows.expand(len(self.replicas), -1)

    @torch.no_grad()
    def _try_stacking(self) -> str:
        """Say why stacking fails, or return "" if it works.

        Stacked passes are compared with each path's own, away from the initial weights.
        """
        self._stacking_obstacle = ""
        weights = self.model.initial_weights()[None]
        nudge = Stream(self.cell.seed, Purpose.PROBE).normal(self.model.size)
        weights = weights + 0.1 * (weights.std(correction=0) + 0.1) * self.replicas.tensor(nudge)
        eta = [
            site.sampler([self.cell.noises[site.key].process], 1, self.replicas).draw()
            for site in self.sites
        ]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                piece = next(iter(self._pieces(weights, eta, self._trial_rows, training=True)))
                agree = [self._compare(piece, None, (0, replica))[1] for replica in (0, 1, 0)]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = Failure.of(error.__cause__ or error).summary.partition(". ")[0]
            return f"torch.vmap cannot run it ({cause[:100]})"
        return "" if all(agree) else "a stacked trial gave other numbers"

    def _checked_gradients(self, piece: Piece, variance: Tensor | None) -> Gradients:
        """Return a stacked step's gradients, after comparing one path's with its own module's.

        Each check takes another path. Two failures in a row raise `ShortcutError`.
        """
        cells, replicas = next(iter(piece.tensors.values())).shape[:2]
        paths = divmod(self._checks % (cells * replicas), replicas)
        gradients, agree = self._compare(piece, variance, paths)
        self._checks, self._chances = (
            (self._checks + 1, 0) if agree else (self._checks, self._chances - 1)
        )
        if not (agree or self._chances):
            self.modules.trial.stacking_obstacle = (
                "a stacked step gave other numbers during the run"
            )
            raise ShortcutError(self.modules.trial.stacking_obstacle)
        return gradients

    def _compare(
        self, piece: Piece, variance: Tensor | None, paths: tuple[int, int]
    ) -> tuple[Gradients, bool]:
        """Return all paths' stacked gradients, and whether the path (cell, replica) agrees alone.

        Its gradients are compared in training mode, and its outputs in eval mode.
        """
        position = paths[1] % len(piece.inputs)
        alone = piece._replace(
            paths=paths,
            tensors={name: tensor[paths] for name, tensor in piece.tensors.items()}
            | self.frozen(paths[1]),
            inputs=piece.inputs[position],
            targets=piece.targets[position],
            emphasis=None if piece.emphasis is None else piece.emphasis[position],
        )
        outputs = []
        for part in (piece, alone):
            with self._undone(part) as measured:
                visit = Pass(self.sites, part.eta, part.paths, training=False)
                outputs.append(self._forward(measured, visit)[0])
        expected = self._filled(alone, self._plain_gradients(alone, variance, lasts=False))
        gradients = self._stacked_gradients(piece, variance)
        stacked = torch.cat([part[paths].flatten() for part in self._filled(piece, gradients)])
        plain = torch.cat([part.flatten() for part in expected])
        # Near a minimum, a gradient is mostly rounding. So the largest so far sets the scale.
        self._scale = max(self._scale, float(plain.norm().nan_to_num(0, 0)))
        gaps = (stacked - plain).norm(), (outputs[0][paths] - outputs[1]).norm()
        scales = self._scale, outputs[1].norm()
        tolerance = _TOLERANCE[self.replicas.dtype]
        # A path that has diverged gives NaN, which counts as no difference.
        return gradients, not any(
            gap > tolerance * (scale + 1e-3) for gap, scale in zip(gaps, scales, strict=True)
        )
