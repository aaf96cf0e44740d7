"""Attention on a GPU, beyond the table of cases: each kind of plan, and what a call costs."""

import os

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
import redone_panels
from closeness import assert_close
from oarlock import Pattern, cli
from rounded_dense import assert_near_dense

BFLOAT16 = ml_dtypes.bfloat16


def scattered(queries, keys, pairs, seed=0):
    rng = np.random.default_rng(seed)
    ends = rng.integers(0, queries, pairs), rng.integers(0, keys, pairs)
    return Pattern.from_edges(*ends, (queries, keys))


def hub(length):
    return scattered(length, length, 2 * length) | Pattern.global_tokens(length, [7])


PATTERNS = {
    "long stretches": Pattern.causal(330),
    "dilated stretches": Pattern.window(600, 140, 3, dilation=3),
    "dilated, with global tokens": Pattern.window(400, 60, 60, dilation=2)
    | Pattern.global_tokens(400, [1]),
    "two dilations": Pattern.window(300, 40, dilation=4) | Pattern.window(300, 9, dilation=6),
    "dilated, with few queries": Pattern.window((5, 900), 200, dilation=4),
    "a split panel": Pattern.causal((9, 4300)),
    "a split panel of keys": Pattern.window((4300, 6), 5000, 5000),
    "split rows both ways": hub(700),
    "an image": Pattern.neighborhood((21, 19), 5),
    "a dilated video": Pattern.neighborhood((4, 9, 10), (2, 3, 4), dilation=(1, 2, 2)),
    "a split plan for each head": Pattern.stack([hub(300), Pattern.window(300, 70)]),
}


def inputs(pattern, dtype, size=8, value_size=8, kv_heads=1):
    """q, k, v and grad."""
    queries, keys = pattern.shape[-2:]
    rng = np.random.default_rng(0)
    shapes = (2, queries, size), (kv_heads, keys, size), (kv_heads, keys, value_size)
    shapes += ((2, queries, value_size),)
    return [rng.standard_normal((1, *shape)).astype(dtype) for shape in shapes]


def both_ways(q, k, v, grad, pattern, key_mask=None, bias=None):
    """With a bias come a soft cap and dropout."""
    options = {} if bias is None else {"bias": bias, "softcap": 3, "dropout": 0.3, "seed": 11}
    options["key_mask"] = key_mask
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    return out, lse, *ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern, **options)


def assert_as_on_the_cpu(run, arrays, pattern, key_mask=None, bias=None):
    arguments = *arrays, pattern, key_mask, bias
    assert_close(run(both_ways, *arguments), both_ways(*arguments))


@pytest.mark.parametrize("name", PATTERNS)
def test_each_kind_of_plan(run, name, plan_type):
    assert_as_on_the_cpu(run, inputs(PATTERNS[name], plan_type), PATTERNS[name])


@pytest.mark.parametrize("name", list(PATTERNS)[2:])
def test_bias_and_dropout_follow_the_pairs_through_each_kind_of_plan(run, name, plan_type):
    pattern = PATTERNS[name]
    bias = np.random.default_rng(1).standard_normal(pattern.nnz).astype(plan_type)
    assert_as_on_the_cpu(run, inputs(pattern, plan_type, 4, 4), pattern, bias=bias)


@pytest.mark.parametrize("step", [1, 2])
def test_a_bias_is_found_along_stretches_whatever_a_rows_runs(run, plan_type, step):
    pattern = Pattern.window((70, 460), 330) | Pattern.global_tokens((70, 460), [2])
    bias = np.random.default_rng(1).standard_normal(2 * pattern.nnz).astype(plan_type)
    keeps = np.arange(460) % 7 > 0
    arrays = inputs(pattern, plan_type, 4, 4)
    assert_as_on_the_cpu(run, arrays, pattern, keeps, bias[::step][: pattern.nnz])


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -1.3e30, -np.inf])
def test_a_bias_that_masks_the_first_keys_has_no_panel_redone(run, redone, dtype, mask):
    pattern = Pattern.full((20, 300))
    hidden = max(mask, float(ml_dtypes.finfo(dtype).min)) if np.isfinite(mask) else mask
    bias = np.tile(np.where(np.arange(300) < 260, hidden, 0), 20).astype(dtype)
    q, k, v, _ = inputs(pattern, dtype)
    out = run(ol.sparse_attention, q, k, v, pattern, bias=bias)
    assert_close(out, ol.sparse_attention(q, k, v, pattern, key_mask=np.arange(300) >= 260))
    assert redone.take() == (0, 0)


