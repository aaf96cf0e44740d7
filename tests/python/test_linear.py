import math
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr

import extremes
import oarlock as ol
from dense import assert_same_bits, restrided

ERRORS = {"float": 2e-6, "int8": 1.5e-2, "int16": 3e-4, "int32": 5e-8, "int32_ll": 5e-8}
ERRORS |= {"bfloat16": 3e-3, "int8_blocks": 1e-2}
EXACT = ["int8", "int16", "int32_ll"]
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * ndtr(z),
    "gelu_tanh": lambda z: z * expit(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)),
    "silu": lambda z: z * expit(z),
}


def layer(rows, depth, columns, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = (*np.atleast_1d(rows).astype(int), depth), (depth, columns), (columns,)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def rounded(rows, mode):
    """Integers and scales, step by step as docs/linear.md gives them."""
    rows = rows.astype(np.float64) if mode == "int32_ll" else rows
    top = np.abs(rows).max(1, keepdims=True)
    level = np.full(top.shape, 127 if mode == "int8" else 2**30 - 1)
    if mode == "int16":
        trial = np.rint(rows / top * 2047).astype(np.int64)
        squares = np.add.reduceat(trial**2, range(0, rows.shape[1], 256), 1).max(1, keepdims=True)
        level = np.minimum(np.floor(46331 * 2047 / (np.sqrt(squares) + 8)), 32767)
    values = np.rint(rows / top * level.astype(rows.dtype)).astype(np.int64)
    return values.astype(object), top.astype(np.float64) / level


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("depth", [1, 5, 256, 1500])
@pytest.mark.parametrize("mode", EXACT)
def test_exact_modes_follow_the_manual_to_the_bit(mode, depth, dtype):
    x, w, bias = layer(7, depth, 19, dtype)
    (rows, row_scales), (columns, column_scales) = rounded(x, mode), rounded(w.T, mode)
    sums = (rows @ columns.T).astype(np.float64)
    expected = (sums * (0.3 * row_scales * column_scales.T) + bias).astype(dtype)
    plain = ol.linear(x, w, bias, compute=mode, alpha=0.3)
    packed = ol.linear(x, ol.pack_weight(w, mode), bias, alpha=0.3)
    assert_same_bits([plain, packed], [expected, expected])


@pytest.mark.parametrize("share", [0, 0.01, 0.04, 0.5])
@pytest.mark.parametrize("depth", [61, 64, 1024, 1090, 2051])
def test_int8_is_exact_where_neighbouring_products_overflow_16_bits(depth, share):
    rng = np.random.default_rng(0)
    w = rng.choice([-127, 127, 127, 90], (depth, 70))
    w[0] = 127
    x = rng.integers(-64, 65, (7, depth))
    pairs = x[:, : depth // 2 * 2].reshape(7, -1, 2)
    large = rng.choice([64, 65, 100, 127], pairs.shape) * rng.choice([-1, 1], (7, depth // 2, 1))
    pairs = np.where(rng.random((7, depth // 2, 1)) < share, large, pairs)
    x[:, : depth // 2 * 2] = pairs.reshape(7, -1)
    x[:, -1] = 127
    for rows in x[:1], x[:2], x[:3], x:
        got = ol.linear(np.float64(rows), np.float64(w), compute="int8")
        assert_same_bits([got], [np.float64(rows @ w)])


def rounded_in_blocks(rows):
    """Integers [rows, blocks, 32], the blocks' scales and the rows', as in docs/linear.md."""
    scales = 2.0 ** np.floor(np.log2(np.abs(rows).max(1, keepdims=True).astype(float)))
    padded = np.pad(np.float32(rows / scales), [(0, 0), (0, -rows.shape[1] % 32)])
    blocks = padded.reshape(len(rows), -1, 32)
    top = np.maximum(np.abs(blocks).max(2), np.float32(2**-56))
    return np.rint(blocks * (127 / top)[..., None]).astype(np.int64), top / 127, scales


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("depth", [1, 33, 256, 2500])
def test_int8_blocks_follows_the_manual_to_the_bit(depth, dtype):
    x, w, bias = layer(7, depth, 19, dtype)
    x[1, 32:64] = 0
    x[2, 32:] *= 2.0**-58
    w[:32, 3] = 0 if depth > 32 else 1
    rows, row_blocks, row_scales = rounded_in_blocks(x)
    columns, column_blocks, column_scales = rounded_in_blocks(w.T)
    sums = np.zeros((7, 19), np.float32)
    for block in range(rows.shape[1]):
        exact = np.float32(rows[:, block] @ columns[:, block].T)
        sums += exact * np.outer(row_blocks[:, block], column_blocks[:, block])
    expected = (sums * (0.3 * row_scales * column_scales.T) + bias).astype(dtype)
    plain = ol.linear(x, w, bias, compute="int8_blocks", alpha=0.3)
    packed = ol.linear(x, ol.pack_weight(w, "int8_blocks"), bias, alpha=0.3)
    assert_same_bits([plain, packed], [expected, expected])


def test_an_outlier_coarsens_only_its_own_block():
    x, w, _ = layer(20, 1024, 50)
    x[:, 7], w[7] = 200, 0
    expected = x.astype(np.float64) @ w
    assert error(ol.linear(x, w, compute="int8"), expected) > 0.4
    assert error(ol.linear(x, w, compute="int8_blocks"), expected) < 0.1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("depth", [1, 31, 700])
def test_bfloat16_rounds_the_operands_and_sums_in_float32(depth, dtype):
    x, w, bias = layer(37, depth, 50, dtype)
    rows, columns = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (x, w))
    packed = ol.pack_weight(w, "bfloat16")
    np.testing.assert_array_equal(packed.unpack(), columns)
    expected = rows @ columns + bias.astype(np.float64)
    got = ol.linear(x, packed, bias).astype(np.float64)
    np.testing.assert_allclose(got, expected, float(ml_dtypes.finfo(dtype).eps), 2e-6 * depth**0.5)


@pytest.mark.parametrize("shape", [(40, 3, 50), (1, 4096, 1000), (33, 4096, 70), (500, 768, 300)])
@pytest.mark.parametrize("mode", ERRORS)
def test_errors_are_within_the_table(mode, shape):
    x, w, _ = layer(*shape)
    assert error(ol.linear(x, w, compute=mode), x.astype(np.float64) @ w) <= ERRORS[mode]


@pytest.mark.parametrize("mode", ERRORS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(mode):
    x, w, bias = layer(300, 1100, 530)
    weights = w, np.asfortranarray(w), ol.pack_weight(w, mode)
    expected = ol.linear(x, w, bias, compute=mode, activation="gelu")
    for threads, rows in enumerate([1, 2, 3, 5, 8, 16, 17, 100, 300], 1):
        ol.set_num_threads(threads)
        got = [ol.linear(x[:rows], each, bias, compute=mode, activation="gelu") for each in weights]
        assert_same_bits(got, [expected[:rows]] * 3)


@pytest.mark.parametrize("mode", ERRORS)
def test_rows_and_columns_of_any_size_are_each_accurate(mode):
    x, w, _ = layer(5, 300, 1000)
    x *= np.float32([[1e-3], [1e6], [1e-36], [1e30], [1]])
    w[:, ::2] *= 1e4
    got, expected = ol.linear(x, w, compute=mode), x.astype(np.float64) @ w
    for row in range(5):
        for first in (0, 1):
            assert error(got[row, first::2], expected[row, first::2]) <= ERRORS[mode]


@pytest.mark.parametrize("mode", extremes.INTEGER_MODES)
def test_scales_neither_overflow_nor_underflow(mode):
    extremes.check_extreme_layers(extremes.on_the_cpu, mode)


def test_alpha_may_be_too_small_for_float32():
    extremes.check_tiny_alpha(extremes.on_the_cpu)


@pytest.mark.parametrize("mode", extremes.INTEGER_MODES)
def test_powers_of_two_pass_through_an_integer_mode_and_its_gradients(mode):
    x, w, _ = layer(9, 70, 20, np.float64)
    grad = np.ones((9, 20))

    def both_ways(x, w, alpha):
        packed, options = ol.pack_weight(w, mode), {"activation": "gelu", "alpha": alpha}
        return ol.linear(x, packed, **options), *ol.linear_backward(grad, x, packed, **options)

    y, dx, dw, dbias = both_ways(x, w, 0.3)
    for up in (2.0**500, 2.0**-505):
        assert_same_bits(both_ways(x * up, w * up, 0.3 / up / up), [y, dx / up, dw / up, dbias])


@pytest.mark.parametrize("mode", extremes.INTEGER_MODES)
def test_a_packed_weight_keeps_the_largest_and_the_least_doubles(mode):
    limits = np.finfo(float)
    w = np.array([[limits.max, limits.tiny, 1e-310, 5e-324], [-limits.max, 0, -3e-311, 1e-323]])
    got = pickle.loads(pickle.dumps(ol.pack_weight(w, mode))).unpack()
    assert (abs(got - w) <= extremes.INTEGER_MODES[mode] * abs(w).max(0)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("mode", ERRORS)
def test_a_value_that_is_not_finite_spoils_only_its_row_or_column(mode, value):
    x, w, bias = layer(9, 301, 40)
    clean = ol.linear(x, w, bias, compute=mode)
    x[4, 300] = w[7, 33] = value
    spoiled = np.zeros(clean.shape, bool)
    spoiled[4] = spoiled[:, 33] = True
    with np.errstate(invalid="ignore"):
        wanted = (x[:, :, None] * w).sum(1) if "float" in mode else clean * np.nan
    for weight in (w, ol.pack_weight(w, mode)):
        got = ol.linear(x, weight, bias, compute=mode)
        np.testing.assert_array_equal(got[spoiled], wanted[spoiled])
        np.testing.assert_array_equal(got[~spoiled], clean[~spoiled])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_accurate_far_into_their_tails(name, dtype):
    z = np.r_[np.linspace(-9, 9, 4001), 1e-30, -1e-30, 50, 1e30, -1e30].astype(dtype)
    got = ol.linear(np.ones(1, dtype), z[None], activation=name)
    expected = ACTIVATIONS[name](z.astype(np.float64))
    # In a tail, the rounding of the exponent is an error in the result.
    exponent = -np.log(np.maximum(expected / np.where(z == 0, 1, z), 1e-300))
    ulps = 4 + 3 * np.abs(exponent)
    assert (np.abs(got - expected) <= ulps * np.finfo(dtype).eps * np.abs(expected)).all()
    assert np.isnan(ol.linear(np.ones(1, dtype), z[None] * np.nan, activation=name)).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gradients_match_finite_differences(name):
    inputs = layer((2, 3), 4, 5, np.float64)
    grad = np.random.default_rng(1).standard_normal((2, 3, 5))
    options = {"activation": name, "alpha": -0.7}
    for array, gradient in zip(inputs, ol.linear_backward(grad, *inputs, **options), strict=True):
        assert gradient.shape == array.shape
        for place in np.ndindex(array.shape):
            sides = []
            for step in (1e-6, -2e-6):
                array[place] += step
                sides.append((ol.linear(*inputs, **options) * grad).sum())
            array[place] += 1e-6
            assert gradient[place] == pytest.approx((sides[0] - sides[1]) / 2e-6, 1e-3, 1e-5)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("mode", ERRORS)
def test_gradients_go_straight_through_the_rounding(mode, packs):
    x, w, bias = layer(700, 300, 90)
    grad = np.random.default_rng(1).standard_normal((700, 90), np.float32)
    weight = ol.pack_weight(w, mode) if packs else w
    options = {"activation": "relu", "compute": mode, "alpha": 2}
    dz = np.where(ol.linear(x, weight, bias, **options) > 0, grad, 0).astype(np.float64)
    expected = 2 * dz @ (weight.unpack() if packs else w).T, 2 * x.T @ dz, dz.sum(0)
    for got, wanted in zip(
        ol.linear_backward(grad, x, weight, bias, **options), expected, strict=True
    ):
        assert error(got, wanted) <= ERRORS["float"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([0, 1, 2, 3, 7, 20]), max_size=2),
    st.sampled_from([0, 1, 3, 16, 37, 300]),
    st.sampled_from([0, 1, 9, 16, 70]),
    st.sampled_from([np.float32, np.float64]),
    st.fixed_dictionaries(
        {"compute": st.sampled_from([*ERRORS]), "activation": st.sampled_from([*ACTIVATIONS])}
    ),
    st.data(),
)
def test_any_shape_and_strides_give_the_same_bits(rows, depth, columns, dtype, options, data):
    def both_ways(grad, *inputs):
        return [ol.linear(*inputs, **options), *ol.linear_backward(grad, *inputs, **options)]

    dtype = np.float32 if options["compute"] == "bfloat16" else dtype
    x, w, bias = layer(rows, depth, columns, dtype)
    expected = ACTIVATIONS[options["activation"]](x.astype(np.float64) @ w + bias)
    inputs = expected.astype(dtype), x, w, bias
    clean = both_ways(*inputs)
    assert clean[0].shape == expected.shape
    np.testing.assert_allclose(
        clean[0], expected, atol=(0.1 + depth**0.5) * 20 * max(ERRORS[options["compute"]], 1e-6)
    )
    assert_same_bits(both_ways(*(restrided(data, each) for each in inputs)), clean)


X, W, BIAS = layer(2, 3, 4)


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        (
            {"w": W.T},
            ValueError,
            "w's number of input features (K) is 4, but x's is 3",
        ),
        ({"w": ol.pack_weight(W.T)}, ValueError, "(x is [2, 3], w is [4, 3])"),
        ({"w": W[0]}, ValueError, "w is [4], but must be [K, N]"),
        ({"x": X[0, 0]}, ValueError, "x is [], but must be [..., K]"),
        ({"bias": BIAS[:1]}, ValueError, "bias's number of output features (N) is 1, but w's is 4"),
        ({"bias": BIAS[None]}, ValueError, "bias is [1, 4], but must be [N]"),
        ({"x": X.astype(int)}, TypeError, "x is int64, but must be float32, float64, float16"),
        ({"w": W.astype(float)}, TypeError, "w is float64, but x is float32"),
        ({"w": ol.pack_weight(W.astype(float))}, TypeError, "w was packed from float64, but x is"),
        ({"w": None}, TypeError, "w is missing, but must be an array or a PackedWeight"),
        ({"x": ol.pack_weight(X)}, TypeError, "x is a PackedWeight, but must be an array"),
        ({"compute": "int4"}, ValueError, "must be one of float, int8, int16, int32, int32_ll"),
        (
            {"x": X.astype(float), "w": W.astype(float), "bias": None, "compute": "bfloat16"},
            ValueError,
            "compute is 'bfloat16', which needs x to be bfloat16, float16 or float32, but it is",
        ),
        ({"activation": "tanh"}, ValueError, "must be one of none, relu, gelu, gelu_tanh, silu"),
        ({"activation": "\ud800"}, ValueError, r"activation is '\ud800', but must be one of"),
        ({"activation": abs}, ValueError, "activation is '<built-in function abs>', but must be"),
        ({"alpha": np.inf}, ValueError, "alpha is inf, but must be a finite float32"),
        ({"alpha": "1"}, TypeError, "alpha is '1', but must be a real number"),
        (
            {"w": ol.pack_weight(W, "int8"), "compute": "float"},
            ValueError,
            "compute is 'float', but w was packed for 'int8'",
        ),
        ({"w": np.broadcast_to(W[:, :1], (3, 2**30 + 1))}, ValueError, "above the limit"),
        ({"x": np.broadcast_to(X[0], (2**50, 3))}, MemoryError, "cannot allocate"),
    ],
)
def test_bad_input_gets_a_message(changes, kind, text):
    with pytest.raises(kind, match=f"^linear: .*{re.escape(text)}"):
        ol.linear(**({"x": X, "w": W, "bias": BIAS} | changes))


def test_a_gradient_of_another_shape_gets_a_message():
    with pytest.raises(ValueError, match=re.escape("grad is [1, 2, 4], but must start with [2]")):
        ol.linear_backward(np.ones((1, 2, 4), np.float32), X, W)


@pytest.mark.parametrize("depth", [2**31 // 127**2, 2**31 // 127**2 + 1])
def test_int8_does_not_wrap_on_either_side_of_what_32_bits_hold(depth):
    x, w = np.ones((9, depth), np.float32), np.full((depth, 2), [1, -1], np.float32)
    assert ol.linear(x, w, compute="int8").tolist() == [[depth, -depth]] * 9
