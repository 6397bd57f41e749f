"""The tutorial's last example at its full size, against what the page concludes from it."""

from pathlib import Path

import pytest

import dropsde
from tests.test_docs import blocks, text_of


@pytest.mark.usefixtures("here")
def test_the_tutorial_ends_on_a_figure_a_table_and_true_conclusions(monkeypatch):
    language, code = blocks(text_of("tutorial"))[-1]
    assert language == "python"
    assert len(code.splitlines()) < 25

    # The curvature takes most of the time, so the tail is only the last snapshot here.
    def with_fewer_snapshots(settings, run=dropsde.run):
        return run(dropsde.Scenario(**settings).override({"record.points": 2}), quiet=True)

    monkeypatch.setattr(dropsde, "run", with_fewer_snapshots)
    exec(code, names := {})
    assert names["ax"].figure.get_figwidth() == 3.25
    assert Path("memory.pdf").read_bytes().startswith(b"%PDF")
    assert r"masked\_test\_loss" in Path("memory.tex").read_text()
    changes = names["table"].map(lambda entry: float(entry.split()[0]))
    slow, fast = changes.loc[:1e-3].mean(), changes.loc[0.1:].mean()
    assert fast["sharpness"] < -2 < -0.5 < slow["sharpness"]
    assert slow["test_loss"] > 4 * abs(slow["masked_test_loss"])
    assert fast["test_loss"] < fast["masked_test_loss"] < 0
