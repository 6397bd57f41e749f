import gzip
import pickle
import struct
import tarfile

import numpy as np
import pytest

import dropsde
from dropsde.data.source import load_data
from dropsde.scenario.data import Data
from tests.helpers import write_idx

RANDOM = np.random.default_rng(0)
PIXELS, LABELS = RANDOM.integers(0, 256, (6, 3072), np.uint8), np.arange(6, dtype=np.uint8)


def load(kind, path):
    return load_data(Data.read({"kind": kind, "path": str(path)}))


def test_idx_files_are_read_plain_gzipped_or_in_torchvisions_layout(tmp_path):
    pixels, labels = write_idx(tmp_path / "FashionMNIST/raw")
    write_idx(tmp_path / "MNIST/raw", seed=1)
    plain = load("fashion_mnist", tmp_path)
    assert np.array_equal(plain.train_images[:, 0], pixels)
    assert np.array_equal(plain.test_labels, labels)
    for file in (tmp_path / "FashionMNIST/raw").iterdir():
        (tmp_path / "FashionMNIST/raw" / f"{file.name}.gz").write_bytes(
            gzip.compress(file.read_bytes())
        )
        file.unlink()
    assert (
        load("fashion_mnist", tmp_path).checksum
        == plain.checksum
        != load("mnist", tmp_path).checksum
    )
    with pytest.raises(dropsde.InputError, match="holds mnist, not fashion_mnist"):
        load("fashion_mnist", tmp_path / "MNIST")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "t10k-images-idx3-ubyte",
            lambda content: content[:-5],
            "t10k-images-idx3-ubyte is truncated",
        ),
        (
            "train-labels-idx1-ubyte",
            lambda content: struct.pack(">II", 0x801, 3) + bytes(3),
            "has 3 labels",
        ),
        ("train-images-idx3-ubyte", lambda content: b"<html>" * 9, "is not an IDX file of images"),
        (
            "train-images-idx3-ubyte",
            lambda content: struct.pack(">4I", 0x803, *[2**20] * 3),
            "over 4 GiB",
        ),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, name, damage, message):
    write_idx(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(dropsde.InputError, match=message):
        load("mnist", tmp_path)


def python_2_pickle():
    """The opcodes of the official batches, whose pixels are one long string."""
    data = b"U\x04dataT" + struct.pack("<I", PIXELS.size) + PIXELS.tobytes()
    labels = b"U\x06labelsq\x06]q\x07(" + b"".join(b"K" + bytes([label]) for label in LABELS) + b"e"
    return b"\x80\x02}(" + data + labels + b"U\tfilenames](U\x01aK\x07eu."


BATCH = {b"batch_label": b"one", b"labels": LABELS.tolist(), b"data": PIXELS}
CIFAR = {
    "binary": (".bin", np.column_stack([LABELS, PIXELS]).tobytes()),
    "python 2": ("", python_2_pickle()),
    "protocol 2": ("", pickle.dumps(BATCH, 2)),
    "protocol 5": ("", pickle.dumps(BATCH, 5)),
}


@pytest.mark.parametrize(("suffix", "content"), CIFAR.values(), ids=CIFAR)
def test_cifar_is_read_from_a_folder_or_its_archive(tmp_path, suffix, content):
    (tmp_path / "batches").mkdir()
    for name in ("data_batch_1", "data_batch_2", "test_batch"):
        (tmp_path / "batches" / (name + suffix)).write_bytes(content)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "batches", "batches")
    for path in (tmp_path, tmp_path / "cifar.tar.gz"):
        images = load("cifar10", path)
        assert np.array_equal(images.test_images, PIXELS.reshape(6, 3, 32, 32))
        assert images.train_labels.tolist() == [*range(6)] * 2
    (tmp_path / "batches" / f"data_batch_2{suffix}").write_bytes(content[:-99])
    with pytest.raises(dropsde.InputError, match=r"data_batch_2.* is truncated"):
        load("cifar10", tmp_path)


def test_a_pickled_batch_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for name in ("data_batch_1", "test_batch"):
        (tmp_path / name).write_bytes(pickle.dumps(BATCH | {b"extra": Touch()}))
    assert len(load("cifar10", tmp_path).test_labels) == 6
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"{name}/{name}",
        lambda name: f"{name}/{name.replace('-idx', '.idx')}",
        lambda name: f"{name}.gz",
        lambda name: name.replace("-", "_"),
        lambda name: name.partition("-idx")[0],
    ],
)
def test_idx_files_are_found_however_they_were_unpacked(tmp_path, rename):
    pixels, _ = write_idx(tmp_path)
    for file in list(tmp_path.iterdir()):
        content, moved = file.read_bytes(), tmp_path / rename(file.name)
        file.unlink()
        moved.parent.mkdir(exist_ok=True)
        moved.write_bytes(content)
    for path in (tmp_path, moved):
        assert np.array_equal(load("mnist", path).train_images[:, 0], pixels)
    assert "12 training and 12 test images" in load("mnist", tmp_path).describe()


@pytest.mark.parametrize("protocol", range(6))
def test_a_batch_in_fortran_order_is_refused(tmp_path, protocol):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(BATCH, protocol))
    (tmp_path / "test_batch").write_bytes(
        pickle.dumps(BATCH | {b"data": np.asfortranarray(PIXELS)}, protocol)
    )
    with pytest.raises(dropsde.InputError, match=r"test_batch .*Fortran order"):
        load("cifar10", tmp_path)


def test_a_pickle_with_a_stray_backslash_is_refused_by_name(tmp_path):
    for name in ("data_batch_1", "test_batch"):
        (tmp_path / name).write_bytes(b"\x80\x02cmodule\nen\\code\n")
    with pytest.raises(dropsde.InputError, match="is not a CIFAR-10 batch"):
        load("cifar10", tmp_path)


@pytest.mark.parametrize("packed", [True, False])
def test_damage_within_a_cifar_archive_is_noticed(tmp_path, packed):
    """tarfile alone would pass a changed pixel, and a batch behind a broken header."""
    with tarfile.open(tmp_path / "whole.tar", "w") as archive:
        for name in ("test_batch.bin", "data_batch_1.bin", "data_batch_2.bin"):
            (tmp_path / name).write_bytes(b"\x01" + b"pix" * 1024)
            archive.add(tmp_path / name, name)
    content = (tmp_path / "whole.tar").read_bytes()
    assert len(load("cifar10", tmp_path / "whole.tar").train_labels) == 2
    if packed:
        content = gzip.compress(content + bytes(2**18), 0).replace(b"pixpix", b"pixpiy", 1)
    else:
        content = content.replace(b"data_batch_2", b"data_batch_3")
    (tmp_path / "damaged.tar").write_bytes(content)
    with pytest.raises(dropsde.InputError, match="not a whole CIFAR-10 archive"):
        load("cifar10", tmp_path / "damaged.tar")
