import os
import signal

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from tests.helpers import scenario

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A shell's background jobs ignore Ctrl-C, and would hand that on to the runs under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Threads that wait by spinning would take the other process's core.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        threadpool_limits(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, but for small.yaml."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.yaml").write_text(scenario(sweep={"noise.gamma": [0.1, 1]}).to_yaml())
    return tmp_path
