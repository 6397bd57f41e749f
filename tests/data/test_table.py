import numpy as np
import pytest

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data
from dropsde.scenario.objects import NamedObject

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


def read_with_test(folder, train, test, **settings):
    (folder / "test.csv").write_text(test, encoding="utf-8")
    return read(folder, train, test_path=str(folder / "test.csv"), **settings)


TREES = "a,b,kind\n1,2,oak\n3,4,ash\n5,7,elm\n"


def test_a_test_file_follows_the_training_rows_with_their_columns_and_classes(tmp_path):
    rows = read_with_test(tmp_path, TREES, "kind,B,a\noak,9,8\nelm,1,0\n")
    assert rows.inputs.tolist() == [[1, 2], [3, 4], [5, 7], [8, 9], [0, 1]]
    assert (rows.targets.ravel().tolist(), rows.given_test) == ([2, 0, 1, 2, 1], 2)
    assert rows.describe().startswith("Read 3 training and 2 test rows with 2 inputs")
    assert rows.checksum != read(tmp_path, TREES + "8,9,oak\n0,1,elm\n").checksum


@pytest.mark.parametrize(
    ("train", "test", "settings", "message"),
    [
        (TREES, TREES, {}, "3 of the 3 test examples are training examples too"),
        (TREES, "a,b,kind\n8,9,fir\n", {}, "the class 'fir' is not in the training set"),
        (TREES, "a,b,kind\n8,9,1\n", {}, "names in one"),
        (TREES, "a,c,kind\n8,9,oak\n", {}, "test.csv: there is no column 'b'"),
        (TREES, "a,b,kind\n8,9,oak\n", {"test_fraction": 0.2}, "a test set is given"),
        (TREES, "8,9,oak\n0,1,elm\n", {}, "test.csv lacks the header of .*t.csv"),
        (TREES, "8,9,oak\n0,1,elm\n", {"header": True}, "test.csv lacks the header"),
        ("1.5,2,3\n4.5,1,2\n", "7,2.5,3,1\n", {}, "has 4 columns where"),
    ],
)
def test_an_unfit_test_file_is_refused(tmp_path, train, test, settings, message):
    with pytest.raises(ValueError, match=message):
        read_with_test(tmp_path, train, test, **settings)


def arrays(**settings):
    held = {
        key: NamedObject.of(value) if key[0] in "xy" else value for key, value in settings.items()
    }
    return load_data(Data.read({"kind": "arrays"} | held))


def test_test_examples_may_coincide_with_training_examples_only_by_chance():
    generator = np.random.default_rng(0)
    bits = generator.integers(2, size=(600, 9))
    assert arrays(x=bits[:500], y=bits[:500, 0], x_test=bits[500:], y_test=bits[500:, 0]).given_test
    x = generator.normal(size=(600, 3))
    with pytest.raises(dropsde.InputError, match="20 of the 120 test examples"):
        arrays(x=x[:500], y=x[:500, 0], x_test=x[480:], y_test=x[480:, 0])
    with pytest.raises(ValueError, match="both x_test and y_test"):
        arrays(x=x, y=x, x_test=x)


@pytest.mark.parametrize("form", ["%.6f", "%.2f", "%.1f", "%.3g", "%.1e"])
def test_a_test_set_of_rounded_training_rows_is_refused(form):
    exact = np.random.default_rng(0).normal(size=(300, 4))
    rounded = np.char.mod(form, exact).astype(float)

    def split(train, test):
        return arrays(x=train[:, :3], y=train[:, 3], x_test=test[:, :3], y_test=test[:, 3])

    for train, test in [(exact[:200], rounded[:50]), (rounded[:200], exact[150:200])]:
        with pytest.raises(dropsde.InputError, match="training examples up to rounding"):
            split(train, test)
    assert split(exact[:200], rounded[200:]).given_test == 100


@pytest.mark.parametrize("function", [np.sin, np.square, lambda x: 3 * x, lambda x: x > 0.5])
@pytest.mark.parametrize("points", [21, 101, 1001])
def test_new_points_on_the_same_curve_are_no_rounded_copies(function, points):
    grid, between = np.linspace(0, 1, points), np.random.default_rng(0).random(500)
    assert arrays(x=grid, y=function(grid), x_test=between, y_test=function(between)).given_test


def test_a_dict_of_inputs_lies_side_by_side():
    x = {"Ids": np.arange(8).reshape(2, 2, 2), "mask": np.array([True, False]), "w": [0.5, 1.5]}
    test = {"w": [2.5], "mask": [True], "Ids": [[[9, 8], [7, 6]]]}
    rows = arrays(x=x, y=[0, 1], x_test=test, y_test=[1])
    assert rows.keywords == (("Ids", (2, 2), "int"), ("mask", (), "bool"), ("w", (), "float"))
    assert rows.inputs.tolist() == [
        [0, 1, 2, 3, 1, 0.5],
        [4, 5, 6, 7, 0, 1.5],
        [9, 8, 7, 6, 1, 2.5],
    ]
    assert arrays(x={"a": [1, 2]}, y=[0, 1]).checksum != arrays(x={"b": [1, 2]}, y=[0, 1]).checksum
    for faulty, message in [
        ({"x": x, "standardize": True}, "data.standardize"),
        ({"x": x | {"w": [1.0]}}, "'Ids' has 2 rows but 'w' has 1"),
        ({"x": {"a": [[1, 2], [3]]}}, "differ in length"),
        ({"x": x, "x_test": {"w": [2.5]}, "y_test": [1]}, "in the training set"),
    ]:
        with pytest.raises(dropsde.InputError, match=message):
            arrays(y=[0, 1], **faulty)


