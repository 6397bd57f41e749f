"""The engine that lets `torchsde.sdeint` integrate the weights and their OU noise together."""

from types import SimpleNamespace
from typing import Any

import torch
import torchsde
from torch import Tensor
from torch.nn.functional import pad

from dropsde.engines.base import Engine
from dropsde.engines.batch import Batch, State
from dropsde.engines.sde import DropoutSDE, joined
from dropsde.objectives.base import build_objective
from dropsde.objectives.optional import impurity_of
from dropsde.scenario import Cell, support


class TorchsdeEngine(Engine):
    """Takes Euler-Maruyama steps with the step index as time, on the project's own random stream.

    The drift (rho - 1) eta and the scale sigma sqrt(1 - rho^2) make that step the exact OU
    transition at any gamma * dt. Whole-number times also keep rounding from adding a step, stalling
    the clock, or placing an output between two steps.
    """

    implements = (
        support.ANY_PROBLEM,
        support.ANY_PLACE,
        support.PLAIN_STEPS,
        "noise.per=batch criterion.* dynamics.weight_decay",
    )
    integrates_noise = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        tensor = batch.replicas.tensor
        leak, kick, _ = tensor(batch.samplers[0].step_table)
        sde = DropoutSDE(batch, tensor(batch.speeds * batch.timeline.dt), leak, kick)
        self._split = sde.split
        # As diagonal noise. An additive `g` would hold parameters x units values, and torchsde
        # probes a `g_prod` with a draw from torch's global generator, which other threads share.
        diagonal = sde.diagonal()
        self._sde = SimpleNamespace(
            noise_type="diagonal", sde_type=sde.sde_type, f=sde.f, g=lambda t, y: diagonal
        )

    @classmethod
    def declines(cls, cell: Cell) -> str | None:
        if cell.uses_heun or not cell.is_ou_flow:
            return "it integrates only Euler flow under OU noise"
        if objection := super().declines(cell):
            return objection
        objective = build_objective(cell, [0])
        if any(site.per_example for site in objective.sites):
            return "it does not implement noise for each example (noise.per)"
        if impurity := impurity_of(objective):
            return impurity
        return (
            "it cannot update buffers, such as batch norm's"
            if objective.model.initial_buffers()
            else None
        )

    @torch.no_grad()
    def advance_block(self, state: State, count: int) -> None:
        batch, start = self.batch, joined(state)
        normals = torch.cat(
            [sampler.normals(state.step + 1, count) for sampler in batch.samplers], -1
        )
        # On the CPU, or every comparison of times would wait for the device.
        times = torch.tensor([0, count], dtype=torch.float64)
        brownian = _StreamIncrements(normals, batch.shape[0], batch.model.size)
        end = torchsde.sdeint(self._sde, start, times, brownian, method="euler", dt=1.0)[-1]
        weights, eta = self._split(end.unflatten(0, batch.shape))
        parts = eta[:, :, None].split([sampler.width for sampler in batch.samplers], dim=-1)
        for tensor, new in zip(
            [state.weights, *state.eta.values()], [weights, *parts], strict=True
        ):
            tensor.copy_(new)
        state.step += count


class _StreamIncrements(torchsde.BaseBrownian):
    """A Brownian motion whose increments over unit times are `normals` (replica, step, unit).

    torchsde's own Brownian path changes with the horizon and the batch, and overflows the stack on
    long runs.
    """

    levy_area_approximation = "none"

    def __init__(self, normals: Tensor, cells: int, parameters: int) -> None:
        self._normals = normals
        self._cells, self._parameters = cells, parameters

    def __call__(self, ta: Tensor, tb: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        return pad(self._normals[:, int(ta)], (self._parameters, 0)).repeat(self._cells, 1)

    def __repr__(self) -> str:
        return f"_StreamIncrements(shape={self.shape})"

    @property
    def shape(self) -> tuple[int, int]:
        replicas, _, width = self._normals.shape
        return self._cells * replicas, self._parameters + width

    @property
    def dtype(self) -> torch.dtype:
        return self._normals.dtype

    @property
    def device(self) -> torch.device:
        return self._normals.device
