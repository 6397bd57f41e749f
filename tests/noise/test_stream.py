import numpy as np
import pytest
import torch
from scipy import stats

from dropsde.noise.minibatches import Minibatches
from dropsde.noise.philox import philox, tensor_normals, tensor_words
from dropsde.noise.stream import Purpose, Stream
from tests.helpers import assert_close


def test_philox_gives_its_authors_known_answers():
    assert philox(0, 0, 0, 0, 0) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits_of_pi = 0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0x299F31D0_A4093822
    assert philox(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_normals_and_uniforms_have_their_laws():
    stream = Stream(0, Purpose.INIT)
    assert stats.kstest(stream.normal(200_000), "norm").pvalue > 0.01
    assert stats.kstest(stream.uniform(200_000), "uniform").pvalue > 0.01


def test_the_kernels_polynomials_match_the_library_functions():
    seed, step = 2**62 + 5, 2**33 + 1
    words = tensor_words(seed, Purpose.INIT, torch.tensor([3]), torch.tensor([step]), 10**5)
    expected = tensor_normals(words, torch.float64)[0, 0]
    assert_close(Stream(seed, Purpose.INIT, 3).normal(10**5, step=step), expected, 1e-12)


def test_every_part_of_the_address_gives_independent_numbers():
    streams = (
        Stream(0, Purpose.INIT),
        Stream(1, Purpose.INIT),
        Stream(0, Purpose.NOISE),
        Stream(0, Purpose.INIT, 1),
    )
    draws = [stream.normal(40_000) for stream in streams] + [streams[0].normal(40_000, step=1)]
    assert_close(np.corrcoef(draws), np.eye(5), 0.02)


def test_shuffles_are_uniform():
    orders = [Stream(0, Purpose.SHUFFLE).permutation(3, step) for step in range(60_000)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("first", [0, 3])
def test_an_epoch_sees_each_example_once(first):
    batches = Minibatches(0, [0], examples=10, size=4)
    rows, sizes = batches.rows(first, 3)[0], batches.sizes(first, 3)
    assert sizes.tolist() == [4, 4, 2]
    assert sorted(
        np.concatenate([row[:size] for row, size in zip(rows, sizes, strict=True)])
    ) == list(range(10))
