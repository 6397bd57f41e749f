"""The noise as a torch layer, for any training loop."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from dropsde.errors import InputError, ScenarioError
from dropsde.noise.process import NoiseProcess
from dropsde.noise.stream import Replicas
from dropsde.scenario.explain import explained
from dropsde.scenario.noise import Noise


class NoiseLayer(nn.Module):
    """Multiplies its input by 1 + eta while training, as `nn.Dropout` does, with any of the noises.

        NoiseLayer("ou", gamma=0.1, sigma=0.5)
        NoiseLayer("telegraph", gamma=0.1, p=0.5, dim=1)

    Each call in training mode is one step, so `gamma` is per call. The units lie along `dim`.
    Correlated noise has one value per unit; fresh noise has one per entry, unless `per="batch"`.
    Without a `seed`, one is drawn from torch's generator at the first call, so copies differ.
    """

    eta: Tensor

    def __init__(
        self, kind: str, *, dim: int = -1, seed: int | None = None, **settings: Any
    ) -> None:
        super().__init__()
        with explained():
            self.noise = cast(Noise, Noise.read({"kind": kind, **settings}))
        for key in settings.keys() & self.noise.placement.keys() - {"per"}:
            raise ScenarioError("is a key of scenarios, which a layer does not take.", key)
        if self.noise.correlated and self.noise.per == "example":
            problem = "a layer's correlated noise has one value per unit. Use per='batch'."
            raise ScenarioError(problem, "per")
        self.dim = dim
        self.seed = None if seed is None else seed % 2**63
        self.step = 0
        # Its length is known at the first call, so it is saved with the extra state.
        self.register_buffer("eta", torch.empty(0), persistent=False)

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training or not inputs.numel():
            return inputs
        if self.seed is None:
            self.seed = int(torch.randint(2**62, ()))
        per_entry = not self.noise.correlated and self.noise.per != "batch"
        width = inputs.numel() if per_entry else inputs.shape[self.dim]
        # Half precision would round slow noise to a standstill.
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        replica = Replicas(self.seed, [0], dtype, inputs.device)
        process = NoiseProcess([self.noise], 1, replica, width)
        # Activation checkpointing calls again during the backward pass, and needs the same mask.
        repeats = torch._C._current_graph_task_id() != -1 and self.step > 0
        if repeats:
            eta = self.eta if self.noise.correlated else process.draw(self.step - 1)
        elif self.noise.correlated and self.step:
            if len(self.eta) != width:
                raise InputError(
                    f"This layer follows {len(self.eta)} units, not {width}. Use a layer for each "
                    "place."
                )
            eta = self.eta.to(inputs.device, dtype, copy=True).view(1, 1, 1, -1)
            process.block(eta, self.step - 1, 1)
        else:
            eta = process.draw(self.step)
        self.step += not repeats
        if self.noise.correlated:
            self.eta = eta.flatten()
        shape = [width if axis == self.dim % inputs.dim() else 1 for axis in range(inputs.dim())]
        return inputs * (1 + eta).view(inputs.shape if per_entry else shape).to(inputs.dtype)

    def get_extra_state(self) -> dict[str, Any]:
        return {"seed": self.seed, "step": self.step, "eta": self.eta.clone()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.seed, self.step, self.eta = (
            state["seed"],
            state["step"],
            state["eta"].to(self.eta.device),
        )

    def extra_repr(self) -> str:
        return ", ".join(
            f"{key}={value!r}"
            for key, value in self.noise.model_dump(exclude_defaults=True).items()
        )
