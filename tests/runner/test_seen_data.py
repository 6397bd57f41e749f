"""The checks on data that a run makes when it goes on from another, without any training."""

import numpy as np
import pytest
from torch import nn

import dropsde
from dropsde.runner.seen_data import DataHistory, data_note
from tests.helpers import DESCENT, scenario

A, B, C, D = np.random.default_rng(0).normal(size=(4, 30))


def go_on(folder, before, after):
    model = {"kind": "module", "module": lambda: nn.Linear(2, 2)}
    first, second = (
        scenario(model=model, data=data, dynamics=DESCENT, noise="none") for data in (before, after)
    )
    DataHistory.read([data_note(first)], folder, first).check(second)


@pytest.mark.parametrize("change", [{"inputs": ["b", "a"]}, {"target": ["D", "c"]}])
def test_the_arrays_of_an_npz_file_keep_their_places(tmp_path, change):
    np.savez(tmp_path / "old.npz", a=A, b=B, c=C, d=D)
    np.savez(tmp_path / "new.npz", a=A + 1, b=B, c=C, d=D)
    old = {
        "kind": "table",
        "path": tmp_path / "old.npz",
        "inputs": ["a", "b"],
        "target": ["c", "d"],
    }
    new = old | {"path": tmp_path / "new.npz"}
    go_on(tmp_path, old, new)
    with pytest.raises(dropsde.InputError, match=f"another order .* data.{next(iter(change))}"):
        go_on(tmp_path, old, new | change)


def test_rows_are_known_again_whatever_the_order_of_keyword_inputs(tmp_path):
    old = {"kind": "arrays", "x": {"a": A, "b": B}, "y": C}
    with pytest.raises(dropsde.InputError, match="still has rows of that run"):
        go_on(tmp_path, old, old | {"x": {"b": B, "a": A}})


def test_a_text_is_not_cut_anew_into_test_windows(tmp_path):
    (tmp_path / "t.txt").write_text("to be or not to be " * 9)
    old = {"kind": "text", "path": tmp_path / "t.txt", "context": 4}
    go_on(tmp_path, old, old | {"context": 8, "test_fraction": 0})
    with pytest.raises(dropsde.InputError, match=r"Set data\.context to 4"):
        go_on(tmp_path, old, old | {"context": 8})
