"""The Triton kernel that draws paths of Gaussian noise and of masks, a block in one launch.

It has the same words, normals and steps as `cpu_paths`.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dropsde.runtime.transfers import on_device

_BLOCK = 128


def fill_paths(
    path: Tensor,
    gaussian: bool,
    correlated: bool,
    table: np.ndarray,
    seed: int,
    purpose: int,
    replicas: np.ndarray,
    step: int,
) -> None:
    """Fill `path` (cell, replica, step, value) from `table` (step or 1, coefficient, cell).

    A correlated path continues from its first entry.
    """
    cells, count, steps, size = path.shape
    # In a tensor, so that Triton compiles once whatever their values.
    address = on_device(np.array([seed, purpose, *replicas]), path.device).contiguous()
    coefficients = on_device(table.transpose(2, 0, 1), path.device).contiguous()
    # A grid of one axis, since the others hold only 65,535 programs and a mask may need more.
    launch = fill_kernel[cells * count * triton.cdiv(size, _BLOCK),]
    sizes, flags = (step, count, steps, len(table), size), (gaussian, correlated, table.shape[1])
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device_of(path):
        launch(path, coefficients, address, *sizes, *flags, _BLOCK, enable_fp_fusion=True)


@triton.jit(do_not_specialize=["start", "replicas", "steps", "tables", "size"])
def fill_kernel(
    path: tl.tensor,
    coefficients: tl.tensor,
    address: tl.tensor,
    start: int,
    replicas: int,
    steps: int,
    tables: int,
    size: int,
    gaussian: tl.constexpr,
    correlated: tl.constexpr,
    columns: tl.constexpr,  # the coefficients of a step: 3, or 5 for a mask with a schedule
    block: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), (size + block - 1) // block
    path_number, units = program // blocks, program % blocks * block + tl.arange(0, block)
    dtype: tl.constexpr = path.dtype.element_ty
    out, live = path + path_number * steps * size + units, units < size
    seed, purpose = tl.load(address), tl.load(address + 1)
    counter, word = (units // 32 * 8 + units % 8).to(tl.uint32), units // 8 % 4
    zero = counter * 0
    replica = zero + tl.load(address + 2 + path_number % replicas).to(tl.uint32)
    pi = tl.full((), 3.141592653589793, dtype)

    eta, step = tl.zeros((block,), dtype), tl.zeros((), tl.int64)
    if correlated:
        eta, step = tl.load(out, live, 0), step + 1
    while step < steps:
        number = path_number // replicas * tables + tl.minimum(step, tables - 1)
        row = coefficients + columns * number
        first, second, kept = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(dtype)
        now = start + step
        high = (now >> 32) * 256 + purpose
        w0, w1, w2, w3 = tl.philox(
            seed, counter, zero + now.to(tl.uint32), replica, zero + high.to(tl.uint32)
        )
        even = tl.where(word < 2, w0, w2).to(tl.int64) - 2147483648
        odd = tl.where(word < 2, w1, w3).to(tl.int64) - 2147483648
        if not correlated:
            eta = tl.zeros((block,), dtype)
        if gaussian:
            radius = tl.sqrt(-2 * tl.log(((even & 2147483647).to(dtype) + 0.5) * 2.0**-31))
            angle = odd.to(dtype) * 2.0**-31 * pi
            normal = radius * tl.where(word % 2 == 0, tl.cos(angle), tl.sin(angle))
            eta = eta + (second.to(dtype) * normal - first.to(dtype) * eta)
        else:
            drawn = tl.where(word % 2 == 0, even, odd)
            if correlated and columns > 3:
                set_above, set_to = tl.load(row + 3).to(tl.int64), tl.load(row + 4).to(dtype)
                eta = tl.where(drawn > set_above, set_to, tl.where(eta < 0, -1, kept)).to(dtype)
            redrawn = tl.where(drawn < first.to(tl.int64), -1, kept).to(dtype)
            eta = tl.where(drawn < second.to(tl.int64), redrawn, eta)
        tl.store(out + step * size, eta, live)
        step += 1
