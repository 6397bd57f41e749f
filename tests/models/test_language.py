"""Text, and the transformer that learns it."""

import gzip
import unicodedata

import pytest
import torch

import dropsde
from dropsde.data.source import load_data
from tests.helpers import DESCENT, assert_close, last, objective_and_weights, run, scenario

TEXT = "Café, déjà vu;\nnaïve, déjà lu.\n" * 8


def settings_for(path, **data):
    return {
        "model": {"kind": "transformer", "width": 16, "layers": 1},
        "data": {"kind": "text", "path": path, "context": 5} | data,
        "criterion": "cross_entropy",
        "noise": "none",
        "dynamics": DESCENT | {"optimizer": "adam", "lr": 0.03},
    }


def read(path):
    return load_data(scenario(**settings_for(path)).data)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "t.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "t.txt"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        unicodedata.normalize("NFD", TEXT).encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["plain", "Windows", "UTF-16", "cp1252", "loose accents", "gzip"],
)
def test_a_text_is_the_same_however_it_was_saved(content, file):
    file.write_bytes(content)
    corpus = read(file)
    assert corpus.alphabet == "".join(sorted(set(TEXT)))
    assert "".join(corpus.alphabet[token] for token in corpus.tokens) == TEXT


def test_a_folder_is_its_texts_in_the_order_of_their_names(tmp_path):
    for name, text in {"b.TXT": "cd", "a.txt": "ab", "._a.txt": "x", "c.csv": "y"}.items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path).tokens.tolist() == [1, 2, 0, 3, 4]


def test_each_character_is_the_target_of_the_one_before_in_one_example_only(file):
    file.write_text("".join(map(chr, range(65, 116))))
    sample = objective_and_weights(2, **settings_for(file, test_fraction=0.3))[0].sample
    for part in sample.parts:
        assert torch.equal(part.targets, part.inputs + 1)
    targets = torch.cat([sample.train.targets, sample.test.targets], 1).flatten(1)
    assert targets.sort().values.tolist() == [list(range(1, 51))] * 2
    assert not torch.equal(*sample.test.inputs)


def test_it_learns_a_text_without_looking_ahead(file):
    results = run(**settings_for(file), replicas=1, record={"points": 2, "weights": True})
    assert last(results["accuracy"]) > 0.8
    network = dropsde.trained_module(results).requires_grad_(False)
    first, second = network(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


@pytest.mark.parametrize(
    ("content", "change", "message"),
    [
        (b"", {}, "fewer than two different|not plain text"),
        (b"%PDF-1.7", {}, "is a PDF document, not plain text. Save it as text"),
        (b"too short", {}, r"data\.context: .* too few"),
        (TEXT.encode(), {"criterion": "squared"}, "Set criterion: cross_entropy"),
        (TEXT.encode(), {"model": {"kind": "mlp", "width": 2}}, "mlp cannot read a text"),
        (TEXT.encode(), {"model": {"kind": "transformer", "width": 6}}, "must divide the width"),
        (TEXT.encode(), {"data": None}, "transformer needs a text"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_mistake_gets_its_remedy(content, change, message, file):
    file.write_bytes(content)
    with pytest.raises(dropsde.InputError, match=message):
        run(**settings_for(file) | change)
