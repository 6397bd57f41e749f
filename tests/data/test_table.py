import numpy as np
import pytest

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data

CLEAN = "height,weight,score\n1.5,-2,3e2\n2.25,1200,5\n"


def read(folder, text, **settings):
    (folder / "t.csv").write_text(text, encoding="utf-8")
    return load_data(Data.read({"kind": "table", "path": str(folder / "t.csv")} | settings))


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (CLEAN, {}),
        ("Year,2024,\n" + CLEAN, {}),
        ("Experiment,run A,\n" + CLEAN.partition("\n")[2], {}),
        (CLEAN.replace("-", "\u2212").replace("1200", "1\xa0200"), {}),
        (CLEAN.partition("\n")[2], {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (
            "\ufeffMeasurements\n\n"
            + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
            {},
        ),
        (',height,weight,score\n0,1.5,-2,300\n1,2.25,"1,200",5\n', {}),
        (
            "Score,Name,Weight,Height\n300,Zoë,-2,1.5\n5,,1200,2.25",
            {"target": "score", "inputs": ["height", 3]},
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, settings):
    table = read(tmp_path, text, **settings)
    assert table.inputs.tolist() == [[1.5, -2], [2.25, 1200]]
    assert table.targets.tolist() == [[300], [5]]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN.replace("1200", "NaN"), {}, "line 3: weight is 'NaN'.*data.inputs"),
        (CLEAN, {"target": "scor"}, "no column 'scor'.*Did you mean 'score'"),
        (CLEAN + "1,1,1\n4.75,1199,306\n", {}, "line 5: this row is the total"),
        (CLEAN, {"inputs": ["score"]}, "columns of their own"),
    ],
)
def test_a_faulty_table_is_named(tmp_path, text, settings, message):
    with pytest.raises(dropsde.InputError, match=message):
        read(tmp_path, text, **settings)


def test_npz_files_hold_numbers_only(tmp_path):
    settings = Data.read({"kind": "table", "path": str(tmp_path / "t.npz")})
    np.savez(tmp_path / "t.npz", X=np.eye(2), y=[3, 4])
    assert load_data(settings).targets.tolist() == [[3], [4]]
    np.savez(tmp_path / "t.npz", x=np.array([{}, {}]), y=[3, 4])
    with pytest.raises(dropsde.InputError, match="more than numbers"):
        load_data(settings)


def test_class_names_are_numbered_in_sorted_order(tmp_path):
    table = read(tmp_path, "a,b,kind\n1,2,oak\n3,4,ash\n5,7,oak\n")
    assert table.targets.tolist() == [[1], [0], [1]]
    assert (table.class_names, table.integer_targets) == (("ash", "oak"), True)
    assert table.describe() == (
        "Read 3 rows with 2 inputs (a, b) and 1 target (kind) of 2 classes (ash, oak)."
    )
    np.savez(tmp_path / "t.npz", x=[[1, 2], [3, 4], [5, 7]], y=["oak", "ash", "oak"])
    arrays = load_data(Data.read({"kind": "table", "path": str(tmp_path / "t.npz")}))
    assert (arrays.checksum, arrays.class_names) == (table.checksum, ("ash", "oak"))
    assert (arrays.integer_inputs, table.integer_inputs) == (True, False)


def test_the_targets_type_and_shape_are_kept(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.eye(2), y=np.ones((2, 3, 4), int))
    arrays = load_data(Data.read({"kind": "table", "path": str(tmp_path / "t.npz")}))
    assert (arrays.target_shape, arrays.targets.shape) == ((3, 4), (2, 12))
    assert arrays.integer_targets
    assert read(tmp_path, CLEAN).integer_targets
    assert not read(tmp_path, CLEAN, target="height").integer_targets
    assert read(tmp_path, CLEAN, target=[2, 3]).target_shape == (2,)
