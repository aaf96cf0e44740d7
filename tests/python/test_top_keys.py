import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oarlock as ol
from dense import restrided


def block_scores(q, k, weights, relu, block_size, allowed):
    """[B, Hkv, Lq, blocks], with NaN for a block that has no key to choose."""
    groups = q.reshape(*k.shape[:2], -1, *q.shape[2:]).astype(float)
    dots = groups @ k[:, :, None].swapaxes(-1, -2).astype(float)
    terms = (np.maximum(dots, 0) if relu else dots) * weights.reshape(*groups.shape[:-1], 1)
    scores = np.where(allowed, terms.sum(2), np.nan)
    return np.fmax.reduceat(scores, np.arange(0, k.shape[2], block_size), -1)


def best(scores, count):
    expected = np.full((*scores.shape[:-1], count), -1)
    for row in np.ndindex(scores.shape[:-1]):
        order = np.argsort(-scores[row], kind="stable")[:count]
        chosen = np.sort(order[~np.isnan(scores[row][order])])
        expected[row][: len(chosen)] = chosen
    return expected


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_whole_numbers_give_the_best_blocks_and_ties_go_to_the_lower(data):
    def size(most):
        return data.draw(st.integers(1, most))

    queries, keys, kv_heads, group, width = size(20), size(900), size(2), size(5), size(35)
    count, block_size = size(70), data.draw(st.sampled_from([1, 1, 2, 7, 16, 50]))
    relu, causal = data.draw(st.tuples(st.booleans(), st.booleans()))
    dtype = data.draw(st.sampled_from([np.float32, np.float64, np.float16]))
    rng = np.random.default_rng(size(1000))
    q = rng.integers(-2, 3, (2, kv_heads * group, queries, width)).astype(dtype)
    k = rng.integers(-2, 3, (2, kv_heads, keys, width)).astype(dtype)
    k[..., 0][rng.random(k.shape[:3]) < 0.05] = np.nan
    weights = rng.integers(-1, 3, q.shape[:3]).astype(dtype)
    ranges = rng.integers(-keys, 2 * keys, (2, queries, 2)) + np.array([-keys, 0])
    key_mask, places = rng.random((2, keys)) < 0.9, np.arange(keys)
    allowed = (ranges[..., :1] <= places) & (places < ranges[..., 1:]) & key_mask[:, None]
    allowed = np.tril(allowed, keys - queries) if causal else allowed
    options = {"relu": relu, "block_size": block_size, "causal": causal}
    options |= {"weights": restrided(data, weights), "key_range": ranges, "key_mask": key_mask}
    got = ol.top_keys(restrided(data, q), restrided(data, k), count, **options)
    scores = block_scores(q, k, weights, relu, block_size, allowed[:, None])
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, best(scores, count))


@pytest.mark.parametrize(("queries", "keys"), [(1, 60_000), (300, 2000)])
@pytest.mark.parametrize("block_size", [1, 24])
@pytest.mark.parametrize("compute", ["float", "bfloat16"])
def test_real_scores_give_the_best_on_any_number_of_threads(queries, keys, block_size, compute):
    rng = np.random.default_rng(0)
    shapes = (1, 6, queries, 32), (1, 1, keys, 32), (1, 6, queries)
    q, k, weights = (rng.standard_normal(x).astype(ml_dtypes.bfloat16) for x in shapes)
    options = {"weights": weights, "relu": True, "block_size": block_size, "compute": compute}
    results = []
    for threads in (1, 2, 9):
        ol.set_num_threads(threads)
        results.append(ol.top_keys(q, k, 40, **options))
    assert all(np.array_equal(own, results[0]) for own in results)
    scores = block_scores(q, k, weights.astype(float), True, block_size, True)
    chosen = np.sort(np.take_along_axis(scores, results[0], -1))
    np.testing.assert_allclose(chosen, np.sort(scores)[..., -40:], atol=1e-4)


@pytest.mark.parametrize("step", [1, -1])
def test_scores_that_only_rise_or_only_fall(step):
    k = np.arange(5000.0)[::step, None]
    expected = np.arange(5000)[::step][-100:]
    assert ol.top_keys(np.ones((1, 1)), k, 100).tolist() == [sorted(expected)]


def test_minus_infinity_can_be_chosen_and_the_two_zeros_tie():
    k = np.array([[np.nan], [-np.inf], [-0.0], [0.0], [np.inf]])
    choices = [ol.top_keys(np.ones((1, 1)), k, count)[0].tolist() for count in (0, 2, 5)]
    assert choices == [[], [2, 4], [1, 2, 3, 4, -1]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"count": -1}, ValueError, "count is -1, but must not be negative"),
        ({"count": 2**31}, ValueError, "count is 2147483648, above the limit"),
        ({"count": 1.5}, TypeError, "count"),
        ({"block_size": -4}, ValueError, "block_size is -4"),
        ({"weights": np.ones((2, 5, 4))}, ValueError, "weights's number of heads"),
        ({"weights": np.ones(5, np.float16)}, TypeError, "weights is float16"),
        ({"k": np.ones((2, 3, 9, 3))}, ValueError, "k has 3 heads, which does not divide q's 4"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    arguments = {"q": np.ones((2, 4, 5, 3)), "k": np.ones((2, 2, 9, 3)), "count": 2}
    with pytest.raises(error, match=f"top_keys: .*{message}"):
        ol.top_keys(**arguments | change)
