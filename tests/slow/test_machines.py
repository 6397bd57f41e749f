"""Machines that are less forgiving than a developer's."""

import os
import subprocess
import sys

import numba
import numpy as np
import torch

from dropsde.simd import kernel

# With no place for numba's or matplotlib's cache, as when both install and home are read-only.
WITHOUT_CACHES = """
import numba.core.caching, threading, dropsde
numba.core.caching.CacheImpl._locator_classes = []
settings = {"engine": "torch", "sweep": {}, "noise": "none"}
dropsde.run(dropsde.load("small.yaml", settings), "out", quiet=True)
assert threading.active_count() == 1
"""


def test_a_run_needs_no_display_no_writable_home_and_no_second_thread(here):
    environment = {"PATH": os.environ["PATH"], "HOME": os.devnull, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", WITHOUT_CACHES], env=environment, check=True)
    assert (here / "out/figures/trajectories.png").exists()


def test_kernels_keep_to_the_lower_of_torchs_and_numbas_thread_limits(monkeypatch):
    for by_torch, by_numba in ((3, 8), (8, 3)):
        shares = []
        monkeypatch.setattr(torch, "get_num_threads", lambda limit=by_torch: limit)
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", by_numba)
        kernel.share_out(lambda *share, shares=shares: shares.append(share), 10)
        assert np.array_equal(sorted(shares), [(0, 3), (3, 6), (6, 10)])
