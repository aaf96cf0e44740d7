"""What the table of cases cannot show of chosen keys and key_range on a GPU."""

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from closeness import assert_close
from oarlock import Pattern

rng = np.random.default_rng(0)
Q, K = rng.standard_normal((4, 6, 8), np.float32), rng.standard_normal((2, 50, 8), np.float32)


def inputs(dtype, heads, queries, keys, size=8, batch=1, kv_heads=1):
    """q, k, v and grad."""
    rng = np.random.default_rng(0)
    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)
    return [rng.standard_normal((batch, *shape, size)).astype(dtype) for shape in shapes]


def selected(q, k, v, grad, indices, **options):
    out, lse = ol.selected_attention(q, k, v, indices, return_lse=True, **options)
    return out, lse, *ol.selected_attention_backward(grad, q, k, v, out, lse, indices, **options)


def ranged(q, k, v, grad, **options):
    out, lse = ol.sparse_attention(q, k, v, return_lse=True, **options)
    return out, lse, *ol.sparse_attention_backward(grad, q, k, v, out, lse, **options)


def assert_as_on_the_cpu(run, function, *arguments, **options):
    assert_close(run(function, *arguments, **options), function(*arguments, **options))


# Heads, queries, keys, the block's size, and how many each query chooses.
CHOICES = {
    "tokens, in several panels": (4, 70, 300, 1, 9),
    "no grouped heads": (1, 140, 200, 1, 2),
    "a group that divides no panel": (6, 45, 260, 7, 4),
    "more heads than a panel has rows": (130, 2, 60, 4, 3),
    "blocks longer than a panel": (2, 40, 500, 200, 2),
    "pieces that start within a block": (4, 1, 1500, 100, 9),
    "pieces of a key's queries": (1, 600, 20, 16, 1),
    "a block longer than the keys": (2, 5, 30, 1000, 2),
}


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("causal", [False, True])
def test_each_kind_of_chosen_plan(run, plan_type, name, causal):
    heads, queries, keys, block_size, count = CHOICES[name]
    rng = np.random.default_rng(0)
    indices = rng.integers(-1, -(-keys // block_size), (1, 1, queries, count))
    arrays = inputs(plan_type, heads, queries, keys)
    assert_as_on_the_cpu(run, selected, *arrays, indices, block_size=block_size, causal=causal)


@pytest.mark.parametrize("seed", range(16))
def test_mixtures_of_choices(run, plan_type, seed):
    rng = np.random.default_rng(seed)
    group, queries, keys, count = map(int, rng.integers(1, [6, 40, 300, 6]))
    block_size, size = int(rng.choice([1, 3, 16, 70])), 72 if seed % 4 == 3 else 8
    arrays = inputs(np.float64 if size > 8 else plan_type, 2 * group, queries, keys, size, 2, 2)
    lists = rng.choice([1, 2]), rng.choice([1, 2, 2 * group])
    indices = rng.integers(-1, -(-keys // block_size), (*lists, queries, count))
    options = {
        "key_range": np.sort(rng.integers(-9, keys + 9, (rng.choice([1, 2]), queries, 2))),
        "key_mask": rng.random((2, keys)) < 0.8,
        "dropout": 0.3,
        "causal": True,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    assert_as_on_the_cpu(run, selected, *arrays, indices, block_size=block_size, seed=3, **options)


def test_choices_that_lie_far_apart(run, plan_type):
    q, k, v, _ = inputs(plan_type, 4, 3, 400_000, 1)
    indices = np.array([[5, 399_999, 140_000], [131_072, 5, 131_071], [399_999, -1, 399_999]])
    arguments = q, k, v, indices[None, None]
    assert_as_on_the_cpu(run, ol.selected_attention, *arguments, return_lse=True)


def test_a_nan_reaches_only_the_queries_that_chose_it(run, plan_type):
    q, k, v, grad = inputs(plan_type, 4, 20, 90)
    v[..., 41, 0] = np.nan
    indices = np.random.default_rng(0).integers(0, 9, (1, 1, 20, 2))
    assert_as_on_the_cpu(run, selected, q, k, v, grad, indices, block_size=10, causal=True)


@pytest.mark.parametrize("queries", [2, 30])
def test_the_weights_of_huge_scores_add_up_to_one(run, queries):
    q, k, v, _ = inputs(np.float32, 4, queries, 90)
    indices = np.random.default_rng(0).integers(0, 9, (1, 1, queries, 3))
    dv = run(selected, q, k, v, np.ones_like(q), indices, block_size=7, scale=1e9)[4]
    np.testing.assert_allclose(dv.sum(2), 4 * queries, rtol=1e-6)


@pytest.mark.parametrize("size", [264, 512])
@pytest.mark.parametrize(("heads", "queries"), [(16, 5), (70, 1)])
def test_wide_keys_that_are_the_values_too(run, size, heads, queries):
    def attend(q, k, indices):
        return ol.selected_attention(q, k, k, indices, return_lse=True)

    q, k, _, _ = inputs(ml_dtypes.bfloat16, heads, queries, 100, size)
    indices = np.random.default_rng(0).integers(0, 100, (1, 1, queries, 20))
    assert_as_on_the_cpu(run, attend, q, k, indices)


def ranges_of(name, queries, keys):
    ends = np.arange(queries) + keys - queries + 1
    firsts = {"causal": 0 * ends, "window": ends - 290, "documents": ends // 170 * 170}
    if name in firsts:
        return np.stack([firsts[name], ends], 1)
    return np.random.default_rng(0).integers(0, keys, (queries, 2))


@pytest.mark.parametrize("name", ["causal", "window", "documents", "scattered"])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 330, 420), (4, 1, 900), (3, 50, 300)])
def test_each_kind_of_range(run, plan_type, name, heads, queries, keys):
    arrays = inputs(plan_type, heads, queries, keys)
    assert_as_on_the_cpu(run, ranged, *arrays, key_range=ranges_of(name, queries, keys))


PATTERNS = {
    "stretches": Pattern.causal((140, 400)),
    "dilated": Pattern.window((140, 400), 100, dilation=3),
    "rows": Pattern.from_edges(np.arange(280) // 2, np.arange(280) * 37 % 400, (140, 400)),
    "pieces": Pattern.causal((3, 2400)),
    "one for each item": Pattern.stack(
        [Pattern.stack([Pattern.window((140, 400), left)]) for left in (9, 300)]
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_each_items_ranges_narrow_a_pattern(run, plan_type, name, has_bias):
    pattern = PATTERNS[name]
    arrays = inputs(plan_type, 2, *pattern.shape[-2:], batch=2)
    ranges = np.stack([ranges_of(own, *pattern.shape[-2:]) for own in ("documents", "scattered")])
    bias = np.linspace(-1, 1, pattern.nnz).astype(plan_type) if has_bias else None
    assert_as_on_the_cpu(run, ranged, *arrays, pattern=pattern, key_range=ranges, bias=bias)


def test_keys_outside_every_range_are_not_read(run, redone, plan_type):
    q, k, v, _ = inputs(plan_type, 4, 2, 500)
    k[..., :30, :] = v[..., 333:, :] = np.nan
    options = {"key_range": np.array([[30, 332], [31, 333]]), "return_lse": True}
    assert_as_on_the_cpu(run, ol.sparse_attention, q, k, v, **options)
    assert redone.take() == (0, 0)


@pytest.mark.parametrize("seed", range(16))
def test_top_keys_chooses_as_the_cpu_does(run, seed):
    rng = np.random.default_rng(seed)
    dtype = [ml_dtypes.bfloat16, np.float16, np.float32, np.float64][seed % 4]
    group, queries = [(1, 70), (5, 9), (70, 1), (3, 33)][seed // 4]
    keys, count, size = map(int, rng.integers(1, [400, 30, 150]))
    # Small integers give exact scores, and many ties.
    shapes = (2 * group, queries, size), (2, keys, size), (2 * group, queries)
    q, k, weights = (rng.integers(-2, 3, (1, *shape)).astype(dtype) for shape in shapes)
    options = {
        "weights": weights.astype(np.float32) if dtype == np.float64 else weights,
        "relu": True,
        "block_size": int(rng.choice([3, 64, 150])),
        "key_range": np.sort(rng.integers(0, keys + 1, (queries, 2))),
        "key_mask": rng.random((1, keys)) < 0.8,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.6}
    expected = ol.top_keys(q, k, count, **options)
    np.testing.assert_array_equal(run(ol.top_keys, q, k, count, **options), expected)


def test_all_three_take_the_matrix_unit(run, emulator, has_matrix_unit):
    q, k, v, grad = inputs(np.float16, 4, 20, 90)
    calls = (
        lambda: run(ol.top_keys, q, k, 3),
        lambda: run(selected, q, k, v, grad, np.zeros((1, 1, 20, 1), int)),
        lambda: run(ranged, q, k, v, grad, key_range=ranges_of("causal", 20, 90)),
    )
    for call in calls:
        before = emulator.matrix_instructions
        call()
        assert (emulator.matrix_instructions > before) == has_matrix_unit


@pytest.mark.parametrize("index", [13, 2**32, 2**63 - 1])
def test_an_index_past_the_last_block_spoils_only_its_row(run, index):
    indices = rng.integers(-1, 13, (2, 6, 3))
    expected = ol.selected_attention(Q, K, K, indices, block_size=4)
    indices[1, 2, 1] = index
    expected[2:, 2] = np.nan
    out, lse = run(ol.selected_attention, Q, K, K, indices, block_size=4, return_lse=True)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    dq, dk, _ = run(ol.selected_attention_backward, Q, Q, K, K, out, lse, indices, block_size=4)
    np.testing.assert_array_equal(np.isnan(dq), np.isnan(expected))
    assert np.isfinite(dk[0]).all()


def test_no_call_waits_for_the_device(device, emulator):
    ranges = np.array([[3, 40]] * 6)
    q, k, ranges = (ol.to_device(x, device) for x in (Q, K, ranges))
    before = emulator.synchronizations, emulator.uploads
    indices = ol.top_keys(q, k, 5, causal=True, key_range=ranges)
    out, lse = ol.selected_attention(q, k, k, indices, return_lse=True)
    ol.selected_attention_backward(q, q, k, k, out, lse, indices)
    out, lse = ol.sparse_attention(q, k, k, key_range=ranges, return_lse=True)
    ol.sparse_attention_backward(q, q, k, k, out, lse, key_range=ranges)
    assert (emulator.synchronizations, emulator.uploads) == before
