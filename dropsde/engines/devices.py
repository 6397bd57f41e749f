"""Trying a GPU before trusting it, and setting torch's flags for a run on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from rich.filesize import decimal
from torch import Tensor
from torch.nn.functional import conv2d

from dropsde.errors import Failure
from dropsde.noise.sampler import COMPILED_PROCESSES, NoiseSampler
from dropsde.noise.stream import Replicas
from dropsde.runtime.threads import SharedSetting
from dropsde.scenario import Cell

# Room for the blocks of noise and the libraries' workspaces, whatever the model.
LEAST_FREE_BYTES = 2**29
_TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}


def trial(subject: str, compute: Callable[[], Tensor], expected: Tensor) -> str | None:
    """Say how a computation on a GPU fails or differs from the CPU's, or return None."""
    try:
        computed = compute().cpu()
    except Exception as error:  # A card that the build omits, an old driver, a missing compiler.
        return f"{subject} failed ({Failure.of(error).summary})"
    difference = float((computed - expected).norm() / expected.norm())
    if difference <= _TOLERANCE[expected.dtype]:
        return None
    return f"{subject} differs from the CPU by {difference:.1e}"


@cache
def fault_of(device: str) -> str | None:
    """Say why a GPU cannot be used, or return None if it can.

    torch also lists cards that it has no code for, and cards that are full.
    """
    with tf32_allowed(False, device):
        fault = trial("a trial on the GPU", lambda: _arithmetic(device), _arithmetic("cpu"))
    if not fault and (free := free_bytes(device)) < LEAST_FREE_BYTES:
        return f"the GPU has only {decimal(free)} of free memory"
    return fault


def free_bytes(device: str) -> int:
    """Return a GPU's free memory, with what torch keeps in its cache but does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def forget_trials() -> None:
    """Try each GPU afresh, since a card that was full may be free by now."""
    fault_of.cache_clear()


def noise_kernel(device: str) -> Callable[..., None] | None:
    """Return the kernel that draws a block of noise in one launch, where it can be trusted."""
    if torch.device(device).type != "cuda" or noise_kernel_fault(device):
        return None
    from dropsde.noise.triton_paths import fill_paths

    return fill_paths


@cache
def noise_kernel_fault(device: str) -> str | None:
    """Say why Triton's noise kernel cannot be used on a device, or return None if it can."""
    if not find_spec("triton"):
        return "Triton is not installed"

    def by_kernel() -> Tensor:
        from dropsde.noise.triton_paths import fill_paths

        return _noise(device, fill_paths)

    return trial("the noise kernel", by_kernel, _noise("cpu", None))


@contextmanager
def settings_for(cell: Cell) -> Iterator[None]:
    """Return a context with torch's settings for running a cell on its device."""
    with ExitStack() as stack:
        stack.enter_context(tf32_allowed(cell.tf32, cell.device, bool(cell.code)))
        if cell.device != "cpu" and find_spec("triton") and noise_kernel_fault(cell.device):
            with suppress(ImportError):  # An older torch has neither such kernels nor the switch.
                stack.enter_context(_without_torchs_triton_kernels())
        yield


@SharedSetting
def _without_torchs_triton_kernels() -> AbstractContextManager:
    """Keep torch from handing its own operations to Triton, which may lack a C compiler."""
    return import_module("torch.backends.python_native").triton.disabled()


def tf32_allowed(
    allowed: bool, device: str = "cuda", with_older_flags: bool = False
) -> AbstractContextManager:
    """Return a context in which a GPU rounds products to ten bits only if `allowed`.

    Without it, torch allows that for convolutions. A user's code may read torch's older flags,
    which raise unless they agree. They are set only on request, because afterwards the flags of
    cuDNN's operations no longer follow their common default.
    """
    if device == "cpu":
        return nullcontext()
    return _products_in("tf32" if allowed else "ieee", with_older_flags)


@SharedSetting
@contextmanager
def _products_in(precision: str, with_older_flags: bool) -> Iterator[None]:
    """Set all of torch's flags for the precision of float32 products, and restore them after."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        if with_older_flags:
            _set_older_flags(precision == "tf32", undo)
        # The first flag is the default of the others, which stop following it once they are set.
        for flag in (cudnn, torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            if flag.fp32_precision != precision:
                undo.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
                flag.fp32_precision = precision
        yield


def _set_older_flags(allowed: bool, undo: ExitStack) -> None:
    """Set `allow_tf32` for cuDNN and for products. Each also sets some of the newer flags."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    for flag in (cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul):
        undo.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
    # A flag that cannot be read has been left at its default, while a newer one was set.
    for_cudnn, for_products = True, "highest"
    with suppress(RuntimeError):
        for_cudnn = cudnn.allow_tf32
    with suppress(RuntimeError):
        for_products = torch.get_float32_matmul_precision()
    undo.callback(setattr, cudnn, "allow_tf32", for_cudnn)
    undo.callback(torch.set_float32_matmul_precision, for_products)
    cudnn.allow_tf32 = matmul.allow_tf32 = allowed


def _arithmetic(device: str) -> Tensor:
    """Use torch's own kernels, cuBLAS and cuDNN, each of which may lack code for a card."""
    values = torch.arange(64, dtype=torch.float32, device=device).view(8, 8).sin()
    return conv2d((values @ values.T)[None, None], values[None, None, :3, :3])


def _noise(device: str, kernel: Callable[..., None] | None) -> Tensor:
    """Return a first draw and a few steps of each compiled process."""
    replicas, paths = Replicas(2**40 + 1, [0, 3], torch.float32, torch.device(device)), []
    for process_type in COMPILED_PROCESSES:
        sampler = NoiseSampler([process_type(0.25, decay_rate=0.5)], 1.0, replicas, width=40)
        sampler.device_kernel = kernel
        paths.append(sampler.block(sampler.draw(), 0, 3))
    return torch.stack(paths)
