import subprocess
import sys

import pytest

import dropsde
from dropsde.scenario.loading import descriptions
from tests.helpers import command


def test_run_writes_the_folder_and_prints_clean_text(here):
    done = command("run", "small.yaml", "--set", "analyses=[torchsde]", "--engine", "Torch")
    assert done.exit_code == 0
    assert "torch on cpu" in done.stdout
    assert "1 passed and none failed" in " ".join(done.stdout.split())
    assert not {"\x1b", "\r"} & set(done.output)
    for name in ("results.nc", "summary.csv", "scenario.yaml", "figures/trajectories.png"):
        assert (here / "runs/small" / name).stat().st_size


def test_check_prints_the_plan_and_writes_nothing(here):
    done = command(
        "check", "small.yaml", "--set", "noise.gamma=[1, 100]", "--set", "dynamics.dt=0.3"
    )
    assert "dt shrinks to 0.2857" in done.stdout
    assert "58 sub-steps" in done.stdout
    assert not (here / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["run", "small.yaml", "--set", "noise.sigma=-1"], "as overridden: noise.sigma: must be"),
        (["run", "small.yaml", "--set", "sigma"], "write KEY=VALUE"),
        (["run", "small.yaml", "--out", "small.yaml"], "is a file"),
        (["plot", "nowhere"], "does not exist"),
        (["compare", "nowhere", "nowhere"], "does not exist"),
        (["scenarios", "student"], "Did you mean 'student_teacher'"),
    ],
)
def test_bad_input_exits_with_2(here, arguments, message):
    done = command(*arguments)
    assert done.exit_code == 2
    assert message in done.stderr


def test_divergence_exits_with_1_and_saves_the_rest(here):
    done = command("run", "small.yaml", "--set", "sweep.dynamics.rate=[1, 1e4]", "--no-figures")
    assert done.exit_code == 1
    assert dropsde.open_results("runs/small")["loss"].sel(rate=1).notnull().all()


def test_scenarios_are_listed_and_copied_but_never_over_an_edit(here):
    assert all(name in command("scenarios").stdout for name in descriptions())
    assert command("scenarios", "student_teacher").exit_code == 0
    assert len(dropsde.load("student_teacher.yaml").cells) == 15
    (here / "student_teacher.yaml").write_text("# mine")
    assert command("scenarios", "student_teacher").exit_code == 2


@pytest.mark.parametrize("arguments", [["--help"], ["run", "small.yaml", "--set", "model.widht=3"]])
def test_help_and_a_mistyped_scenario_load_no_heavy_library(here, arguments):
    program = [sys.executable, "-X", "importtime", "-m", "dropsde", *arguments]
    lines = subprocess.run(program, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in imported
    assert not imported & {"torch", "numba", "matplotlib", "numpy"}


def test_control_characters_in_names_are_shown_and_not_sent(here):
    (here / "t.csv").write_text("\x1b[2Ja,b\x9b,y\n1.5,2,3\n2.5,1,7\n")
    table = ["--set", "model={kind: linear}", "--set", "data={kind: table, path: t.csv}"]
    for more in ([], ["--set", "data.target=zzz"]):
        output = command("check", "small.yaml", *table, *more).output
        assert r"\x1b[2Ja, b\x9b" in output
        assert not {"\x1b", "\x9b"} & set(output)
