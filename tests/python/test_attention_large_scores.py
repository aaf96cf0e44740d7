"""Rows whose lse is too large to hold their total."""

import math

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from dense import assert_same_bits, random_inputs, sparse
from oarlock import Pattern

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
SCATTERED = Pattern.from_mask(np.random.default_rng(1).random((150, 150)) < 0.03)
PATTERNS = {
    "panels": Pattern.causal(70),
    "panels and rows": Pattern.window(150, 20, 5) | SCATTERED,
    "dilated": Pattern.window(200, 12, 3, dilation=3),
    "a split row": Pattern.causal((1, 5000)),
    "a split panel": Pattern.causal((20, 3000)),
}


def column_sums(x):
    return np.apply_along_axis(math.fsum, 2, x.astype(float))


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [-300, -1e4, -1e9, 1e9, -1e308, 1e308])
def test_the_weights_of_a_padded_row_add_up_to_one(dtype, size):
    largest = float(ml_dtypes.finfo(dtype).max)
    pattern = Pattern.causal(32)
    bias = np.where(pattern.to_csr()[1] < 8, np.clip(size, -largest, largest), 0).astype(dtype)
    q, k, v, grad = random_inputs(pattern, dtype=dtype)
    dv = sparse(q, k, v, np.ones_like(grad), pattern, bias=bias)[4]
    np.testing.assert_allclose(column_sums(dv), 32, rtol=2 * epsilon(dtype))


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{"scale": 3e4}, {"scale": -1e18}, {"scale": 1e9, "softcap": 1e6}]
)
def test_the_weights_of_large_products_add_up_to_one(name, dtype, options):
    pattern = PATTERNS[name]
    q, k, v, grad = random_inputs(pattern, heads=3, kv_heads=1, size=40, dtype=dtype)
    k[:, :, 1::2] = k[:, :, ::2]  # So that rows have more than one top score.
    dv = sparse(q, k, v, np.ones_like(grad), pattern, **options)[4]
    np.testing.assert_allclose(column_sums(dv), 3 * q.shape[2], rtol=4 * epsilon(dtype))


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize(("dtype", "shift"), [(np.float32, -(2**20)), (np.float64, 2**48)])
def test_shifting_a_rows_scores_changes_none_of_its_gradients(name, dtype, shift):
    pattern = PATTERNS[name]
    q, k, v, grad = random_inputs(pattern, batch=2, heads=4, size=4, dtype=dtype)
    q, k = q.round(), k.round()  # Scores are then exact, shifted or not.
    rng = np.random.default_rng(2)
    bias = rng.integers(-2, 3, (4, pattern.nnz)).astype(dtype)
    is_shifted = rng.random((4, q.shape[2])) < [[0], [0.1], [0.5], [1]]
    shifts = (shift * is_shifted).repeat(np.diff(pattern.to_csr()[0]), axis=1).astype(dtype)
    grad_lse = rng.standard_normal(q.shape[:3]).astype(dtype)
    options = {"key_mask": rng.random(k.shape[2]) < 0.8, "dropout": 0.2, "seed": 3}

    def results(bias):
        out, lse = ol.sparse_attention(q, k, v, pattern, bias=bias, return_lse=True, **options)
        given = grad, q, k, v, out, lse, pattern
        return out, *ol.sparse_attention_backward(*given, bias=bias, grad_lse=grad_lse, **options)

    for got, expected in zip(results(bias + shifts), results(bias), strict=True):
        np.testing.assert_allclose(got, expected, atol=16 * epsilon(dtype) * abs(expected).max())


def test_a_merged_lse_keeps_the_share_of_the_other_keys():
    whole, half = Pattern.window((40, 60), 60, 60), Pattern.window((40, 30), 60, 60)
    q, k, v, grad = random_inputs(whole, dtype=np.float64)
    out, lse, _, dk, dv = sparse(q, k, v, grad, whole, bias=np.full(whole.nnz, 1e4))[:5]
    given = grad, q, k[:, :, :30], v[:, :, :30], out, lse, half
    got = ol.sparse_attention_backward(*given, bias=np.full(half.nnz, 1e4))
    np.testing.assert_allclose(got[1:3], [dk[:, :, :30], dv[:, :, :30]], atol=1e-10)


def test_a_large_row_leaves_the_bits_of_other_rows_alone():
    pattern = Pattern.causal(70)
    q, k, v, grad = random_inputs(pattern)
    before = sparse(q, k, v, grad, pattern)[2]
    q[:, :, 0] *= 1e9
    assert_same_bits([sparse(q, k, v, grad, pattern)[2][:, :, 1:]], [before[:, :, 1:]])