def test_bfloat16s_weights_have_float32s_precision_by_default(run):
    """Each query's two values cancel, and the weights' last bits are what is left."""
    values = np.arange(129, 256, 2.0)
    scores = np.log(values / 128).astype(np.float32)
    q, k = np.zeros((64, 8), BFLOAT16), np.zeros((128, 8), BFLOAT16)
    v = np.zeros((128, 64), BFLOAT16)
    v[::2], v[1::2] = np.diag(-values / 128), np.eye(64)
    # Query i gives key 2i the score 0, key 2i + 1 its own, and the others no weight.
    table = np.full((64, 128), -np.inf, np.float32)
    table[range(64), range(0, 128, 2)], table[range(64), range(1, 128, 2)] = 0, scores
    table = np.append(table.ravel(), np.float32(0))

    def attend(q, k, v, table, *positions):
        pattern = Pattern.full((64, 128))
        return ol.sparse_attention(q, k, v, pattern, relative_bias=table, positions=positions)

    out = run(attend, q, k, v, table, 4096 - 128 * np.arange(64), np.arange(128))
    assert np.abs(out.astype(float)).max() < 4 * np.finfo(np.float32).eps


def with_table(q, k, v, grad, pattern, table, positions):
    options = {"relative_bias": table, "positions": positions}
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    return out, *ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern, **options)


@pytest.mark.parametrize("entries", [1, 61, 801])
def test_a_relative_bias_is_clipped_along_stretches(run, plan_type, entries):
    pattern = Pattern.full((260, 390))
    table = np.random.default_rng(1).standard_normal((2, entries)).astype(plan_type)
    arguments = *inputs(pattern, plan_type, 4, 4), pattern, table, None
    assert_close(run(with_table, *arguments), with_table(*arguments))


def test_float64_takes_a_float32_table(run):
    pattern = ol.Pattern.causal(70)
    arguments = *inputs(pattern, np.float64, 4, 4), pattern, np.linspace(-1, 1, 41, dtype="f"), None
    for got, wanted in zip(run(with_table, *arguments), with_table(*arguments), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, atol=100 * np.finfo(got.dtype).eps, rtol=0)


def test_a_relative_bias_follows_the_rows_of_an_image(run):
    pattern, table = PATTERNS["an image"], np.linspace(-2, 2, 162, dtype=np.float32).reshape(2, 81)
    positions = (9 * np.arange(21)[:, None] + np.arange(19)).ravel()
    arguments = *inputs(pattern, np.float32, 4, 4), pattern, table, positions
    assert_close(run(with_table, *arguments), with_table(*arguments))


def test_a_position_that_is_too_large_makes_every_result_nan(run):
    pattern, positions = Pattern.causal(3), np.array([0, 1, 2**32 + 2])
    results = run(with_table, *inputs(pattern, np.float32), pattern, np.ones(1, "f4"), positions)
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize("seed", range(12))
def test_mixtures_of_patterns(run, seed, plan_type):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(1, 260, 2)))
    left, right, dilation, pairs = map(int, rng.integers([0, 0, 1, 0], [150, 20, 6, 200]))
    pattern = Pattern.window(shape, left, right, dilation) | scattered(*shape, pairs, seed)
    assert_as_on_the_cpu(run, inputs(pattern, plan_type, 4, 4, 2), pattern)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 104), (16, 256), (200, 136), (264, 520)])
