"""How much memory this process may use, and keeps. Under Docker or Slurm, the machine has more."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from rich.filesize import decimal

from dropsde.errors import ScenarioError

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Addresses that a run takes later and hardly fills: for libraries, and a stack and a heap for each
# thread in torch's pool and in the kernels'.
_LIBRARY_ADDRESSES, _THREAD_ADDRESSES = 2**28, 2 * 72 * 2**20
# Just below the largest block that glibc will keep for reuse.
_LARGEST_KEPT_BYTES = 2**25 - 2**16


def let_allocator_keep_large_blocks() -> None:
    """Keep a step's freed gradients in the process, so that the next step need not fault them in.

    glibc hands memory back to the system once it exceeds twice the largest block that has been
    freed. So this frees one large block. It is never written to, and so takes no memory.
    """
    np.empty(_LARGEST_KEPT_BYTES, np.uint8)


def memory_limit() -> int:
    """Return the least of the machine's memory, the cgroups' limits and what `ulimit -v` leaves."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if psutil.LINUX and (addresses := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        import torch  # Reading a data file should not wait for it.

        # Libraries reserve far more addresses than they fill.
        used = psutil.Process().memory_info()
        later = _LIBRARY_ADDRESSES + torch.get_num_threads() * _THREAD_ADDRESSES
        limits.append(max(0, addresses - (used.vms - used.rss) - later))
    return min(limits)


def bytes_in_use() -> int:
    """Return the memory that this process holds now."""
    return psutil.Process().memory_info().rss


def refuse_over_half_the_memory(size: int, subject: str, remedy: str, key: str) -> None:
    """Raise an error at `key` if `size` bytes are too many for one part of a run.

    `subject` begins the sentence, as in "the recordings need".
    """
    if size > (limit := memory_limit() // 2):
        over = f"over the limit of half {_whose_memory()} ({decimal(limit)})"
        raise ScenarioError(f"{subject} {decimal(size)}, {over}. {remedy}", key)


def refuse_over_the_memory(size: int, remedy: str, key: str) -> None:
    """Raise an error at `key` if a whole run of `size` bytes does not fit."""
    if size > (limit := memory_limit()):
        over = f"over {_whose_memory()} ({decimal(limit)})"
        raise ScenarioError(f"the run needs about {decimal(size)} in all, {over}. {remedy}", key)


def _whose_memory() -> str:
    is_capped = memory_limit() < psutil.virtual_memory().total
    return "the memory that this process is allowed" if is_capped else "this machine's memory"


def _cgroup_limits() -> Iterator[int]:
    """Yield the limit of this process's group and of each group above it.

    Slurm sets the limit on the job, some levels above the process. In a container, the process's
    group is the top of the tree, under whatever name the process knows it.
    """
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            top, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            with suppress(OSError, ValueError):  # A level may be hidden, or say "max".
                yield int((top / level / name).read_text())
