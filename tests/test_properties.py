"""Whatever is given: a result, or a refusal in plain words."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import pickle
import re
import zipfile

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data
from dropsde.scenario.loading import BUNDLED_FOLDER, parse
from tests.data.test_images import BATCH
from tests.data.test_ratings import VARIANTS
from tests.helpers import write_idx

SMALL = st.integers(1, 4)


@st.composite
def damaged(draw, content):
    content = bytearray(content)
    for _ in range(draw(SMALL)):
        # Headers are at the start, and directories at the end.
        start = draw(st.integers(-min(120, len(content)), min(400, len(content))))
        junk = st.binary(max_size=3) | st.sampled_from(
            [bytes([each]) for each in b'\n,;":[]{}-.9 \t&*!']
        )
        content[start : start + draw(st.sampled_from([0, 1, 1, 3, 10**6]))] = draw(junk)
    return bytes(content)


@settings(max_examples=300)
@given(damaged((BUNDLED_FOLDER / "bernoulli_vs_ou.yaml").read_bytes().partition(b"replicas: 8")[2]))
def test_the_scenario_reader_survives_damage(content):
    with contextlib.suppress(dropsde.InputError):
        assert parse(content, "s.yaml", {}).cells


def packed(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("ratings.csv"), VARIANTS["latest"], zipfile.ZIP_DEFLATED)


FILES = [
    *(
        ("ratings", "r.csv", VARIANTS[name].encode())
        for name in ("latest", "10M", "decimal commas", "titles")
    ),
    ("ratings", "r.zip", packed(zipped)),
    ("table", "t.csv", VARIANTS["latest"].encode()),
    ("table", "t.csv", VARIANTS["latest"].encode("utf-16")),
    ("table", "t.csv.gz", gzip.compress(VARIANTS["spaces"].encode(), mtime=0)),
    ("table", "t.csv.xz", lzma.compress(VARIANTS["100K"].encode())),
    ("table", "t.txt", b'# note\n"a" "b" "y"\n"1" 0.5 TRUE oak\n"2" 1.5 FALSE ash\n# end\n'),
    (
        "table",
        "t.npz",
        packed(lambda buffer: np.savez_compressed(buffer, x=np.eye(3), y=np.ones(3))),
    ),
    (
        "mnist",
        "t10k-labels-idx1-ubyte.gz",
        gzip.compress(b"\0\0\x08\x01\0\0\0\x0c" + bytes(12), mtime=0),
    ),
    ("cifar10", "test_batch", pickle.dumps(BATCH, 2)),
]


@settings(max_examples=400)
@given(st.sampled_from(FILES), st.data())
def test_the_data_readers_survive_damage(tmp_path_factory, file, data):
    (kind, name, content), folder = file, tmp_path_factory.mktemp("data")
    write_idx(folder)
    (folder / "t10k-labels-idx1-ubyte").unlink()
    (folder / "data_batch_1").write_bytes(pickle.dumps(BATCH))
    (folder / name).write_bytes(data.draw(damaged(content)))
    try:
        outcome = load_data(Data.read({"kind": kind, "path": str(folder / name)})).checksum
    except dropsde.InputError as error:
        outcome = str(error)
    assert len(outcome) == 64 or str(folder) in outcome


TABLES = st.integers(2, 5).flatmap(
    lambda width: st.lists(
        st.lists(st.integers(-40_000, 40_000).map(lambda k: k / 4), min_size=width, max_size=width),
        min_size=2,
        max_size=12,
    )
)
STYLES = st.fixed_dictionaries(
    {
        "separator": st.sampled_from(",;\t| "),
        "mark": st.sampled_from(".,"),
        "number": st.sampled_from(["{}", "{:.2f}", "{:.7e}", "{:.9g}"]),
        "header": st.sampled_from(["none", "words", "index", "numbers", "comment"]),
        "title": st.sampled_from(["", "Mesures d'été\n", "# seed 3\n# run 4\n", "Run 7\n\n"]),
        "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "pack": st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    }
)


def written(table, separator, mark, number, header, title, quoting, newline, encoding, pack):
    rows = [[number.format(value).replace(".", mark) for value in row] for row in table]
    names = ["Größe", "a b", "A B", "µm", "€"][: len(table[0])]
    if header == "index" and separator != " ":
        rows = [["", *names], *([k, *row] for k, row in enumerate(rows))]
    elif header != "none":
        rows.insert(0, range(len(names)) if header == "numbers" else names)
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(rows)
    text = title + "# " * (header == "comment") + text.getvalue()
    return pack(text.replace("\n", newline).encode(encoding))


@settings(max_examples=200)
@given(TABLES, STYLES)
def test_a_table_reads_the_same_in_any_layout_or_the_key_to_set_is_named(
    tmp_path_factory, table, style
):
    assume(len(table) < 4 or not np.allclose(table[-1], np.sum(table[:-1], 0)))
    # Two words above two columns are their header, so numbers below them are data.
    assume((style["title"][:1], style["separator"], style["header"]) != ("M", " ", "numbers"))
    path = tmp_path_factory.mktemp("table") / "t.txt"
    path.write_bytes(written(table, **style))
    told = {
        "separator": style["separator"],
        "header": style["header"] not in ("none", "comment"),
        "skip": style["title"].count("\n"),
    }
    for keys in ({}, told):
        try:
            rows = load_data(Data.read({"kind": "table", "path": str(path)} | keys))
            outcome = np.hstack([rows.inputs, rows.targets]).tolist()
        except dropsde.InputError as error:
            outcome = str(error)
        refused = not keys and re.search(r"data\.(separator|header|skip)", str(outcome))
        assert outcome == table or refused
