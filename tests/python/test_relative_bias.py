"""relative_bias, held to a bias for each pair that is looked up in the same table."""

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from oarlock import Pattern


def inputs(pattern, heads=4, kv_heads=2, batch=2, dtype=np.float64):
    """q, k, v and grad."""
    rng = np.random.default_rng(0)
    of_queries, of_keys = (heads, pattern.shape[0]), (kv_heads, pattern.shape[1])
    shapes = of_queries, of_keys, of_keys, of_queries
    return [rng.standard_normal((batch, *shape, 4)).astype(dtype) for shape in shapes]


def both_ways(q, k, v, grad, pattern, **options):
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    return out, *ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern, **options)


def by_pairs(arrays, pattern, table, positions, **options):
    queries, keys = pattern.shape
    of_queries, of_keys = positions or (np.arange(queries) + keys - queries, np.arange(keys))
    rows, columns = pattern.to_mask().nonzero()
    size = table.shape[-1]
    entries = np.clip(of_keys[columns] - of_queries[rows] + size // 2, 0, size - 1)
    *results, dbias = both_ways(*arrays, pattern, bias=table[..., entries], **options)
    dtable = [np.bincount(entries, row, size) for row in np.atleast_2d(dbias)]
    return *results, np.reshape(dtable, table.shape)


def grid_positions(grid, spans):
    own = np.cumprod([1, *spans[:0:-1]])[::-1] @ np.indices(grid).reshape(len(grid), -1)
    return own, own


FAR = 2**30 - 1
CASES = {
    "causal": (Pattern.causal(300), 599, None),
    "clipped": (Pattern.full((90, 130)), 17, None),
    "more queries than keys": (Pattern.causal((130, 40), top_left=True), 65, None),
    "decoding": (Pattern.causal((1, 3000)), 4001, None),
    "dilated": (Pattern.window(200, 20, 3, 3), 41, None),
    "an image": (Pattern.neighborhood((19, 23), 7), 169, grid_positions((19, 23), (13, 13))),
    "a video": (Pattern.neighborhood((5, 9, 8), 3), 125, grid_positions((5, 9, 8), (5, 5, 5))),
    "falling positions": (Pattern.causal(70), 51, (-np.arange(70), np.arange(70) % 9 - 30)),
    "far positions": (Pattern.full(40), 5, (np.tile([FAR, -FAR], 20), np.repeat([-FAR, FAR], 20))),
    "a huge table": (Pattern.causal(50), 200_001, (np.arange(50), np.arange(50) * 4000 - 10**5)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("leading", "kv_heads"), [((), 2), ((4,), 4), ((4,), 1), ((1,), 4)])
def test_it_is_a_bias_that_is_looked_up(name, leading, kv_heads):
    pattern, size, positions = CASES[name]
    arrays = inputs(pattern, kv_heads=kv_heads)
    table = np.random.default_rng(1).standard_normal((*leading, size))
    options = {"softcap": 3.0, "scale": 0.7} if kv_heads == 2 else {}
    got = both_ways(*arrays, pattern, relative_bias=table, positions=positions, **options)
    for own, expected in zip(
        got, by_pairs(arrays, pattern, table, positions, **options), strict=True
    ):
        np.testing.assert_allclose(own, expected, atol=1e-10)


@pytest.mark.parametrize("has_pattern", [False, True])
def test_ranges_of_each_item_narrow_the_entries_in_use(has_pattern):
    pattern = Pattern.window((5, 400), 90, 2) if has_pattern else Pattern.full((5, 400))
    arrays, table = inputs(pattern), np.random.default_rng(1).standard_normal(799)
    ranges = np.array([[[300, 330]] * 5, [[0, 0]] + [[380, 399]] * 4])
    given = pattern if has_pattern else None
    got = both_ways(*arrays, given, relative_bias=table, key_range=ranges)
    for own, expected in zip(
        got, by_pairs(arrays, pattern, table, None, key_range=ranges), strict=True
    ):
        np.testing.assert_allclose(own, expected, atol=1e-10)


def test_minus_infinity_hides_a_distance():
    arrays = inputs(Pattern.full(50), dtype=np.float32)
    table = np.array([0, 0, -np.inf], np.float32)
    *got, dtable = both_ways(*arrays, None, relative_bias=table)
    for own, expected in zip(got, both_ways(*arrays, Pattern.causal(50)), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)
    assert dtable[2] == 0


def test_float64_takes_a_float32_table_as_it_is():
    pattern = Pattern.causal(70)
    table = np.linspace(-1, 1, 41, dtype=np.float32)
    *got, dtable = both_ways(*inputs(pattern), pattern, relative_bias=table)
    *wanted, exact = both_ways(*inputs(pattern), pattern, relative_bias=table.astype(float))
    np.testing.assert_equal([*got, dtable], [*wanted, exact.astype(np.float32)])
    assert dtable.dtype == np.float32


def test_16_bit_inputs_keep_a_float32_tables_precision():
    q = np.zeros((2, 1), ml_dtypes.bfloat16)
    v = np.array([[0], [1]], ml_dtypes.bfloat16)
    table = np.array([0, 1000, 1000 + np.log(3)], np.float32)
    out, *_, dtable = both_ways(q, q, v, v, None, relative_bias=table)
    assert (out[0, 0], dtable.dtype) == (0.75, np.float32)


def test_a_long_sum_for_a_clipped_entry_keeps_its_precision():
    pattern = Pattern.causal(3000)
    arrays = inputs(pattern, 1, 1, 1, np.float32)
    table = np.array([1, -1, 0.5, 0, 0])
    exact = both_ways(*(x.astype(float) for x in arrays), pattern, relative_bias=table)[-1]
    got = both_ways(*arrays, pattern, relative_bias=table.astype(np.float32))[-1]
    np.testing.assert_allclose(got, exact, atol=1e-5 * abs(exact).max())


def test_the_gradient_has_the_same_bits_for_any_number_of_threads():
    pattern = Pattern.causal(2500)
    arrays = inputs(pattern, 2, 1, 1, np.float32)
    table = np.linspace(-1, 1, 301, dtype=np.float32)
    results = set()
    for threads in (1, 2, 3, 7):
        ol.set_num_threads(threads)
        results.add(both_ways(*arrays, pattern, relative_bias=table)[-1].tobytes())
    assert len(results) == 1


def test_gradients_come_in_the_order_of_the_options_and_may_be_left_out():
    pattern = Pattern.causal(5)
    q, k, v, grad = inputs(pattern)
    options = {"bias": np.ones(15), "relative_bias": np.ones(3)}
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    given = grad, q, k, v, out, lse, pattern
    assert [x.shape for x in ol.sparse_attention_backward(*given, **options)[3:]] == [(15,), (3,)]
    assert ol.sparse_attention_backward(*given, **options, wanted=["dq"])[3:] == (None, None)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint64])
