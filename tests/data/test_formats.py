"""Every format gives the rows of the same table as CSV, and names become columns of 0 and 1."""

import gzip
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data
from dropsde.scenario.objects import NamedObject
from tests.data.test_table import arrays, read, read_with_test
from tests.helpers import DESCENT, assert_close, last, run

VALUES = np.random.default_rng(0).normal(size=(40, 3))
NUMBERS = pd.DataFrame(VALUES, columns=["a", "b", "y"])
MIXED = NUMBERS.assign(b=["red", "green", "blåish & co", "red"] * 10)
LINEAR = {"model": {"kind": "linear"}, "noise": {"kind": "none"}, "dynamics": DESCENT}


def arff_text(frame):
    kinds = {
        name: "real" if column.dtype.kind in "fi" else f"{{{','.join(map(repr, set(column)))}}}"
        for name, column in frame.items()
    }
    head = ["% A comment", "@RELATION r", *(f"@attribute {k} {v}" for k, v in kinds.items())]
    rows = (",".join(map(repr, row)) for row in frame.astype(object).to_numpy())
    return "\n".join([*head, "", "@data", *rows]) + "\n"


def write_parquet(path, frame):
    pytest.importorskip("pyarrow")
    frame.set_axis(np.arange(len(frame)) ** 2).to_parquet(path)  # The index is no input.


def write_mat(path, frame):
    x = scipy.sparse.csc_array(frame.iloc[:, :-1].to_numpy())
    scipy.io.savemat(path, {"X": x, "y": frame["y"].to_numpy()}, do_compression=True)


def write_records(path, frame):
    text = {name: "U20" for name in frame if frame[name].dtype.kind == "O"}
    np.save(path, frame.to_records(index=False, column_dtypes=text))


WRITERS = {
    "t.csv": lambda path, frame: frame.to_csv(path, index=False),
    "t.arff": lambda path, frame: path.write_bytes(arff_text(frame).encode()),
    "t.ARFF.gz": lambda path, frame: path.write_bytes(gzip.compress(arff_text(frame).encode())),
    "t.parquet": write_parquet,
    "records.npy": write_records,
    "t.npy": lambda path, frame: np.save(path, frame.to_numpy().astype(">f8")),
    "one.mat": lambda path, frame: scipy.io.savemat(path, {"data": frame.to_numpy()}),
    "t.mat": write_mat,
}
WITH_NAMES = list(WRITERS)[:5]


def saved(folder, name, frame, prefix=""):
    WRITERS[name](folder / (prefix + name), frame)
    return str(folder / (prefix + name))


def load(path, **settings):
    return load_data(Data.read({"kind": "table", "path": str(path)} | settings))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_numbers(tmp_path, name):
    rows = load(saved(tmp_path, name, NUMBERS))
    assert np.hstack([rows.inputs, rows.targets]).tolist() == VALUES.tolist()


@pytest.mark.parametrize("name", WITH_NAMES)
def test_names_become_columns_that_a_test_file_shares(tmp_path, name):
    test = MIXED[30:].query("b != 'green'")
    rows = load(saved(tmp_path, name, MIXED[:30]), test_path=saved(tmp_path, name, test, "test"))
    both = pd.concat([MIXED[:30], test])
    assert rows.inputs.tolist() == pd.get_dummies(both[["a", "b"]], dtype=float).values.tolist()
    assert "4 inputs (a, b)" in rows.describe()
    assert "columns of 0 and 1, in sorted order (3 for b)" in rows.describe()


@pytest.mark.parametrize("name", ["t.arff", "t.parquet", "t.npy"])
def test_leaks_and_gaps_are_found_in_each_format(tmp_path, name):
    path = saved(tmp_path, name, NUMBERS)
    with pytest.raises(dropsde.InputError, match="training examples too"):
        load(path, test_path=path)
    with pytest.raises(dropsde.InputError, match="may only number the rows"):
        load(saved(tmp_path, name, NUMBERS.assign(a=range(40)), "counted"))
    gappy = saved(tmp_path, name, NUMBERS.assign(b=NUMBERS["b"].drop(6)), "gappy")
    with pytest.raises(dropsde.InputError, match=r"row 7: .* is empty.*data\.missing"):
        load(gappy)
    assert load(gappy, missing="drop").inputs.tolist() == np.delete(VALUES, 6, 0)[:, :2].tolist()


@pytest.mark.parametrize("name", ["t.parquet", "t.npy", "t.mat"])
def test_a_cut_or_oversized_file_is_refused(tmp_path, name, monkeypatch):
    saved(tmp_path, name, NUMBERS)
    (tmp_path / f"cut{name}").write_bytes((tmp_path / name).read_bytes()[:-30])
    with pytest.raises(dropsde.InputError, match="damaged"):
        load(tmp_path / f"cut{name}")
    monkeypatch.setattr("dropsde.data.source.MAX_FILE_BYTES", 500)
    with pytest.raises(dropsde.InputError, match="the limit for a data file"):
        load(tmp_path / name)