def test_small_decimals_keep_their_digits_and_are_no_total(tmp_path):
    values = np.random.default_rng(0).normal(size=(20, 3)) * 1e-12
    text = "".join(",".join(f"{value:.30f}" for value in row) + "\n" for row in values)
    for typed in (text, text.replace("-", "\u2212"), text.replace(",", ";").replace(".", ",")):
        assert read(tmp_path, typed).inputs.tolist() == values[:, :2].tolist()
    with pytest.raises(dropsde.InputError, match="the total"):
        read(tmp_path, text + ",".join(f"{value:.6e}" for value in values.sum(0)))


def sorted_table(name, numbers):
    values = np.random.default_rng(0).normal(size=(len(numbers), 2))
    rows = (
        f"{k},{a},{b},{2 * row // len(numbers)}"
        for row, (k, (a, b)) in enumerate(zip(numbers, values, strict=True))
    )
    return "\n".join([f"{name},a,b,label", *rows])


SHUFFLED = np.random.default_rng(0).permutation(40)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        *((name, range(40)) for name in ("id", "Index", "Unnamed: 0", "S.No", "row_number", "No.")),
        ("PassengerId", range(900, 1020, 3)),
        ("sample ID", SHUFFLED),
        ("level_0", [*range(20), *range(20)]),
        ("patient_id", [f"P{k}" for k in range(40)]),
        ("id", [*range(0, 114, 3), 6, 6]),
        ("patient_id", [f"P{k}" for k in (*range(39), 7)]),
    ],
)
def test_a_column_that_is_named_as_an_id_is_no_input(tmp_path, name, numbers):
    rows = read(tmp_path, sorted_table(name, numbers))
    assert (rows.input_names, rows.inputs.shape) == (("a", "b"), (40, 2))
    assert f"ids ({name}) are not inputs" in rows.describe()


@pytest.mark.parametrize(
    "numbers",
    [
        range(1, 41),
        range(2020, 1940, -2),
        SHUFFLED,
        [*range(20), *range(19, 39)],
        [*range(12), 11, 11, *range(15, 30), 28, *range(33, 43)],
        [*range(0, 390, 10), 50],
        [*SHUFFLED[:38], *SHUFFLED[:2]],
    ],
)
def test_a_column_that_counts_under_another_name_needs_a_decision(tmp_path, numbers):
    text = sorted_table("X", numbers)
    with pytest.raises(dropsde.InputError, match="X may only number the rows"):
        read(tmp_path, text)
    assert read(tmp_path, text, row_numbers="drop").input_names == ("a", "b")
    for settings in ({"row_numbers": "keep"}, {"inputs": [1, 2, 3]}, {"test_fraction": 0}):
        assert read(tmp_path, text, **settings).input_names == ("X", "a", "b")


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("heat index", SHUFFLED**3),
        ("store_id", SHUFFLED % 5),
        ("acid", SHUFFLED**3),
        ("id", SHUFFLED / 7),
        ("age", np.random.default_rng(0).integers(18, 80, 40)),
        ("hour", np.arange(96) % 24),
    ],
)
def test_other_columns_stay(tmp_path, name, numbers):
    assert read(tmp_path, sorted_table(name, numbers)).input_names == (name, "a", "b")


def test_an_id_is_no_target_by_default(tmp_path):
    with pytest.raises(dropsde.InputError, match=r"id, only numbers the rows.*data\.target"):
        read(tmp_path, "a,b,id\n0.5,3,1\n0.1,2,2\n")


def test_copied_rows_are_refused_and_chance_repeats_are_not():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(100, 4))
    twice = {"x": np.concatenate([x, x[:30]]), "y": np.concatenate([x, x[:30]])[:, 0] > 0}
    with pytest.raises(dropsde.InputError, match="30 of the 130 rows repeat"):
        arrays(**twice)
    assert arrays(**twice, repeats="drop").checksum == arrays(x=x, y=x[:, 0] > 0).checksum
    assert len(arrays(**twice, repeats="keep").inputs) == 130
    one_hot = np.eye(30)[generator.integers(30, size=500)]
    assert len(arrays(x=one_hot, y=one_hot[:, 0]).inputs) == 500
    levels = generator.integers(12, size=(500, 3))
    assert len(arrays(x=levels, y=levels.sum(1)).inputs) == 500


def test_a_damaged_header_in_an_npz_file_is_noticed(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.ones((5000, 3)), y=np.arange(5000))
    content = (tmp_path / "t.npz").read_bytes()
    (tmp_path / "t.npz").write_bytes(content.replace(b"(5000, 3)", b"(5000, 2)"))
    with pytest.raises(dropsde.InputError, match="damaged"):
        load_data(Data.read({"kind": "table", "path": str(tmp_path / "t.npz")}))
