"""The Triton kernels that compute a replaced dropout's 1 + eta on the GPU, in one launch.

They give the values of `state.py`, and read the clock from the layer's state on the device. So the
host never waits, and a forward pass that is replayed from a CUDA graph still follows the noise.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropsde.nn.state import CLOCK_PURPOSE, FORGOTTEN, HALVINGS, NoiseParameters
from dropsde.noise.stream import Purpose

_BLOCK = 32
_CLOCK_PURPOSE, _START_PURPOSE = tl.constexpr(CLOCK_PURPOSE), tl.constexpr(int(Purpose.INIT))
_FORGOTTEN, _HALVINGS = tl.constexpr(FORGOTTEN), tl.constexpr(HALVINGS)
# The span that is left after the last halving.
_TICK = tl.constexpr(FORGOTTEN / 2**HALVINGS)


def fill_factors(factors: Tensor, state: Tensor, seed: int, parameters: NoiseParameters) -> None:
    """Fill `factors` (unit) for the noise of this seed, at the clock of a state without lead-in."""
    kernel = gaussian_kernel if parameters.gaussian else mask_kernel
    # Triton would round a float to 32 bits.
    (strength_bits,) = struct.unpack("q", struct.pack("d", parameters.strength))
    with torch.cuda.device_of(factors):
        kernel[triton.cdiv(len(factors), _BLOCK),](
            factors, state, seed, strength_bits, len(factors), _BLOCK, enable_fp_fusion=True
        )


@triton.jit(do_not_specialize=["seed", "strength_bits", "size"])
def gaussian_kernel(
    factors: tl.tensor,
    state: tl.tensor,
    seed: int,
    strength_bits: tl.tensor,
    size: int,
    block: tl.constexpr,
) -> None:
    """Lévy's construction as one sum, of a normal for each halving and for each end of the span.

    A halving's normal counts fully in the middle of its span, and falls like sinh to its ends.
    """
    units = tl.program_id(0) * block + tl.arange(0, block)
    clock = tl.load(state + 5).to(tl.float64, bitcast=True)
    span = (clock / _FORGOTTEN).to(tl.int64)
    ticks = ((clock - span.to(tl.float64) * _FORGOTTEN) / _TICK).to(tl.int64)

    # The rows are the halvings, then the span's start, then its end. The rest have no weight.
    rows = tl.arange(0, 64).to(tl.int64)
    is_halving, is_start, is_end = rows < _HALVINGS, rows == _HALVINGS, rows == _HALVINGS + 1
    level, one = tl.where(is_halving, rows, 0), tl.full((64,), 1, tl.int64)
    length = one << (-level + _HALVINGS)
    offset = ticks % length
    distance = tl.where(is_start, length - offset, offset)
    distance = tl.where(is_halving, tl.minimum(offset, length - offset), distance)
    reach = tl.where(is_halving, length // 2, length).to(tl.float64) * _TICK
    spread = tl.sqrt(2 * _sinh(reach) / (tl.exp(reach) + tl.exp(-reach)))
    weights = (
        _sinh(distance.to(tl.float64) * _TICK) / _sinh(reach) * tl.where(is_halving, spread, 1)
    )
    weights = tl.where(is_halving | is_start | is_end, weights, 0)

    node = tl.where(is_halving, (one << level) + ticks // length, 0)
    purpose = tl.where(is_start & (span == 0), _START_PURPOSE, _CLOCK_PURPOSE) + (node >> 32) * 256
    replica = span + is_end.to(tl.int64)
    even, odd = _words(seed, units[None, :], node[:, None], replica[:, None], purpose[:, None])
    radius = tl.sqrt(-2 * tl.log(((even & 2147483647).to(tl.float64) + 0.5) * 2.0**-31))
    angle = (odd.to(tl.float64) * 2.0**-31 - 1) * tl.full((), 3.141592653589793, tl.float64)
    normals = radius * tl.where(units[None, :] // 8 % 2 == 0, tl.cos(angle), tl.sin(angle))
    sigma = strength_bits.to(tl.int64).to(tl.float64, bitcast=True)
    eta = sigma * tl.sum(weights[:, None] * normals, 0)
    tl.store(factors + units, eta.to(factors.dtype.element_ty) + 1, units < size)


@triton.jit(do_not_specialize=["seed", "strength_bits", "size"])
def mask_kernel(
    factors: tl.tensor,
    state: tl.tensor,
    seed: int,
    strength_bits: tl.tensor,
    size: int,
    block: tl.constexpr,
) -> None:
    """Walk back through each unit's redraws until the last one before the clock."""
    units = tl.program_id(0) * block + tl.arange(0, block)
    clock = tl.load(state + 5).to(tl.float64, bitcast=True)
    number, time = tl.zeros((block,), tl.int64), tl.full((block,), 1, tl.float64)
    even, odd = _words(seed, units, number, number, number + _START_PURPOSE)
    levels = tl.where(units // 8 % 2 == 0, even, odd)
    span, searching = number + clock.to(tl.int64), units < size
    while tl.max(searching.to(tl.int32), 0) > 0:
        purpose = ((span >> 32) * 256 + _CLOCK_PURPOSE).to(tl.uint32)
        gap, level, _, _ = tl.philox(
            seed, units.to(tl.uint32), number.to(tl.uint32), span.to(tl.uint32), purpose
        )
        time += tl.log((gap.to(tl.float64) + 0.5) * 2.0**-32)
        is_last = searching & (time > 0) & (time <= clock - span.to(tl.float64))
        levels = tl.where(is_last, level.to(tl.int64), levels)
        span, number = tl.where(time > 0, span, span - 1), tl.where(time > 0, number + 1, 0)
        time = tl.where(time > 0, time, 1)
        searching = searching & ~is_last & (span >= 0)
    p = strength_bits.to(tl.int64).to(tl.float64, bitcast=True)
    eta = tl.where((levels.to(tl.float64) + 0.5) * 2.0**-32 < p, -1, p / (1 - p))
    tl.store(factors + units, eta.to(factors.dtype.element_ty) + 1, units < size)


@triton.jit
def _words(
    seed: int, units: tl.tensor, step: tl.tensor, replica: tl.tensor, purpose: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the two words, from 0 to 2^32, that `philox.py` pairs for each unit's normal."""
    zero = (units * step * 0).to(tl.uint32)
    counter = zero + (units // 32 * 8 + units % 8).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(
        seed,
        counter,
        zero + step.to(tl.uint32),
        zero + replica.to(tl.uint32),
        zero + purpose.to(tl.uint32),
    )
    is_first = units % 32 < 16
    return tl.where(is_first, w0, w2).to(tl.int64), tl.where(is_first, w1, w3).to(tl.int64)


@triton.jit
def _sinh(x: tl.tensor) -> tl.tensor:
    """Return sinh of x >= 0. For a small x, the exponentials would cancel."""
    return tl.where(x < 2.0**-10, x + x * x * x / 6, (tl.exp(x) - tl.exp(-x)) / 2)