def test_a_matlab_file_that_crashes_its_reader_is_called_damaged(tmp_path):
    scipy.io.savemat(tmp_path / "t.mat", {"x": np.ones((5, 2)), "y": np.arange(5.0)})
    content = bytearray((tmp_path / "t.mat").read_bytes())
    content[177] ^= 0x55  # The type of x's values
    (tmp_path / "t.mat").write_bytes(content)
    with pytest.raises(dropsde.InputError, match="damaged"):
        load(tmp_path / "t.mat")


def test_matlabs_classes_are_whole_doubles_or_a_cell_array(tmp_path):
    names = np.array(["oak", "ash", "oak"], object)
    scipy.io.savemat(tmp_path / "t.mat", {"x": np.eye(3), "y": [1.0, 0.0, 1.0], "trees": names})
    numbered, named = load(tmp_path / "t.mat"), load(tmp_path / "t.mat", target="trees")
    assert (numbered.integer_targets, numbered.integer_inputs) == (True, False)
    assert (named.checksum, named.class_names) == (numbered.checksum, ("ash", "oak"))


def test_pickled_objects_are_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.save(tmp_path / "t.npy", np.array([[Trap(), 1]]))
    with pytest.raises(dropsde.InputError, match="more than numbers"):
        load(tmp_path / "t.npy")
    assert not (tmp_path / "ran").exists()


ARFF = "@relation r\n@attribute a real\n@attribute doors {2,4,more}\n@attribute y {0,1}\n@data\n"


def test_arff_declares_which_columns_are_names(tmp_path):
    (tmp_path / "t.arff").write_text(ARFF + "0.5,4,1\n1.5 , '2', 0\n2.5\t?\t0\n")
    rows = load(tmp_path / "t.arff", missing="drop")
    assert rows.inputs.tolist() == [[0.5, 0, 1, 0], [1.5, 1, 0, 0]]
    assert (rows.targets.tolist(), rows.class_names) == ([[1], [0]], ())


