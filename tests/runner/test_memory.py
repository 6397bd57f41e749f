"""The limits on memory, under made-up control groups and under a real `ulimit -v`."""

import resource

import psutil
import pytest

import dropsde
from dropsde.runner.plan import Plan
from dropsde.runtime import memory
from tests.helpers import run, scenario

GB = 10**9


@pytest.fixture
def capped(tmp_path, monkeypatch):
    def cap(memberships, limits):
        (tmp_path / "memberships").write_text(memberships)
        for name, limit in limits.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{limit}\n")

    monkeypatch.setattr(memory, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    return cap


@pytest.mark.parametrize(
    ("memberships", "limits"),
    [
        ("0::/\n", {"memory.max": GB}),
        ("0::/job_7/step_0\n", {"job_7/memory.max": GB, "job_7/step_0/memory.max": "max"}),
        ("5:cpu,cpuacct:/\n4:memory:/docker/ab12\n0::/\n", {"memory/memory.limit_in_bytes": GB}),
        (
            "4:memory:/slurm/job_7\n",
            {"memory/slurm/job_7/memory.limit_in_bytes": GB, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
    ids=["Docker", "Slurm", "Docker with cgroup v1", "Slurm with cgroup v1"],
)
def test_a_cgroups_limit_counts(memberships, limits, capped):
    capped(memberships, limits)
    assert memory.memory_limit() == GB
    with pytest.raises(dropsde.InputError, match=r"half the memory that this .* \(500.0 MB\)"):
        dropsde.check(scenario(replicas=100_000, record={"points": 40, "spacing": "linear"}))


def test_the_whole_run_must_fit_and_needs_more_without_a_folder(capped, monkeypatch):
    monkeypatch.setattr("dropsde.runner.plan.bytes_in_use", lambda: 400 * 10**6)
    many = {"replicas": 40_000, "record": {"points": 5, "spacing": "linear"}}
    peak = Plan(scenario(**many)).peak_bytes
    capped("0::/\n", {"memory.max": peak + 1})
    with pytest.raises(dropsde.InputError, match=r"record: the run needs about .* give a folder"):
        run(**many)
    capped("0::/\n", {"memory.max": peak - 1})
    with pytest.raises(dropsde.InputError, match="record: the run needs about"):
        dropsde.check(scenario(**many))


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces this limit")
def test_a_limit_on_addresses_leaves_room_for_libraries_and_threads(capped, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    before, used = resource.getrlimit(resource.RLIMIT_AS), psutil.Process().memory_info()
    resource.setrlimit(resource.RLIMIT_AS, (used.vms + GB, before[1]))
    try:
        assert memory.memory_limit() == pytest.approx(used.rss + 0.43 * GB, abs=0.05 * GB)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
