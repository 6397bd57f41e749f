"""Keys that move `with` another in a sweep."""

import jsonschema
import pytest

from dropsde.errors import ScenarioError
from dropsde.results.tree import strength_axis
from dropsde.scenario.loading import parse
from dropsde.scenario.schema import json_schema
from tests.helpers import scenario

WIDTHS = {"model.width": [2, 4, 8]}


def along(values, key="model.width"):
    return {"with": key, "values": values}


SWEEP = WIDTHS | {"model.beta": along([1, 1, 3])}


def pairs(scenario):
    return [(cell.model.width, cell.model.beta) for cell in scenario.cells.values()]


def test_a_key_moves_along_another_axis_and_survives_being_written():
    dims = {"WITH": "Model.Width", "values": {"from": 2, "to": 3.2, "points": 3}}
    made = scenario(sweep={"model": {"dim": dims}} | SWEEP | {"seed": [0, 1]})
    assert [axis.name for axis in made.axes] == ["width", "seed"]
    assert [made.cells[k, 1].model.dim for k in range(3)] == [2, 3, 3]
    assert made.name_of((2, 1)) == "width=8, model_dim=3, beta=3, seed=1"
    assert parse(made.to_yaml(), "", {}).cells == made.cells
    assert made.revalidated() is made


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model.width": 8}, [(8, 3)]),
        ({"model.width": [8, 2]}, [(8, 3), (2, 1)]),
        ({"model.width": [3, 5, 7]}, [(3, 1), (5, 1), (7, 3)]),
        ({"model.beta": [4, 5, 6], "model.width": [8, 4, 2]}, [(8, 4), (4, 5), (2, 6)]),
        ({"model.width": [3, 5], "model.beta": [4, 5]}, [(3, 4), (5, 5)]),
        ({"model.beta": 2}, [(2, 2), (4, 2), (8, 2)]),
        ({"seed": 1}, [(2, 1), (4, 1), (8, 3)]),
    ],
)
def test_overrides_keep_the_values_that_belong_together(changes, expected):
    assert pairs(scenario(sweep=SWEEP).override(changes)) == expected


@pytest.mark.parametrize(
    ("companion", "key"),
    [
        (along([1, 2]), "sweep.model.beta.values"),
        (along([1, 2, 3], "model.widht"), "sweep.model.beta.with"),
        (along([1, 2, 3], "model.beta"), "sweep.model.beta.with"),
        (along([1, 2, -3]), "sweep.model.beta"),
        ({"with": "model.width"}, "sweep.model.beta.values"),
        (along([1, 2, 3]) | {"points": 3}, "sweep.model.beta.points"),
    ],
)
def test_a_companion_that_does_not_fit_is_refused(companion, key):
    with pytest.raises(ScenarioError) as error:
        scenario(sweep=WIDTHS | {"model.beta": companion})
    assert error.value.key == key


def test_paths_among_the_values_start_at_the_scenarios_folder(tmp_path):
    text = scenario(sweep=WIDTHS).to_yaml()
    made = parse(text, "", {"sweep.start": along(["a", "b", "b"])}, tmp_path)
    assert [cell.start for cell in made.cells.values()] == [str(tmp_path / x) for x in "abb"]
    assert made.axes[0].companions[0].labels == ("a", "b", "b")


def test_the_schema_knows_the_form():
    validator = jsonschema.Draft202012Validator(json_schema())
    assert validator.is_valid({"sweep": SWEEP})
    assert not validator.is_valid({"sweep": {"seed": {"with": "model.width", "value": [1]}}})


def test_strengths_are_compared_only_if_nothing_but_the_length_moves_with_them():
    sigmas = {"noise.sigma": [0.1, 0.2]}
    assert strength_axis(scenario(sweep=sigmas | {"dynamics.duration": along([4, 1], *sigmas)}))
    assert not strength_axis(scenario(sweep=sigmas | {"model.width": along([4, 2], *sigmas)}))
