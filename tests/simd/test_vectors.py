"""The kernels' building blocks against NumPy. `make test-avx2` tries the whole kernels."""

import os
import subprocess
import sys

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_features

from dropsde.simd.exponential import exp, tanh
from dropsde.simd.kernel import kernel
from dropsde.simd.matrices import (
    add_inner_column,
    add_inner_products,
    add_product,
    multiply,
    multiply_row,
)
from dropsde.simd.sorting import BLOCK, sort
from dropsde.simd.sparse import Entries, list_entries, multiply_entries
from dropsde.simd.vector import WIDE, load_wide, store

RANDOM = np.random.default_rng(0)


@kernel
def sort_keys(keys):
    sort(keys)


@kernel
def products(left, right, product, gram):
    (rows, terms), length = left.shape, right.shape[1]
    factors = (left, 0, terms, 1), (right, 0, WIDE, length)
    multiply((product, 0, length), *factors, (rows, length // WIDE, terms))
    factors = (product, 0, length, WIDE), (right, 0, length, WIDE)
    add_inner_products((gram, 0, terms), *factors, (rows, terms, length // WIDE))


@kernel
def products_of_other_shapes(left, right, twice, inner):
    (rows, terms), length = left.shape, right.shape[1]
    factors = (left, 0, terms, 1), (right, 0, WIDE, length)
    multiply_row((twice, 0, length), *factors, (rows, length // WIDE, terms))
    add_product((twice, 0, length), *factors, (rows, length // WIDE, terms))
    factors = (twice, 0, length, WIDE), (right, 0, 0, WIDE)
    add_inner_column((inner, 0, 1), *factors, (rows, 1, length // WIDE))


@kernel
def sparse_product(out, entries, left, right, shape, adds):
    rows, columns, terms = shape
    list_entries(entries, (left, 0, terms, 1), rows, terms)
    multiply_entries((out, 0, columns), entries, (right, 0, columns), shape, adds)


@kernel
def exp_and_tanh(x, out):
    for i in range(0, len(x), WIDE):
        store(out, (0, i), exp(load_wide(x, i)))
        store(out, (1, i), tanh(load_wide(x, i)))


def test_keys_of_any_number_and_sign_are_sorted():
    for count in (WIDE, *(BLOCK * blocks for blocks in (1, 2, 3, 5, 8, 11, 70))):
        for limit in (3, 2**31):
            keys = RANDOM.integers(-limit, limit, count, np.int32)
            expected = np.sort(keys)
            sort_keys(keys)
            assert np.array_equal(keys, expected)


def test_products_are_right_with_whole_blocks_and_with_their_remainders():
    for rows, terms, vectors in ((1, 1, 1), (4, 4, 4), (7, 9, 5)):
        shapes = (rows, terms), (terms, vectors * WIDE), (rows, vectors * WIDE), (rows, terms)
        left, right, product, gram = (RANDOM.integers(-5, 6, each).astype("f") for each in shapes)
        expected = gram + left @ right @ right.T
        products(left, right, product, gram)
        assert np.array_equal(product, left @ right)
        assert np.array_equal(gram, expected)


def test_blocks_of_every_shape_give_the_same_products():
    for rows, terms, vectors in ((1, 1, 1), (9, 3, 7), (15, 5, 6)):
        shapes = (rows, terms), (terms, vectors * WIDE), (rows, vectors * WIDE), (rows,)
        left, right, twice, inner = (RANDOM.integers(-5, 6, shape).astype("f") for shape in shapes)
        expected = inner + 2 * left @ right @ right[0]
        products_of_other_shapes(left, right, twice, inner)
        assert np.array_equal(twice, 2 * left @ right)
        assert np.array_equal(inner, expected)


def test_a_product_that_skips_zeros_is_right_and_keeps_nan():
    for rows, terms, vectors in ((2, 1, 1), (5, 48, 14), (4, 101, 13), (3, 49, 8)):
        shapes = (rows, terms), (terms, vectors * WIDE), (rows, vectors * WIDE)
        left, right, out = (RANDOM.integers(-5, 6, shape).astype("f") for shape in shapes)
        left *= RANDOM.random(left.shape) < np.linspace(0, 1, rows)[:, None]
        left[-1, -1] = np.nan if rows == 3 else 1
        entries, shape = Entries.allocate(rows, terms, left.dtype), (*out.shape, terms)
        for adds in (False, True):
            sparse_product(out.ravel(), entries, left.ravel(), right.ravel(), shape, adds)
            np.testing.assert_array_equal(out, (1 + adds) * left @ right)


def test_exp_and_tanh_keep_their_relative_precision_and_pass_nan_on():
    sizes = np.geomspace(1e-20, 59, 20 * WIDE - 1)
    x = np.float32([*sizes, *-sizes, 0, np.nan])
    out = np.empty((2, len(x)), np.float32)
    exp_and_tanh(x, out)
    np.testing.assert_allclose(out, [np.exp(x.astype(float)), np.tanh(x.astype(float))], 5e-7)


@pytest.mark.skipif(not get_host_cpu_features().get("avx512f"), reason="nothing to take away")
def test_all_of_this_holds_without_avx512():
    lesser = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    command = [sys.executable, "-m", "tests.simd.test_vectors"]
    subprocess.run(command, env=os.environ | lesser, check=True)


if __name__ == "__main__":
    test_keys_of_any_number_and_sign_are_sorted()
    test_products_are_right_with_whole_blocks_and_with_their_remainders()
    test_blocks_of_every_shape_give_the_same_products()
    test_a_product_that_skips_zeros_is_right_and_keeps_nan()
    test_exp_and_tanh_keep_their_relative_precision_and_pass_nan_on()