def test_each_width(run, dtype, sizes):
    pattern = Pattern.causal((18, 90)) if sizes[1] < 256 else scattered(5, 40, 60)
    assert_as_on_the_cpu(run, inputs(pattern, dtype, *sizes), pattern)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
@pytest.mark.parametrize("queries", [1, 3])
def test_grouped_heads_with_few_queries(run, dtype, queries):
    rng = np.random.default_rng(0)
    windows = [Pattern.stack([Pattern.window((queries, 1200), left)]) for left in (9, 1100)]
    q = rng.standard_normal((2, 6, queries, 8)).astype(dtype)
    k, v = rng.standard_normal((2, 2, 2, 1200, 8)).astype(dtype)
    arguments = q, k, v, Pattern.stack(windows)
    options = {"key_mask": rng.random((2, 1200)) < 0.8, "softcap": 3, "return_lse": True}
    expected = ol.sparse_attention(*arguments, **options)
    assert_close(run(ol.sparse_attention, *arguments, **options), expected)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize(("size", "softcap"), [(40, None), (128, None), (136, None), (64, 5)])
def test_16_bit_products_keep_to_flashattentions_rule(run, dtype, size, softcap):
    pattern = Pattern.causal((70, 270))
    arrays = [x[:, :1] for x in inputs(pattern, dtype, size, size)]
    options = {"softcap": softcap, "compute": np.dtype(dtype).name}

    def attend(q, k, v, grad):
        out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
        return out, *ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern, **options)

    assert_near_dense(run(attend, *arrays), arrays, pattern, dtype, softcap)


@pytest.mark.parametrize("name", [name for name in PATTERNS if "each head" not in name])
@pytest.mark.parametrize("has_options", [False, True])
def test_16_bit_products_take_each_kind_of_plan(run, name, has_options):
    """Weights of 1 and small integers are rounded by nothing, so the CPU's result is exact too."""
    pattern = PATTERNS[name]
    q, k, v, _ = inputs(pattern, BFLOAT16)
    arguments = np.zeros_like(q), k, np.rint(4 * v.astype(float)).astype(BFLOAT16), pattern
    options = {"key_mask": np.arange(k.shape[2]) % 5 > 0}
    if has_options:
        hides = np.arange(pattern.nnz) % 3 == 0
        options |= {"bias": np.where(hides, -np.inf, 0).astype(BFLOAT16), "softcap": 3}
    out = run(ol.sparse_attention, *arguments, compute="bfloat16", **options)
    assert_close(out, ol.sparse_attention(*arguments, **options))


def test_compute_rounds_the_weights_on_the_matrix_unit(run, is_emulated):
    if is_emulated and "gfx1030" in os.environ["OARLOCK_TEST_GPU"]:
        pytest.skip("this chip has no matrix unit")
    pattern = Pattern.causal(40)
    arguments = *inputs(pattern, BFLOAT16)[:3], pattern
    exact, rounded = (run(ol.sparse_attention, *arguments, compute=x) for x in (None, "bfloat16"))
    on_the_cpu = ol.sparse_attention(*arguments)
    assert (exact != on_the_cpu).mean() < 0.02 < (rounded != on_the_cpu).mean()


@pytest.mark.parametrize("scale", [1e5, 1e9, 1e36, -1e9])
@pytest.mark.parametrize("compute", [None, "bfloat16"])
def test_huge_16_bit_scores_choose_the_top_key(run, scale, compute):
    q, k = np.ones((20, 1), BFLOAT16), np.linspace(-240, -101, 140).astype(BFLOAT16)[:, None]
    v, pattern = np.arange(140).astype(BFLOAT16)[:, None], Pattern.causal((20, 140))
    out = run(ol.sparse_attention, q, k, v, pattern, scale=scale, compute=compute)
    assert out[:, 0].tolist() == ([0] * 20 if scale < 0 else list(range(120, 140)))


