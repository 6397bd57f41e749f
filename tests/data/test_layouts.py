import bz2
import gzip
import io
import lzma
import zipfile
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data

VALUES = (np.random.default_rng(1).normal(size=(12, 3)) + 5).round(2)
FRAME = pd.DataFrame(VALUES, columns=["a", "b", "y"])


def lines(form):
    return "".join(form.format(*row, k=k) + "\n" for k, row in enumerate(VALUES, 1))


def saved(**options):
    np.savetxt(text := io.StringIO(), VALUES, **options)
    return text.getvalue()


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def read(folder, content, **settings):
    (folder / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data(Data.read({"kind": "table", "path": str(folder / "t")} | settings))


BODY = lines("{},{},{}")
CSV = "a,b,y\n" + BODY
Y = {"target": "y"}
CLEAR = {
    "gzip": (gzip.compress(CSV.encode()), Y),
    "bzip2": (bz2.compress(CSV.encode()), Y),
    "xz": (lzma.compress(CSV.encode()), Y),
    "zip": (zipped(t=CSV), Y),
    "windows-1252": (("Größe,b,€\n" + BODY).encode("cp1252"), {"inputs": ["größe", "b"]}),
    "utf-16": (CSV.replace(",", "\t").encode("utf-16"), Y),
    "savetxt": (saved(header="seed 3\na b y", footer="the end"), Y),
    "savetxt with commas": (saved(header="a,b,y", delimiter=","), Y),
    "comment above a header": ("# made by me\na b y\n" + lines("{} {} {}"), Y),
    "default names": (pd.DataFrame(VALUES).to_csv(index=False), {}),
    "default names and index": (pd.DataFrame(VALUES).to_csv(), {"target": "2"}),
    "default names and a word": ("0,1,y\n" + BODY, Y),
    "row names": ('"a" "b" "y"\n' + lines('"{k}" {} {} {}'), Y),
    "row names and tabs": ("a\tb\ty\n" + lines("car {k}\t{}\t{}\t{}"), {}),
    "tabs and spaces": (lines("{}  {}\t{}"), {}),
    "a doubled tab": (lines("{}\t{}\t{}").replace("\t", "\t\t", 1), {}),
    "spaces at some ends": (lines(" {} {} {}").replace("\n", " \n", 5), {}),
    "line break in a name": ('"a\n(cm)",b,y\n' + BODY, Y),
    "names that differ by case": ("Y,b,y\n" + BODY, Y),
    "missing values": (CSV + "NA,1,2\n3,?,2\n1,2,\n", {"missing": "drop"}),
    "told the separator": (lines("{}@{}@{}"), {"separator": "@"}),
    "told of a header": ("2019,2020,2021\n" + BODY, {"header": True, "target": 2021}),
    "told of row names": ("a,b,y\n" + lines("{k},{},{},{}"), {"header": True}),
    "told to skip": ('12,2,"\n' + BODY, {"skip": 1}),
}


@pytest.mark.parametrize(("content", "settings"), CLEAR.values(), ids=CLEAR)
def test_a_clear_layout_gives_the_same_rows(tmp_path, content, settings):
    table = read(tmp_path, content, **settings)
    np.testing.assert_allclose(np.hstack([table.inputs, table.targets]), VALUES, 1e-15)


REFUSED = {
    "years": ("2019,2020,2021\n" + BODY, "line 1: .*data.header"),
    "years above counts": ("2019,2020,2021\n" + lines("{k}000,7000,{k}500"), "data.header"),
    "wavelengths": ("400.5,410.2,433.1\n" + BODY, "line 1: .*data.header"),
    "default names above integers": ("0,1,2\n" + lines("{k},4,7"), "data.header"),
    "a word among numbers": ("7,b,9\n" + BODY, "line 1: .*data.header"),
    "a name too few": ("a,b,y\n" + lines("{k},{},{},{}"), "line 1: .*data.header"),
    "short counts": ("12,3\n" + BODY, "line 1: .*data.skip"),
    "full counts": ("12,2,1\n" + BODY, "line 1: .*count.*data.skip"),
    "counts and class names": ("12,2,oak,ash\n" + lines("{},{},1"), "line 1: .*data.skip"),
    "a late long row": (CSV + BODY * 30 + "1,2,3,4\n", "line 374: has 4 fields"),
    "a long and a short row": (CSV + "1,2,3,4\n1,2\n" + BODY, "line 14: has 4 fields"),
    "a missing value": (CSV + "1,NA,3\n", "line 14: b is 'NA'.*data.missing"),
    "a word in an input": (CSV + "1,red,3\n", "b is 'red', which is not a number.*data.inputs"),
    "a number among classes": ("a,y\n" + "1,oak\n" * 300 + "1,7\n", "line 302: y is '7'"),
    "a workbook": (zipped(**{"[Content_Types].xml": ""}), "a workbook.*CSV"),
    "an old workbook": (b"\xd0\xcf\x11\xe0" + bytes(99), "a workbook"),
    "parquet": (b"PAR1\x15\x04", "Parquet"),
    "json": (FRAME.to_json(), "JSON"),
    "two tables": (zipped(a=CSV, b=CSV), "holds 2 files"),
    "a cut archive": (gzip.compress(CSV.encode())[:-9], "damaged"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_not_clear_is_refused_with_the_remedy(tmp_path, content, message):
    with pytest.raises(dropsde.InputError, match=message):
        read(tmp_path, content)


def test_a_first_row_in_doubt_can_be_declared_data(tmp_path):
    assert read(tmp_path, "0,1\n1,3\n2,5\n", header=False).targets.tolist() == [[1], [3], [5]]


def test_a_number_that_could_mean_two_columns_is_refused(tmp_path):
    with pytest.raises(dropsde.InputError, match="both a position and another column's name"):
        read(tmp_path, CLEAR["default names"][0], target=2)


def test_true_and_false_are_one_and_zero(tmp_path):
    text = "a,b,y\nTrue,TRUE,1\nFalse,,2\nFalse,FALSE,3\n"
    assert read(tmp_path, text, missing="drop").inputs.tolist() == [[1, 1], [0, 0]]


def test_the_decimal_mark_may_show_only_far_down(tmp_path):
    table = read(tmp_path, "a;y\n1.200;1\n" + "5;1\n" * 300 + "2,5;1\n")
    assert table.inputs[[0, -1], 0].tolist() == [1200, 2.5]


def test_a_table_is_the_same_when_read_in_several_pieces(tmp_path, monkeypatch):
    # pandas 2 refuses a piece that holds only empty lines.
    empty = 1023 if version("pandas").startswith("2.") else 2048
    text = "a,y\n" + "1,oak\n" * 1024 + "\n" * empty + '"1,200.5",ash\n?,elm\n'
    monkeypatch.setattr("dropsde.data.delimited._CHUNK_FIELDS", 1)
    table = read(tmp_path, text, missing="drop")
    assert table.inputs[:, 0].tolist() == [1] * 1024 + [1200.5]
    assert (table.class_names, table.targets[-2:, 0].tolist()) == (("ash", "oak"), [1, 0])


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dropsde.data.source.MAX_FILE_BYTES", 10**4)
    with pytest.raises(dropsde.InputError, match="the limit for a data file"):
        read(tmp_path, gzip.compress(BODY.encode() * 100))


def test_a_file_that_unpacks_out_of_all_proportion_is_refused(tmp_path):
    with pytest.raises(dropsde.InputError, match="over 100 times its size"):
        read(tmp_path, gzip.compress(bytes(2**20)) * 257)
