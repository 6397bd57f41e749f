import functools
import hashlib
import http.server
import os
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

import dropsde
from dropsde.data import ratings
from dropsde.data.download import Remote
from dropsde.scenario.data import Data

ROWS = ["1,10,4.0,964982703", "1,30,3.5,964981247", "7,10,5,964982224", "3,20,0.5,964983815"]
BODY = "\n".join(ROWS) + "\n"
CLEAN = "userId,movieId,rating,timestamp\n" + BODY


def load(**settings):
    return ratings.load_ratings(Data.read({"kind": "ratings"} | settings))


def read(folder, text, **settings):
    path = folder / "my ratings.txt"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load(path=str(path), **settings)


def assert_is_clean(table):
    assert table.pairs.tolist() == [[0, 0], [0, 1], [1, 0], [2, 2]]
    assert table.values.tolist() == [4, 3.5, 5, 0.5]
    assert table.shape == (3, 3)


VARIANTS = {
    "latest": CLEAN,
    "100K": BODY.replace(",", "\t"),
    "10M": BODY.replace(",", "::"),
    "spaces": BODY.replace(",", "  "),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted commas": CLEAN.replace("3.5", '"3,5"').replace("0.5", '"0,5"').replace("4.0", "4"),
    "titles": "My ratings, as of May, 2024\nExported,,,\n\n" + CLEAN,
    "title without a header": "My ratings\n\n" + BODY,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "padding": CLEAN.replace(",", " , ").replace("1 , 30", "1, 30"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "many trailing separators": CLEAN.replace("5\n", "5,,,\n"),
    "separators in a note": CLEAN.replace("timestamp", "genres")
    .replace(",9649", ',"A;B;C|')
    .replace("\n", '"\n')
    .replace('genres"', "genres"),
    "bars and decimal commas": CLEAN.replace(",", "|").replace(".", ","),
    "dates with spaces": CLEAN.replace(",9649", ",10 Mar 2021 "),
    "text ids and dates": "a,W,4,*\na,X,3.5,*\nb,W,5,*\nc,Y,.5,*".replace("*", "10 Mar 2021"),
    "ids with numbers": "Ann 1\tW\t4\nAnn 1\tX\t3.5\nAnn 2\tW\t5\nAnn 3\tY\t.5",
    "row names": '"user" "item" "rating"\n"1" 1 10 4\n"2" 1 30 3.5\n"3" 7 10 5\n"4" 3 20 0.5',
    "quoted line break": CLEAN.replace("964981247", '"one\n2,3,4,5"'),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.replace("7,", "é,").replace("\n3,", "\nè,").encode("cp1252"),
    "leading zeros": BODY.replace("7,", "01,"),
    "text ids": 'Rating,Note,ITEM,User ID\n4,,"Up, 2",Zoë\n3.5,x,NA,Zoë\n5,,"Up, 2",007\n.5,,b,7',
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_every_layout_gives_the_clean_table(tmp_path, text):
    assert_is_clean(read(tmp_path, text))


@pytest.mark.parametrize("columns", [("Who", "what", "n"), (2, 1, 3)])
def test_columns_can_be_named_or_numbered(tmp_path, columns):
    text = "what,who,n\n10,1,4\n30,1,3.5\n10,7,5\n20,3,0.5"
    assert_is_clean(
        read(tmp_path, text, columns=dict(zip(("user", "item", "rating"), columns, strict=True)))
    )


def test_a_folder_and_a_zip_are_searched(tmp_path):
    (tmp_path / "ml-1m").mkdir()
    (tmp_path / "ml-1m/ratings.dat").write_text(VARIANTS["10M"])
    with zipfile.ZipFile(tmp_path / "ml.zip", "w") as archive:
        archive.writestr("ml-100k/README", "words")
        archive.writestr("ml-100k/u.data", VARIANTS["100K"])
    for path in (tmp_path, tmp_path / "ml-1m", tmp_path / "ml.zip"):
        assert_is_clean(load(path=str(path)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3.5", "good"), "line 3: rating is 'good'"),
        (
            "Title\n\n" + CLEAN.replace("\n3,", "\n\n3,").replace("0.5", "inf"),
            "line 8: rating is 'inf'",
        ),
        (CLEAN.replace("3.5", ""), "line 3: rating is empty"),
        (CLEAN.replace("3.5", "3,5"), "line 3: has 5 fields"),
        (CLEAN.replace("4.0", "4,0,0"), "line 2: has 6 fields"),
        (CLEAN.replace("7,10,", "7,"), "line 4: has 3 fields"),
        (BODY.replace("1,10,", "1,"), "line 1: has 3 fields"),
        (CLEAN.replace("7,", '"7,'), "line 4: a quotation mark"),
        (CLEAN.replace("rating", "mark"), "cannot tell the rating column.*data.columns.rating"),
        ("user;item;rating\n1;1;1,250\n1;2;3\n", "line 2: '1,250' may have a decimal mark"),
        (CLEAN.encode("utf-16-le"), "Save the table as CSV in UTF-8"),
        ("5,3,0,1\n4,0,0,1\n1,1,0,5\n1,0,4,4\n", "looks like a matrix"),
        ("0.5,1.5,2\n4.5,2.5,1\n1.5,1,3\n", "looks like a matrix"),
        ("user,Up,Jaws,Big\nAnn,1,,3\nBo,,4,5\n", "one user, one item and one rating"),
        ("7 7 7\n" + "".join(f"{k} {k} 3\n" for k in range(7)), "line 1: .*count.*data.skip"),
        ("".join(f"{k},{k},2\n" for k in range(20)) + "Total,190,40", "line 21: .*total"),
        ("u i r tags\na b 4 5,6,7\nc d 3 1,2,3\n", "separated by ',' or ' '.*data.separator"),
        ("user,item,rating\n", "no rows of data"),
        ("", "no rows of at least 3 columns"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(dropsde.InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("decimal", "value"), [("comma", 1.25), ("point", 1250)])
def test_an_ambiguous_mark_is_settled_by_the_scenario(tmp_path, decimal, value):
    assert read(tmp_path, "user;item;rating\n1;1;1,250\n", decimal=decimal).values == [value]


def test_paths_are_relative_to_the_scenario_file(tmp_path):
    (tmp_path / "ratings.csv").write_text(CLEAN)
    text = (
        "model: {kind: matrix_completion, width: 2}\ndynamics: {kind: descent, lr: 1, steps: 1}\n"
    )
    (tmp_path / "s.yaml").write_text(text + "data: {kind: ratings, path: ratings.csv}")
    assert_is_clean(ratings.load_ratings(dropsde.load(tmp_path / "s.yaml").data))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a stand-in for ml-1m on loopback."""
    with zipfile.ZipFile(tmp_path / "ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/ratings.dat", VARIANTS["10M"])
    checksum = hashlib.sha256((tmp_path / "ml-1m.zip").read_bytes()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{running.server_port}/ml-1m.zip"
        monkeypatch.setitem(ratings.MOVIELENS, "ml-1m", Remote(url, f"sha256:{checksum}"))
        monkeypatch.setenv("DROPSDE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield running
        running.shutdown()


def test_a_named_set_is_downloaded_once(server, tmp_path):
    assert_is_clean(load(name="ML-1M"))
    (tmp_path / "ml-1m.zip").unlink()
    assert np.array_equal(load(name="ml-1m").values, [4, 3.5, 5, 0.5])


def test_a_download_with_the_wrong_checksum_is_not_kept(server, tmp_path):
    (tmp_path / "ml-1m.zip").write_bytes(b"something else")
    with pytest.raises(dropsde.InputError, match="wrong checksum"):
        load(name="ml-1m")
    assert not list((tmp_path / "cache").iterdir())


def test_offline_the_error_says_what_to_get_and_where_to_put_it(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(dropsde.InputError, match=r"Get http.*ml-1m.zip .* at .*cache/ml-1m.zip"):
        load(name="ml-1m")


def test_a_failed_download_is_tried_again(server):
    handler, requests = server.RequestHandlerClass, []

    def hang_up_twice(*arguments):
        requests.append(arguments)
        return handler(*arguments) if len(requests) > 2 else None

    server.RequestHandlerClass = hang_up_twice
    assert_is_clean(load(name="ml-1m"))
    assert len(requests) == 3


@pytest.mark.skipif(os.name != "posix", reason="Only POSIX has a umask.")
def test_the_cache_respects_the_umask(server, tmp_path):
    load(name="ml-1m")
    (tmp_path / "plain").touch()
    assert (tmp_path / "cache/ml-1m.zip").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_rows_with_missing_values_are_dropped_and_counted(tmp_path):
    table = read(tmp_path, CLEAN + "9,99,NA,1\n,98,4,1\n", missing="drop")
    assert_is_clean(table)
    assert table.describe() == (
        "Read 4 ratings (rating) from 0.5 to 5, by 3 users (userId) of 3 items (movieId), "
        "and left out 2 with missing values."
    )


def test_the_ratings_of_one_pair_become_one_with_their_mean(tmp_path):
    table = read(tmp_path, "user,item,rating\na,x,1\nb,x,5\na,x,4\na,y,2\nb,x,5\n")
    assert (table.pairs.tolist(), table.values.tolist()) == ([[0, 0], [1, 0], [0, 1]], [2.5, 5, 2])
    assert "in 2 more rows, have their mean rating" in table.describe()
