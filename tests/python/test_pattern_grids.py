"""Neighbourhoods, patterns from rules, and complements."""

import pickle

import numpy as np
import pytest

import oarlock as ol
from neighborhoods import neighborhood_mask, random_axes
from oarlock import Pattern

SHAPES = [(1, 1), (12, 12), (5, 17), (17, 5), (0, 4), (4, 0), (2100, 2200)]


def assert_pairs(pattern, mask):
    np.testing.assert_array_equal(pattern.to_mask(), mask)
    assert pattern.nnz == mask.sum(axis=(-1, -2)).max(initial=0)
    assert pickle.loads(pickle.dumps(pattern)) == pattern == Pattern.from_mask(mask)


@pytest.mark.parametrize(
    ("options", "starts", "counts"),
    [
        ({"kernel_size": 3}, [0, 0, 1, 2, 3, 4, 4], [3] * 7),
        ({"kernel_size": 4}, [0, 0, 0, 1, 2, 3, 3], [4] * 7),
        ({"kernel_size": 3, "dilation": 2}, [0, 1, 0, 1, 2, 1, 2], [3] * 7),
        ({"kernel_size": 3, "stride": 2}, [0, 0, 2, 2, 4, 4, 4], [3] * 7),
        ({"kernel_size": 3, "causal": True}, [0, 0, 0, 1, 2, 3, 4], [1, 2, 3, 3, 3, 3, 3]),
        (
            {"kernel_size": 3, "stride": 2, "causal": True},
            [0, 0, 1, 1, 3, 3, 4],
            [1, 2, 2, 3, 2, 3, 3],
        ),
    ],
)
def test_windows_along_one_axis(options, starts, counts):
    mask = Pattern.neighborhood(7, **options).to_mask()
    assert (mask.argmax(1).tolist(), mask.sum(1).tolist()) == (starts, counts)


@pytest.mark.parametrize("seed", range(60))
def test_neighborhoods_follow_nattens_definition(seed):
    rank = seed % 3 + 1
    axes = random_axes(np.random.default_rng(seed), rank, [40, 20, 8][rank - 1])
    assert_pairs(Pattern.neighborhood(*axes), neighborhood_mask(*axes))


def test_a_video_of_a_million_tokens_is_stored_in_a_few_numbers():
    grid, kernel_size = (64, 128, 128), (9, 33, 33)
    pattern = Pattern.neighborhood(grid, kernel_size)
    assert pattern.nnz == 2**20 * 9 * 33 * 33
    assert len(pickle.dumps(pattern)) < 1000
    keys = pickle.loads(pickle.dumps(pattern)).select([2**20 - 1], np.arange(2**20)).used_keys()
    np.testing.assert_array_equal(keys, np.arange(2**20).reshape(grid)[-9:, -33:, -33:].ravel())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (((8, 5), 7), ValueError, "kernel_size is 7 along axis 1, but must be from 1 to 5"),
        ((8, 3, 3), ValueError, "dilation is 3 along axis 0, but must be from 1 to 2"),
        ((8, 3, 1, 4), ValueError, "stride is 4 along axis 0, but must be from 1 to 3"),
        ((8, 0), ValueError, "kernel_size is 0"),
        (((2, 2, 2, 2), 1), ValueError, "grid has 4 axes, but must have from 1 to 3"),
        (((2**20, 2**20), 1), ValueError, "size is 1048576 along axis 1"),
        (((8, 8), (3, 3, 3)), ValueError, r"kernel_size has 3 values, .* grid \[8, 8\]"),
        ((8, 2.5), TypeError, "kernel_size"),
        ((8, 3, 1, 1, "no"), TypeError, "causal"),
    ],
)
def test_a_bad_neighborhood_is_refused(arguments, error, message):
    with pytest.raises(error, match=f"Pattern.neighborhood: .*{message}"):
        Pattern.neighborhood(*arguments)


@pytest.mark.parametrize("shape", SHAPES)
def test_full_top_left_and_rules(shape):
    i, j = np.indices(shape)
    assert_pairs(Pattern.full(shape), j >= 0)
    assert_pairs(Pattern.causal(shape, top_left=True), j <= i)
    assert_pairs(Pattern.from_rule(lambda i, j: (i - j) % 7 < i % 3, shape), (i - j) % 7 < i % 3)
    assert_pairs(Pattern.from_rule(lambda _, j: j < 3, shape), j < 3)


def test_a_rule_sees_only_a_strip_at_a_time():
    sizes = []

    def rule(i, j):
        sizes.append(i.size * j.size)
        return i == j

    assert Pattern.from_rule(rule, 5000) == Pattern.window(5000, 0)
    assert (sum(sizes), max(sizes) < 10**6) == (5000**2, True)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda i, j: i - j, TypeError, "rule returned int64, but must return booleans"),
        (lambda i, j: None, TypeError, "rule returned NoneType"),
        (lambda i, j: (i < j).T, ValueError, r"shape \[4, 3\] .* must return \[3, 4\]"),
        (lambda i, j: (i < j)[0], ValueError, r"shape \[4\]"),
        (np.ones((3, 4), bool), TypeError, "rule is of type ndarray"),
    ],
)
def test_a_bad_rule_is_refused(rule, error, message):
    with pytest.raises(error, match=f"Pattern.from_rule: .*{message}"):
        Pattern.from_rule(rule, (3, 4))


@pytest.mark.parametrize("shape", [(12, 12), (5, 17), (17, 5), (0, 4), (4, 0), (300, 400)])
def test_complements_and_differences(shape):
    scattered = Pattern.from_mask(np.random.default_rng(0).random((2, *shape)) < 0.2)
    dilated = [Pattern.window(shape, 9, 4, dilation) for dilation in (2, 5)]
    mixed = (dilated[0] | dilated[1]) & Pattern.causal(shape, top_left=True)
    patterns = [scattered, *dilated, mixed, ~mixed | Pattern.window(shape, 1)]
    for a in patterns:
        assert_pairs(~a, ~a.to_mask())
        assert ~~a == a
        for b in patterns:
            assert_pairs(a - b, a.to_mask() & ~b.to_mask())


def test_a_difference_never_lists_the_complement():
    length = 1_000_000
    kept = Pattern.window(length, 5) - Pattern.window(length, length, dilation=3)
    assert kept.nnz == sum(length - lag for lag in (1, 2, 4, 5))
    assert len(kept.to_csr()[1]) == kept.nnz


def test_a_difference_names_itself():
    with pytest.raises(ValueError, match=r"Pattern - Pattern: the shapes are \[3, 3\] and"):
        Pattern.causal(3) - Pattern.causal(4)


@pytest.mark.parametrize("seed", range(12))
def test_attention_on_a_grid_is_that_of_its_mask(seed):
    rng = np.random.default_rng(seed)
    axes = random_axes(rng, *[(2, 30), (3, 10)][seed % 2])
    mask = neighborhood_mask(*axes)
    q, grad = rng.standard_normal((2, seed % 3 + 1, len(mask), 4))
    k, v = rng.standard_normal((2, 1, len(mask), 4))
    weights = np.exp(q @ k[0].T / 2) * mask
    weights /= weights.sum(2, keepdims=True)
    pattern = Pattern.neighborhood(*axes)
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True)
    np.testing.assert_allclose(out, weights @ v, atol=1e-12)
    dv = ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern)[2]
    np.testing.assert_allclose(dv[0], np.einsum("hij,hid->jd", weights, grad), atol=1e-11)
