"""The main job at its full size, as its user sees it."""

import dropsde
from dropsde.scenario.loading import BUNDLED_FOLDER


def test_the_terminal_shows_it_in_forty_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # The second run also says that it resumes.
        dropsde.run(BUNDLED_FOLDER / "student_teacher.yaml", "runs/student_teacher", figures=False)
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) <= 40
        assert max(map(len, lines)) <= 100
    lead = (BUNDLED_FOLDER.parent / "docs/tutorial.md").read_text("utf-8").split("```text\n")[1]
    assert lead.splitlines()[0] in " ".join(lines)
