"""Change torch's global state for a while, in ways that are safe beside runs in other threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dropsde.runtime.threads import SharedSetting

_GENERATOR = threading.RLock()


@SharedSetting
def plain_attention() -> AbstractContextManager:
    """Compute attention by its formula, since the fast kernels have no second derivative."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def borrowed_generator(devices: Sequence[torch.device] = ()) -> Iterator[None]:
    """Let one run at a time draw from torch's generators, and then put them back as they were."""
    with _GENERATOR, torch.random.fork_rng(devices):
        yield


@contextmanager
def usual_settings() -> Iterator[None]:
    """Within this, torch computes as in a fresh process, whatever the caller has switched on."""
    with ExitStack() as stack:
        stack.enter_context(_usual_global_settings())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        # A default device slows every call of torch, so it is set only to undo another.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@SharedSetting
@contextmanager
def _usual_global_settings() -> Iterator[None]:
    """Set float32 as the default type, and forbid the CPU to round products to fewer bits."""
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        mkldnn: Any = torch.backends.mkldnn
        for flag in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
            if flag.fp32_precision not in ("none", "ieee"):
                undo.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
                flag.fp32_precision = "ieee"
        yield
