"""Each file of a results folder, damaged in many ways. The next run is right, or names it."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import dropsde
from dropsde.report import publish
from dropsde.runner import checkpoint
from tests.helpers import FLOW, command, scenario

SETTINGS = {"sweep": {"noise.gamma": [0.1, 1]}, "baselines": ["noiseless"]}
DERIVED = ["summary.csv", "scenario.yaml", "report.html", "figures/*.p*"]


def damaged_versions(content, seed):
    """Yield what crashes, broken copies and failing disks make of a file, and None for its loss."""
    random = np.random.default_rng(seed)
    yield from (None, b"", bytes(len(content)), content + b"\x01\xff" * 8, content[:-1])
    if not content:
        return
    yield content[: random.integers(len(content))]
    # The start and the end hold most of a file's structure.
    edge = min(200, len(content))
    for low, high in ((0, len(content)), (0, edge), (len(content) - edge, len(content))):
        at = random.integers(low, high)
        yield content[:at] + bytes([content[at] ^ 1 << random.integers(8)]) + content[at + 1 :]
        for filler in (bytes(512), random.bytes(16)):
            yield (content[:at] + filler + content[at + len(filler) :])[: len(content)]
    yield content[:at] + content[at + 7 :]


def each_damage(patterns):
    """Yield the path of one damaged file at a time, in a fresh copy of the folder `out`."""
    shutil.copytree("out", "whole")
    files = [path for pattern in patterns for path in sorted(Path("out").glob(pattern))]
    assert files
    for path in files:
        for content in damaged_versions(path.read_bytes(), zlib.crc32(path.name.encode())):
            path.unlink() if content is None else path.write_bytes(content)
            yield path
            shutil.rmtree("out")
            shutil.copytree("whole", "out")


def run_again(damaged, *options):
    """Tell whether the command succeeded. If not, it must have named the damaged file."""
    done = command("run", "s.yaml", "--out", "out", *options)
    assert done.exit_code == 0 or (done.exit_code == 2 and damaged.name in done.stderr), done.output
    return done.exit_code == 0


def derived_files(folder):
    paths = (path for pattern in DERIVED for path in Path(folder).glob(pattern))
    return {path.name: path.read_bytes() for path in paths}


@pytest.fixture
def expected(here, monkeypatch):
    """The results of a finished folder `out`. Its figures are drawn once, and then remembered."""
    (here / "s.yaml").write_text(scenario(**SETTINGS).to_yaml())
    drawn, render = {}, publish._render

    def render_once(results, after_analyses):
        if after_analyses not in drawn:
            drawn[after_analyses] = render(results, after_analyses)
        return drawn[after_analyses]

    monkeypatch.setattr(publish, "_render", render_once)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return dropsde.run("s.yaml", "out", quiet=True)


@pytest.mark.parametrize(
    "pattern",
    [
        "results.nc",
        *DERIVED[:3],
        "figures/trajectories.*",
        "figures/.*",
        "cells/*.*",
        "cells/lock",
        "cells/*/*.npz",
    ],
)
def test_a_finished_folder(expected, pattern):
    for path in each_damage([pattern]):
        if run_again(path):
            xr.testing.assert_identical(dropsde.open_results("out"), expected)
            assert derived_files("out") == derived_files("whole")
        else:
            # Only these may be a user's own work, which is never replaced.
            assert path.name in ("summary.csv", "scenario.yaml", "report.html")


def test_damaged_results_are_refused_when_opened(expected):
    whole = Path("out/results.nc").read_bytes()
    for path in each_damage(["results.nc"]):
        if not path.exists() or path.read_bytes() != whole:
            with pytest.raises(dropsde.InputError, match=r"results\.nc"):
                dropsde.open_results("out")


def test_a_folder_that_another_run_starts_from(expected, caplog):
    later = scenario(**SETTINGS, start="out")
    whole = dropsde.run(later, quiet=True)
    for path in each_damage(["results.nc", "cells/*/*.npz"]):
        caplog.clear()
        try:
            xr.testing.assert_identical(dropsde.run(later, quiet=True), whole)
        except dropsde.InputError as error:
            assert not path.exists() or path.name in f"{error} {caplog.text}"  # noqa: PT017


def test_an_unfinished_folder(here, monkeypatch):
    settings = scenario(dynamics=FLOW | {"duration": 4})
    (here / "s.yaml").write_text(settings.to_yaml())
    expected = dropsde.run(settings, quiet=True)

    def save_and_stop(self, state, recording, save=checkpoint.Checkpoint.save):
        if state.step > 10:
            save(self, state, recording)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "save", save_and_stop)
        patch.setattr(checkpoint.Checkpoint, "is_due", True)
        assert command("run", "s.yaml", "--out", "out", "--no-figures").exit_code == 130
    assert list(Path("out").glob("cells/unfinished/*.npz"))
    for path in each_damage(["cells/unfinished/*"]):
        assert run_again(path, "--no-figures")
        xr.testing.assert_identical(dropsde.open_results("out"), expected)
