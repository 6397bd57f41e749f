"""torch's global state, borrowed in ways that are safe beside runs in other threads."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dropsde.theory.threads import SharedSetting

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