def with_column(values):
    return "a,b,y\n" + "".join(f"{k / 7},{value},{k % 3}\n" for k, value in enumerate(values))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.arff", ARFF + "1,2,0\n1,2,0,1\n", "line 7: .*more than 3 fields"),
        ("t.arff", ARFF + "1,2,0\nmany,2,0\n", "line 7: .*many"),
        ("t.arff", ARFF + "{0 1, 2 0}\n", "sparse ARFF"),
        ("t.arff", ARFF.replace("real", "string") + "a,2,0\n", "type string"),
        ("t.arff", "a,b\n1,2\n", "not that of an ARFF file"),
        ("t.arff", ARFF, "needs rows"),
        ("t.txt", ARFF + "1,2,0\n", "End its name with .arff"),
        ("t.txt", "# digits\n+1 1:0.5 4:1e-3\n-1\n-1 2:7 3:1\n", "libsvm"),
        ("t.mat", "MATLAB 7.3".ljust(124) + "\0\2IM", "save -v7"),
        ("t.csv", with_column([1, 2, "oops", 4]), "line 4: b is 'oops', which is not a number"),
        ("t.csv", with_column(["none"] * 300 + [7]), "line 302: b is '7', a number among names"),
        ("t.csv", with_column(f"n{k}" for k in range(101)), "b has 101 different names"),
        ("t.csv", with_column(["red", "Red.", "red"]), "line 3: b is 'Red.', and 'red' elsewhere"),
        ("t.csv", with_column(["$5", "$7.50", "$12"]), "line 2: b is '\\$5', an amount"),
        ("t.csv", with_column(["2024-01-31", "2024-02-01"]), "an amount or a date"),
        ("t.csv", with_column(f"{k}kg" for k in range(30)), "an amount or a date"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(dropsde.InputError, match=message):
        load(tmp_path / name)


def test_parquet_without_its_engine_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    (tmp_path / "t.parquet").write_bytes(b"PAR1")
    with pytest.raises(dropsde.InputError, match="pip install pyarrow"):
        load(tmp_path / "t.parquet")


def test_names_may_begin_with_a_number_and_be_a_hundred(tmp_path):
    assert read(tmp_path, with_column(["20-29", "30-39", "1st"])).inputs.shape == (3, 4)
    assert read(tmp_path, with_column(["AA", "Aa", "aa"])).inputs.shape == (3, 4)
    assert read(tmp_path, with_column(f"n{k % 100}" for k in range(250))).inputs.shape == (250, 101)


def test_a_table_of_nothing_but_names_keeps_its_first_row(tmp_path):
    body = "x,s,eat\nb,y,avoid\nx,y,eat\nb,s,eat\n"
    for text in (
        body,
        "cap,stem,verdict\n" + body,
        ("cap,stem,verdict\n" + body).replace("\n", ",\n"),
    ):
        assert read(tmp_path, text).inputs[:, :2].tolist() == [[0, 1], [1, 0], [0, 1], [1, 0]]
    with pytest.raises(dropsde.InputError, match=r"data\.header"):
        read(tmp_path, "k,s,avoid\n" + body)


@pytest.mark.parametrize(
    ("header", "name", "separator"),
    [
        ("", '"size {} box"', ","),
        ("name,colour,label\n", '"size {} box"', ","),
        ("name,colour,label\n", "size {} box", ","),
        ("name;colour;label\n", '"a,{},b"', ";"),
        ("name\tcolour\tlabel\n", "size {} box", "\t"),
    ],
)
def test_a_number_within_a_name_does_not_choose_the_separator(tmp_path, header, name, separator):
    rows = [(name.format(k % 3), "rb"[k % 2], "ny"[k % 5 > 1]) for k in range(30)]
    (tmp_path / "t").write_text(header + "\n".join(map(separator.join, rows)))
    table = load(tmp_path / "t")
    assert table.class_names == ("n", "y")
    assert_close(table.inputs, [[*np.eye(3)[k % 3], k % 2, 1 - k % 2] for k in range(30)])


def test_names_that_can_be_split_in_two_ways_are_refused(tmp_path):
    (tmp_path / "t").write_text("".join(f"size {k % 3} box,{'ny'[k % 2]}\n" for k in range(30)))
    with pytest.raises(dropsde.InputError, match="separated by ',' or ' '"):
        load(tmp_path / "t")


def test_scipys_own_sparse_file_is_named(tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_matrix(np.eye(3)))
    with pytest.raises(dropsde.InputError, match="load_npz"):
        load(tmp_path / "x.npz")


def test_a_test_file_may_not_bring_a_new_name(tmp_path):
    with pytest.raises(
        dropsde.InputError, match="line 2: b is 'Red', which the training set lacks"
    ):
        read_with_test(tmp_path, with_column(["red", "blue"]), "a,b,y\n9,Red,1\n")


def test_many_names_do_not_hide_copied_rows(tmp_path):
    random = np.random.default_rng(0)
    towns = [f"town {k}" for k in random.integers(100, size=600)]
    frame = pd.DataFrame({"from": towns, "a": random.normal(size=600), "to": towns[::-1]})
    frame["y"] = random.integers(2, size=600)
    with pytest.raises(dropsde.InputError, match="100 of the 700 rows repeat"):
        read(tmp_path, pd.concat([frame, frame[:100]]).to_csv(index=False))


@pytest.mark.parametrize("form", ["csr_matrix", "csc_array", "dok_array", "lil_matrix"])
def test_a_sparse_matrix_is_its_dense_array(form):
    x = np.where(VALUES > 0, VALUES, 0)
    other = x.copy()
    other[30, 1] += 1
    matrix, changed = (getattr(scipy.sparse, form)(values) for values in (x, other))
    named = NamedObject.of(matrix, is_data=True)
    assert named != NamedObject.of(changed, is_data=True)
    y = NamedObject.of(VALUES[:, 0], is_data=True)
    assert (
        load_data(Data.read({"kind": "arrays", "x": named, "y": y})).inputs.tolist() == x.tolist()
    )


def test_a_sparse_matrix_that_would_not_fit_is_refused():
    x = scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(10**6, 10**8))
    with pytest.raises(dropsde.InputError, match=r"sparse matrix of 1,000,000 x .* half"):
        arrays(x=x, y=np.zeros(10**6))


def test_a_run_on_names_goes_on_from_another_format_and_gives_its_network(tmp_path):
    def on(path, **settings):
        data = {"kind": "table", "path": path, "test_fraction": 0}
        return run(**LINEAR, data=data, engine="torch", record={"weights": True}, **settings)

    first = on(saved(tmp_path, "t.arff", MIXED), out=tmp_path / "first")
    inputs = torch.tensor(pd.get_dummies(MIXED[["a", "b"]], dtype=float).values)
    errors = dropsde.trained_module(first)(inputs).detach().ravel() - torch.tensor(VALUES[:, 2])
    assert_close(errors.square().mean(), last(first["loss"])[0])
    start = tmp_path / "first"
    second = on(saved(tmp_path, "t.csv", MIXED), start=start)
    assert_close(second["loss"].isel(snapshot=0), last(first["loss"]))
    with pytest.raises(dropsde.InputError, match=r"b has the names .* weights of another"):
        on(saved(tmp_path, "t.csv", MIXED.replace("red", "amber"), "other"), start=start)