@pytest.mark.parametrize("name", ["long stretches", "a split panel", "split rows both ways"])
@pytest.mark.parametrize("mask_type", [np.bool_, np.int64])
def test_hidden_keys_reach_nothing(run, name, mask_type, plan_type):
    q, k, v, grad = inputs(PATTERNS[name], plan_type)
    keeps = np.random.default_rng(0).random(k.shape[2]) < 0.6
    k[..., ~keeps, :] = v[..., ~keeps, :] = np.nan
    assert_as_on_the_cpu(run, (q, k, v, grad), PATTERNS[name], keeps.astype(mask_type))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_a_nan_in_a_split_panel_reaches_only_its_rows(run, dtype):
    pattern = Pattern.causal((9, 2200))
    q, k, v, _ = inputs(pattern, dtype)
    v[..., -2, 0] = np.nan
    spoiled = np.isnan(run(ol.sparse_attention, q, k, v, pattern).astype(float))
    assert np.argwhere(spoiled[0, 0]).tolist() == [[7, 0], [8, 0]]


def test_float16_keeps_the_small_weights_beside_a_sink(run):
    q, k, v = np.ones((8, 1), np.float16), np.zeros((2048, 1), np.float16), np.full((2048, 1), 100)
    k[0], v[0] = 17.5, 0
    arguments = q, k, v.astype(np.float16), Pattern.window((8, 2048), 2048, 2048)
    expected = ol.sparse_attention(*arguments)
    np.testing.assert_allclose(run(ol.sparse_attention, *arguments), expected, rtol=1e-3)


@pytest.mark.parametrize(("size", "scale"), [(2.0**-13, 2.0**10), (2.0**10, 2.0**-12)])
def test_float16_keeps_gradients_of_scores_beyond_its_range(run, size, scale):
    pattern = Pattern.causal(150)
    q, k, v, grad = inputs(pattern, np.float16)
    arrays = q * min(1 / scale, 1), k, v * size, grad * size
    options = {"scale": scale}
    out, lse = ol.sparse_attention(*arrays[:3], pattern, return_lse=True, **options)
    given = arrays[3], *arrays[:3], out, lse, pattern
    expected = ol.sparse_attention_backward(*given, **options)
    for got, own in zip(
        run(ol.sparse_attention_backward, *given, **options), expected, strict=True
    ):
        assert 0 < abs(own).max() < np.inf
        np.testing.assert_allclose(got, own, rtol=0, atol=np.spacing(abs(own).max()))


def test_the_bits_never_change(run):
    pattern = hub(300) | Pattern.window(300, 20)
    arrays = inputs(pattern, np.float32)
    first, second = ([x.tobytes() for x in run(both_ways, *arrays, pattern)] for _ in range(2))
    assert first == second


def test_a_plan_is_copied_once_and_never_waits_for_the_stream(device, emulator):
    pattern = hub(300) | Pattern.window(300, 20)
    arrays = [ol.to_device(x, device) for x in inputs(pattern, np.float32)]
    bias = ol.to_device(np.zeros(pattern.nnz, np.float32), device)
    waits = emulator.synchronizations
    both_ways(*arrays, pattern, bias=bias)
    uploads = emulator.uploads
    both_ways(*arrays, pattern, bias=bias)
    assert (emulator.uploads, emulator.synchronizations) == (uploads, waits)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16])
@pytest.mark.parametrize("size", [8, 256])
def test_dense_stretches_take_the_matrix_unit(run, emulator, has_matrix_unit, dtype, size):
    for pattern, is_dense in [(Pattern.causal(70), True), (scattered(70, 70, 70), False)]:
        before = emulator.matrix_instructions
        run(both_ways, *inputs(pattern, dtype, size, size), pattern)
        assert (emulator.matrix_instructions > before) == (is_dense and has_matrix_unit)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.float16, np.float32])