def test_positions_may_be_of_any_integer_type(dtype):
    x, table, positions = np.eye(3), np.arange(9.0), np.array([4, 0, 2])
    results = [
        ol.sparse_attention(x, x, x, relative_bias=table, positions=own)
        for own in (positions, positions.astype(dtype).repeat(2)[::2])
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"relative_bias": np.ones(4)},
            ValueError,
            "relative_bias has 4 entries, but must have an odd",
        ),
        ({"relative_bias": np.ones(0)}, ValueError, "relative_bias has 0 entries"),
        ({"relative_bias": np.ones((3, 3))}, ValueError, "relative_bias's number of heads"),
        ({"relative_bias": np.ones(3, int)}, TypeError, "relative_bias"),
        (
            {"relative_bias": None, "positions": np.arange(3)},
            ValueError,
            "relative_bias is missing",
        ),
        ({"positions": np.arange(4)}, ValueError, r"query_positions's number of queries .* is 4"),
        ({"positions": np.ones(3)}, TypeError, "query_positions"),
        ({"positions": (0, 1, 2)}, ValueError, "positions has 3 parts"),
        ({"positions": np.array([0, 2**30, 1])}, ValueError, r"positions\[1\] is 1073741824"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    x = np.ones((2, 3, 1))
    with pytest.raises(error, match=f"sparse_attention: .*{message}"):
        ol.sparse_attention(x, x, x, **{"relative_bias": np.ones(3)} | options)
