"""The Philox4x32-10 generator (Salmon, Moraes, Dror and Shaw, 2011), on the CPU and any device.

It has no state: a counter and a key give four random 32-bit words. The counter holds the position
within a draw, the step, the replica and the purpose; the key is the seed. Eight counters make a
group of 32 numbers, word by word, so that each word fills one vector.
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from dropsde.simd.kernel import inline
from dropsde.simd.polynomial import polynomial
from dropsde.simd.vector import LANES, convert, load, sqrt, store, where

GROUP = 4 * LANES
_WORD = 0xFFFFFFFF
_HALF = 2**31
_LANE_NUMBERS = np.arange(LANES, dtype=np.int64)

_cos_pi_root = polynomial(lambda square: np.cos(np.pi * np.sqrt(square)), 0, 1)
_sin_pi_root_over_root = polynomial(lambda square: np.pi * np.sinc(np.sqrt(square)), 0, 1)
_log_over_shortfall = polynomial(lambda x: np.log1p(x - 1) / (1 - x), 0.5, 1)


@register_jitable
def in_groups(count: int) -> int:
    """Round `count` up to whole groups."""
    return (count + GROUP - 1) // GROUP * GROUP


@register_jitable(forceinline=True)
def philox(first: Any, second: Any, third: Any, fourth: Any, seed: int) -> tuple[Any, ...]:
    """Return the four random words that belong to a counter of four words, and to a seed.

    Each word is held in 64 bits, in an integer, a tensor or a vector.
    """
    # LLVM unrolls five rounds and not ten, and can then prepare their keys once for many counters.
    state = first, second, third, fourth, seed & _WORD, seed >> 32
    first, second, third, fourth, _, _ = _five_rounds(*_five_rounds(*state))
    return first & _WORD, second & _WORD, third & _WORD, fourth & _WORD


@register_jitable(forceinline=True)
def _five_rounds(
    first: Any, second: Any, third: Any, fourth: Any, low_key: int, high_key: int
) -> tuple[Any, ...]:
    """Return the four words and the two halves of the key, five rounds later."""
    for _ in range(5):
        left, right = (first & _WORD) * 0xD2511F53, (third & _WORD) * 0xCD9E8D57
        first, second = (right >> 32) ^ (second ^ low_key), right
        third, fourth = (left >> 32) ^ (fourth ^ high_key), left
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return first, second, third, fourth, low_key, high_key


@register_jitable(forceinline=True)
def _words(counters: Any, seed: int, purpose: int, replica: Any, step: Any) -> tuple[Any, ...]:
    """Return integers that are uniform on [-2^31, 2^31), which any processor converts fast."""
    zero = counters * 0
    first, second, third, fourth = philox(
        counters, zero + (step & _WORD), zero + replica, zero + ((step >> 32) * 256 + purpose), seed
    )
    return first - _HALF, second - _HALF, third - _HALF, fourth - _HALF


@inline
def fill_words(
    out: np.ndarray, seed: int, purpose: int, replica: int, step: int, first: int
) -> None:
    """Fill int32 `out`, a whole number of groups, with the draw's words from position `first`."""
    for start in range(0, out.size, GROUP):
        counters = load(_LANE_NUMBERS, 0) + (first + start) // 4
        words = _words(counters, seed, purpose, replica, step)
        for word in range(4):
            store(out, start + word * LANES, convert(out, words[word]))


@inline
def fill_first_lanes(out: np.ndarray, seed: int, purpose: int, replica: int, step: int) -> None:
    """Fill `out`, a whole number of groups, with only the first lane of each of a draw's vectors.

    That is all that masks of a single value use, and an eighth of the work. Within each group of
    `out`, the word of the draw's vector 4 a + b is lane a of vector b. So `words_to_normals` pairs
    the same words as it does in the whole draw.
    """
    for start in range(0, out.size, GROUP):
        counters = (load(_LANE_NUMBERS, 0) + start // 4) * LANES
        words = _words(counters, seed, purpose, replica, step)
        for word in range(4):
            store(out, start + word * LANES, convert(out, words[word]))


@inline
def words_to_normals(words: np.ndarray, out: np.ndarray) -> None:
    """Turn each two vectors of words into two of normals, by the Box-Muller transform."""
    for start in range(0, words.size, 2 * LANES):
        # The sign is dropped, so that float32 keeps its precision far out in the tail.
        uniform = (convert(out, load(words, start) & (_HALF - 1)) + 0.5) * 2.0**-31
        radius = sqrt(-2 * _log(uniform))
        turn = convert(out, load(words, start + LANES)) * 2.0**-31
        store(out, start, radius * _cos_pi_root(turn * turn))
        store(out, start + LANES, radius * turn * _sin_pi_root_over_root(turn * turn))


@inline
def _log(x: Any) -> Any:
    """Return the logarithm on [2^-32, 1], by doubling into [1/2, 1]."""
    doublings = x * 0
    for bits in (16, 8, 4, 2, 1):
        small = x < 1 / (1 << bits)
        x = where(small, x * (1 << bits), x)
        doublings = where(small, doublings + bits, doublings)
    return (1 - x) * _log_over_shortfall(x) - doublings * math.log(2)


def tensor_words(seed: int, purpose: int, replicas: Tensor, steps: Tensor, size: int) -> Tensor:
    """Return the words of `fill_words` on the tensors' device: (replica, step, whole groups)."""
    counters = torch.arange(in_groups(size) // 4, device=steps.device).view(-1, LANES)
    counters = counters.expand(len(replicas), len(steps), -1, -1)
    words = _words(counters, seed, purpose, replicas.view(-1, 1, 1, 1), steps.view(-1, 1, 1))
    return torch.stack(words, dim=-2).flatten(2)


def tensor_normals(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the same normals as `words_to_normals`, up to rounding."""
    for_radius, for_angle = words.unflatten(-1, (-1, 2, LANES)).unbind(-2)
    uniform = ((for_radius & (_HALF - 1)).to(dtype) + 0.5) * 2.0**-31
    radius = (-2 * uniform.log()).sqrt()
    angle = for_angle.to(dtype) * (math.pi * 2.0**-31)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=-2).flatten(-3)