@pytest.mark.parametrize("sizes", [(3, 64), (40, 17)])
def test_ordinary_input_has_no_panel_redone(run, redone, dtype, sizes):
    pattern = Pattern.window(100, 70)
    q, k, v, grad = inputs(pattern, dtype, *sizes, kv_heads=2)
    run(both_ways, q, k, v, grad, pattern, np.arange(100) % 3 > 0)
    run(ol.sparse_attention, q, k, v, pattern)
    assert redone.take() == (0, 0)


@pytest.mark.parametrize("spoiled", range(5), ids=["q", "k", "v", "grad", "bias"])
def test_a_nan_accounts_for_the_panels_that_it_has_redone(run, redone, spoiled):
    pattern = Pattern.causal(40)
    arrays = [*inputs(pattern, np.float32), np.zeros(pattern.nnz, np.float32)]
    arrays[spoiled].flat[-1] = np.nan
    run(both_ways, *arrays[:4], pattern, None, arrays[4])
    counts = redone.take()
    assert (counts.all >= 2, counts.unexplained) == (True, 0)


def overflow_a_panel(run):
    x = np.zeros((40, 1), np.float32)
    run(ol.sparse_attention, x, x, x + np.float32(3e38), Pattern.causal(40))


def test_panels_redone_on_finite_input_are_counted_in_every_pass(run, redone):
    overflow_a_panel(run)
    assert redone.take() == (1, 1)
    x, pattern = np.zeros((40, 1), np.float32), Pattern.causal(40)
    large = x + np.float32(1e30)
    run(ol.sparse_attention_backward, large, x, x, large, x, x[:, 0], pattern)
    assert redone.take() == (2, 2)


def test_a_panel_redone_on_finite_input_fails_the_check(run, redone, monkeypatch):
    monkeypatch.setattr(cli, "main", lambda arguments: overflow_a_panel(run))
    with pytest.raises(AssertionError, match="1 panels of attention were redone"):
        redone_panels.main(["check"])
    redone.take()


COARSE = {
    "panels": Pattern.causal(70),
    "a split panel": Pattern.causal((9, 2200)),
    # Its pairs are on the panel path in one backward pass, and on the row path in the other.
    "split rows and panels": hub(300) | Pattern.window(300, 20),
}


@pytest.mark.parametrize("name", COARSE)
@pytest.mark.parametrize("dtype", [BFLOAT16, np.float32])
def test_a_huge_bias_leaves_all_keys_their_equal_shares(run, name, dtype):
    pattern = COARSE[name]
    bias = np.full((2, pattern.nnz), ml_dtypes.finfo(dtype).min, dtype)
    bias[0, pattern.nnz // 2 :] = 0
    assert_as_on_the_cpu(run, inputs(pattern, dtype, 4, 4), pattern, bias=bias)


def dv_of_ones(q, k, ones, pattern, scale):
    out, lse = ol.sparse_attention(q, k, k, pattern, scale=scale, return_lse=True)
    return ol.sparse_attention_backward(ones, q, k, k, out, lse, pattern, scale=scale)[2]


@pytest.mark.parametrize("name", COARSE)
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e9), (np.float64, 1e18)])
def test_the_weights_of_huge_scores_add_up_to_one(run, name, dtype, scale):
    q, k, _, _ = inputs(COARSE[name], dtype, 24)
    dv = run(dv_of_ones, q, k, np.ones_like(q), COARSE[name], scale)
    np.testing.assert_allclose(dv.sum(2), 2 * q.shape[2], rtol=1e-6)


def test_a_merged_lse_keeps_the_share_of_the_other_keys(run):
    pattern = Pattern.window((40, 2), 40, 40)
    q, k, ones = (np.ones((rows, 1), np.float32) for rows in (40, 2, 40))
    lse = np.full(40, 1000 + np.log(8), np.float32)
    dv = run(ol.sparse_attention_backward, ones, q, k, k, ones, lse, pattern, scale=1000)[2]
    np.testing.assert_allclose(dv, 40 / 8, rtol=1e-4)
