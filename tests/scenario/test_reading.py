import pytest

import dropsde
from dropsde.scenario.loading import parse

CLEAN = """\
replicas: 2
model:
  kind: student_teacher
  width: 10
noise: {kind: ou, gamma: 0.001, sigma: 0.5}
dynamics:
  kind: flow
  dt: 0.05
  duration: 1000
"""


def read(text):
    return parse(text, "s.yaml", {})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("0.001", "1e-3").replace("1000", "1E3"),
        CLEAN.replace("0.05", "0,05"),
        CLEAN.replace("0.05", "'0.05'"),
        CLEAN.upper(),
        "---\n# A title\n" + CLEAN,
    ],
)
def test_files_as_people_save_them_give_the_clean_scenario(text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width", "widht", "line 4: model.widht: unknown key.*Did you mean 'width'"),
        ("replicas", "replica", "line 1: replica: unknown key. Did you mean 'replicas'"),
        ("ou,", "uo,", "line 5: noise.kind: unknown value 'uo'"),
        ("10\n", "10\n  width: 20\n", "line 5: model.width: is already given on line 4"),
        ("10\n", "10\n  Width: 20\n", "model.width: is given twice"),
        ("width: 10", "width: 0", "line 4: model.width: must be greater than or equal to 1"),
        ("width: 10", "width: 2.5", "line 4: model.width: needs a whole number"),
        ("width: 10", "width: &a true", "line 4: model.width: needs a number, not true"),
        ("0.05", ".nan", "line 8: dynamics.dt: needs a finite number"),
        ("0.05", "2024-13-45", "line 8: dynamics.dt: needs a number"),
        ("0.05", "!!python/name:os.system x", "line 8: dynamics.dt: the tag .* is not allowed"),
        ("1000", "1,000", "line 9: dynamics.duration: the comma in 1,000 is ambiguous"),
        ("0.5}", "0,5}", "line 5: noise.5: a comma splits a number"),
        ("0.5}", "0.5, per: example}", "line 5: noise.per: the population loss has no"),
        ("  dt: 0.05\n", "", "line 6: dynamics.dt: is missing"),
        ("  dt", "\tdt", "line 8: YAML does not allow a tab"),
        ("0.5}", "0.5", "not valid YAML"),
        ("10\n", "10\n  teacher: {units: 2, angles: [1]}\n", "line 5: .*exactly one of"),
        ("10\n", "10\n  init: {weights: [[1, 2]]}\n", "model.init.weights: has 1 rows. Give 10"),
        ("10\n", "9\n  mirrored: true\n", "line 4: model.width: mirrored units come in pairs"),
        ("1000\n", "1000\nsweep:\n  noise.sigma: [1, -1]", "line 11: sweep.noise.sigma: must be"),
        ("1000\n", "1000\nsweep:\n  noise.sigma: [0,5, 1]", "line 11: .*one number or two"),
        ("1000\n", "1000\nsweep:\n  noise.sigma: [1, 1.0]", "line 11: .*lists 1.0 twice"),
        ("1000\n", "1000\nsweep:\n  noise.gama: [1]", "line 11: .*Did you mean 'noise.gamma'"),
        ("1000\n", "1000\ncases:\n  a: {}\n  b: {model.dim: 0}", "line 12: cases.b.model.dim"),
        ("1000\n", "1000\nbaselines: [average]", "line 10: baselines: .*Did you mean 'averaged'"),
    ],
)
def test_a_fault_is_named_with_its_file_line_and_key(old, new, message):
    with pytest.raises(dropsde.InputError, match=rf"^s\.yaml.*{message}"):
        read(CLEAN.replace(old, new, 1))


BOMB = "a0: &a0 [1]\n" + "".join(f"a{k + 1}: &a{k + 1} [{f'*a{k}, ' * 9}]\n" for k in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs the keys model and dynamics"),
        ("# caf\xe9".encode("latin-1") + b"\na: 1", "Save it as UTF-8"),
        ("a: " + "[" * 500 + "]" * 500, "nests deeper"),
        ("a: &a [*a]", "nests deeper"),
        (BOMB, "has over 200,000 values"),
        (
            CLEAN + f"sweep: {{seed: {list(range(200))}, model.dim: {list(range(200))}}}",
            "40,000 cells",
        ),
    ],
    ids=["empty", "latin-1", "deep", "circular", "aliases", "cells"],
)
def test_unreadable_or_oversized_input_is_refused(text, message):
    with pytest.raises(dropsde.InputError, match=message):
        read(text)


def test_a_file_over_the_size_limit_is_refused_unread(tmp_path):
    (tmp_path / "big.yaml").write_text(CLEAN + "#" * 2**20)
    with pytest.raises(dropsde.InputError, match="over 1 MiB"):
        dropsde.load(tmp_path / "big.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%YAML 1.3\n---\nseed: 0", "not valid YAML"),
        (r'seed: "\UFFFFFFFF"', "not valid YAML"),
        (r'data: {path: "C:\Users\a.csv"}', "line 1: .*backslash"),
        (r'data: {path: "data\new.csv"}', "line 1: data.path: .*backslash"),
        (r'data: {path: "C:\data"}', "line 1: .*backslash"),
        ("seed: \x07", "control character"),
        ("seed: !!float ''", "not a valid float"),
        ("seed: " + "9" * 5000, "not a valid int"),
        ("a: &x 1\nb: &x 2", "unknown key"),
    ],
    ids=lambda text: text[:20],
)
def test_whatever_the_yaml_library_raises_is_a_short_error(tmp_path, text, message):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(dropsde.InputError, match=message):
        dropsde.load(tmp_path / "s.yaml")
