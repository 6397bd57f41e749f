"""One noise path seen at two step sizes, to tell solver error from chance."""

from typing import Any

from torch import Tensor

from dropsde.noise.process import NoiseProcess


class _Resampled:
    def __init__(self, process: NoiseProcess) -> None:
        self._process = process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)


class EverySecondValue(_Resampled):
    """Correlated noise at twice the step of the given process. It is exact in law."""

    def block(self, eta: Tensor, step: int, count: int, masks: int | None = None) -> Tensor:
        return self._process.block(eta, 2 * step, 2 * count, masks)[:, :, ::2].contiguous()


class HeldTwice(_Resampled):
    """Fresh noise at half the step of the given process, with each value held over both halves."""

    def block(self, eta: None, step: int, count: int, masks: int | None = None) -> Tensor:
        path = self._process.block(eta, step // 2, (step % 2 + count + 1) // 2, masks)
        return path.repeat_interleave(2, dim=2)[:, :, step % 2 :][:, :, :count].contiguous()
