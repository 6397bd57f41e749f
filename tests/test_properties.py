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
import pytest
import xarray as xr
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import dropsde
from dropsde.data.source import load_data
from dropsde.registry import BASELINES
from dropsde.scenario.data import Data
from dropsde.scenario.loading import BUNDLED_FOLDER, parse
from tests.data.test_images import BATCH
from tests.data.test_ratings import VARIANTS
from tests.helpers import write_idx

SMALL = st.integers(1, 4)
LEVEL = st.sampled_from([1e-6, 0.05, 0.5, 30])
CHANCE = st.sampled_from([0, 0.3, 0.99])


def block(kind, optional=None, **required):
    return st.fixed_dictionaries({"kind": st.just(kind)} | required, optional=optional)


TARGET = st.one_of(
    st.fixed_dictionaries({"shape": st.tuples(SMALL, SMALL), "rank": st.just(1)}),
    st.sampled_from([{"matrix": [[0, 0]]}, {"matrix": [[1, 2], [3, 4]]}]),
)
MODELS = st.one_of(
    block(
        "student_teacher",
        {"dim": SMALL, "samples": SMALL, "mirrored": st.booleans(), "beta": LEVEL},
        width=SMALL,
    ),
    block("matrix_sensing", {"samples": SMALL}, width=SMALL, target=TARGET),
    block("matrix_completion", {"samples": SMALL}, width=SMALL, target=TARGET),
    block("linear", {"width": SMALL, "bias": st.booleans()}, samples=SMALL, test_samples=SMALL),
    block(
        "mlp",
        {"depth": SMALL, "activation": st.sampled_from(["tanh", "linear"])},
        width=SMALL,
        samples=SMALL,
        test_samples=SMALL,
    ),
)
NOISES = st.one_of(
    block("none"),
    block("bernoulli", {"per": st.sampled_from(["batch", "example"])}, p=CHANCE),
    block("gaussian", sigma=LEVEL),
    block("ou", gamma=LEVEL, sigma=st.just(0) | LEVEL),
    block("telegraph", gamma=LEVEL, p=CHANCE),
)
DYNAMICS = st.one_of(
    block(
        "flow",
        {"method": st.just("heun"), "rate": LEVEL},
        dt=st.sampled_from([0.05, 9]),
        duration=st.just(0.3),
    ),
    block("descent", {"batch_size": SMALL, "max_norm": LEVEL}, lr=LEVEL, steps=st.integers(1, 9)),
)
SCENARIOS = st.fixed_dictionaries(
    {
        "model": MODELS,
        "noise": NOISES,
        "dynamics": DYNAMICS,
        "replicas": st.integers(1, 3),
        "device": st.just("cpu"),
    },
    optional={
        "record": st.fixed_dictionaries({"points": st.integers(2, 5), "weights": st.booleans()}),
        "baselines": st.lists(st.sampled_from(list(BASELINES)), max_size=2),
        "engine": st.sampled_from(["fused", "torch"]),
        "sweep": st.sampled_from([{"model.width": [2, 4]}, {"seed": [3, 1]}]),
        "cases": st.dictionaries(
            st.sampled_from(["a", "$b", "=c"]),
            st.fixed_dictionaries({}, optional={"model": MODELS, "noise": NOISES}),
            max_size=2,
        ),
    },
)


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(SCENARIOS)
def test_any_scenario_runs_or_is_refused_and_its_resolved_text_reproduces_it(
    tmp_path_factory, document
):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dropsde.runner.baselines.slow_flow._DESCENT_STEPS", 250)
        patch.setattr("dropsde.theory.manifold.path._MAX_EVALUATIONS", 20)
        try:
            results = dropsde.run(document, folder, figures=False)
        except dropsde.InputError as error:
            refusal = str(error)
        else:
            refusal = None
            again = dropsde.run(
                dropsde.load(folder / "scenario.yaml", {"analyses": []}), quiet=True
            )
    if refusal:
        assert len(refusal) < 300
        return
    assert "failed" not in results.attrs["problems"]
    assert "Could not be computed" not in (folder / "report.html").read_text(encoding="utf-8")
    xr.testing.assert_equal(again.to_dataset(), results.to_dataset())
    assert dropsde.plot(results)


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
