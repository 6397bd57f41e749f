"""Runs in two threads at once, and the settings of the process that they share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from dropsde.engines.devices import tf32_allowed
from dropsde.runtime.threads import one_blas_thread
from dropsde.runtime.torch_settings import plain_attention
from tests.helpers import run


def global_state():
    backends = torch.backends
    flags = backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return {
        "tf32": [flag.fp32_precision for flag in flags],
        "attention": backends.cuda.flash_sdp_enabled(),
        "blas": [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"],
        "threads": (torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS),
        "generator": torch.get_rng_state().numpy().tobytes(),
    }


@pytest.fixture
def before():
    with one_blas_thread():  # It loads every BLAS.
        pass
    with threadpool_limits(2, "blas"):
        yield global_state()


@pytest.mark.parametrize("setting", [one_blas_thread, plain_attention, lambda: tf32_allowed(False)])
def test_a_setting_returns_when_the_first_thread_leaves_before_the_second(setting, before):
    first, second = setting(), setting()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        changed = global_state()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert changed != before
        assert global_state() == (before if setting is one_blas_thread else changed)
        other.submit(second.__exit__, None, None, None).result()
    assert global_state() == before


def test_a_run_that_wants_tf32_waits_for_one_that_does_not():
    seen = []

    def with_tf32():
        with tf32_allowed(True):
            seen.append(torch.backends.cuda.matmul.fp32_precision)

    other = threading.Thread(target=with_tf32)
    with tf32_allowed(False):
        other.start()
        other.join(0.05)
        seen.append(torch.backends.cuda.matmul.fp32_precision)
    other.join()
    assert seen == ["ieee", "tf32"]


def test_runs_in_threads_give_their_own_results_and_change_nothing(before):
    settings = [{"engine": name, "seed": k} for k, name in enumerate(("torchsde", "fused") * 2)]
    with ThreadPoolExecutor(len(settings)) as threads:
        together = list(threads.map(lambda each: run(**each), settings))
    assert global_state() == before
    with pytest.raises(ValueError, match="not initialized"):
        numba.threading_layer()
    for each, results in zip(settings, together, strict=True):
        assert results["weights"].equals(run(**each)["weights"])
