"""One noise path seen at two step sizes, to tell solver error from chance."""

from torch import Tensor

from dropsde.noise.process import NoiseProcess


class EverySecondValue:
    """Correlated noise at twice the step of `fine`. It is exact in law."""

    correlated = True

    def __init__(self, fine: NoiseProcess) -> None:
        self._fine = fine
        self.start = fine.start

    def block(self, eta: Tensor, step: int, count: int, examples: int = 1) -> tuple[Tensor, Tensor]:
        path, after = self._fine.block(eta, 2 * step, 2 * count)
        return path[:, :, ::2].contiguous(), after


class HeldTwice:
    """Fresh noise at half the step of `coarse`, with each value held over both halves."""

    correlated = False

    def __init__(self, coarse: NoiseProcess) -> None:
        self._coarse = coarse
        self.start = coarse.start

    def block(self, eta: Tensor, step: int, count: int, examples: int = 1) -> tuple[Tensor, Tensor]:
        path, _ = self._coarse.block(eta, step // 2, (step % 2 + count) // 2 + 1, examples)
        held = path.repeat_interleave(2, dim=2)[:, :, step % 2 :]
        return held[:, :, :count].contiguous(), held[:, :, count, 0, : eta.shape[-1]]
