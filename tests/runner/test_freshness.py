"""Stored cells of a user's code are reused while it is the same, and never once it has changed."""

import functools
import os
import sys
from collections import UserList

import pytest
import torch
from torch import nn

import dropsde
from dropsde.runner import execute
from dropsde.scenario.contents import digest_of, is_users_file
from tests.helpers import assert_close, scenario
from tests.models.test_modules import X, Y, settings_for


def run(settings, out="out", **options):
    given = scenario(**settings)
    return dropsde.run(given, out, quiet=True, figures=False, allow_code=True, **options)


def forbid_computing(monkeypatch):
    monkeypatch.setattr(execute, "run_task", lambda *_: pytest.fail("a cell was computed"))


def test_an_edit_of_an_imported_file_is_seen_though_it_acts_only_in_mid_run(here, monkeypatch):
    (here / "code").mkdir()
    (here / "code/net.py").write_text(
        "import late\nfrom torch import nn\n\nclass Net(nn.Linear):\n"
        "    def __init__(self):\n        super().__init__(4, 1)\n"
        "        self.register_buffer('step', self.bias.new_zeros(()))\n"
        "    def forward(self, x):\n        self.step += self.training\n"
        "        return super().forward(x) * (late.SCALE if self.step == 5 else 1)\n"
    )
    (here / "code/late.py").write_text("SCALE = 1\n")
    settings = settings_for("code/net.py:Net")
    first = run(settings)["loss"]
    with monkeypatch.context() as patch:
        forbid_computing(patch)
        assert run(settings)["loss"].equals(first)
    (here / "code/late.py").write_text("SCALE = 2.5\n")
    with pytest.raises(dropsde.InputError, match="imported module late has been edited"):
        run(settings)
    assert dropsde.open_results("out")["loss"].equals(first)
    second = run(settings, overwrite=True)["loss"]
    assert not second.equals(first)
    assert second.equals(run(settings, None)["loss"])
    del sys.modules["late"]


class FromEnvironment(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x):
        return super().forward(x) * float(os.environ.get(f"SCALE_{self.training}".upper(), 1))


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ("SCALE_TRUE", "first step comes out"),
        ("SCALE_FALSE", "another loss"),
        ("SIZE", "another size"),
    ],
)
def test_what_no_walk_can_see_is_caught_by_the_replay(variable, cause, monkeypatch):
    measure = {"size": lambda w: float(os.environ.get("SIZE", 1)), "luck": lambda w: torch.rand(())}
    settings = settings_for(FromEnvironment, record={"points": 2, "measure": measure})
    run(settings)
    run(settings)
    monkeypatch.setenv(variable, "1.01")
    with pytest.raises(dropsde.InputError, match=f"other code: .*{cause}"):
        run(settings)
    assert (
        run(settings, overwrite=True)
        .to_dataset()
        .drop_vars("luck")
        .equals(run(settings, None).to_dataset().drop_vars("luck"))
    )


@pytest.mark.usefixtures("here")
def test_without_evidence_the_first_steps_are_trained_again(monkeypatch, tmp_path):
    settings = settings_for(FromEnvironment)
    first = run(settings)
    (tmp_path / "out/cells/code.json").write_text("[")
    forbid_computing(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setenv("SCALE_TRUE", "1.01")
        with pytest.raises(dropsde.InputError, match="first steps come out otherwise"):
            run(settings)
    assert_close(run(settings)["loss"], first["loss"], 0)


def private(scale):
    return type("Net", (nn.Module,), {"_SCALE": scale})


def cached(scale):
    helper = functools.lru_cache(lambda: scale)
    return lambda: helper()


def as_property(scale):
    return type("Net", (), {"scale": functools.cached_property(lambda self: scale)})


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (private, 1, 2),
        (cached, 1, 2),
        (as_property, 1, 2),
        (lambda value: lambda: value, [12, 8], [128]),
        (lambda value: lambda: value, [[1], 2], [[1, 2]]),
        (lambda value: functools.partial(nn.Linear, bias=value), True, False),
        (lambda value: nn.LeakyReLU(value), 0.1, 0.2),
    ],
)
def test_objects_that_differ_have_different_names(make, first, second):
    assert digest_of(make(first)) == digest_of(make(first)) != digest_of(make(second))


def test_code_that_shares_helpers_is_walked_once():
    names = {}
    helpers = "".join(f"def f{k}(): return f{k - 1}, f{k - 2}\n" for k in range(2, 60))
    exec("f0 = f1 = 0\n" + helpers, names)
    assert digest_of(names["f59"]) == digest_of(names["f59"])


def test_a_library_counts_as_one_wherever_it_is_installed(tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    assert not is_users_file(str(tmp_path / "library/layers.py"))
    assert not is_users_file(torch.__file__)
    assert is_users_file(str(tmp_path / "study/layers.py"))


def test_any_sequence_serves_as_a_list_and_lists_of_data_are_told_apart():
    given = scenario(sweep={"noise.gamma": UserList([0.1, 1])}, baselines=UserList(["noiseless"]))
    assert given.axes[0].labels == (0.1, 1)
    data = [{"kind": "arrays", "x": X[:2], "y": y} for y in ([1, 11], [11, 1], Y[:2])]
    assert len({scenario(model={"kind": "linear"}, data=each).data.y for each in data}) == 3


def write_code(folder, scale=1):
    folder.mkdir()
    (folder / "scale.txt").write_text(str(scale))
    (folder / "own.py").write_text(
        "from pathlib import Path\n"
        "SCALE = float(Path(__file__).with_name('scale.txt').read_text())\n"
        "def loss(w, eta): return SCALE * w.square().sum()\n"
    )
    return {"kind": "custom", "width": 1, "init": [1], "loss": f"{folder}/own.py:loss"}


def test_a_project_with_a_code_file_moves_with_its_results(here, monkeypatch):
    model = write_code(here / "first")
    expected = run({"model": model}, "first/out")["loss"]
    (here / "first").rename("second")
    forbid_computing(monkeypatch)
    moved = {"model": model | {"loss": "second/own.py:loss"}}
    assert run(moved, "second/out")["loss"].equals(expected)


def test_equal_code_files_with_other_neighbours_are_other_jobs(here):
    first, second = write_code(here / "a"), write_code(here / "b", scale=2)
    results = run({"model": first, "sweep": {"model.loss": [first["loss"], second["loss"]]}})
    assert_close(results["loss"].isel(replica=0, snapshot=0), [1, 2])
