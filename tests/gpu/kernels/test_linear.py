"""Linear layers on a GPU, beyond the table of cases: each tiling, long sums, and a call's cost."""

import gc

import ml_dtypes
import numpy as np
import pytest

import extremes
import oarlock as ol

BFLOAT16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float64, np.float16, BFLOAT16]
EXACT_MODES = ["int8", "int16", "int32_ll", "int8_blocks"]


@pytest.fixture(scope="module")
def many_rows(is_emulated):
    """Enough for the tall tiles, which a product gets only if they fill the chip."""
    return 131 if is_emulated else 20_003


def random(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def moved(device, *arrays):
    return [ol.to_device(a, device) if isinstance(a, np.ndarray) else a for a in arrays]


def linear(device, *arrays, **options):
    return ol.to_device(ol.linear(*moved(device, *arrays), **options), "cpu")


def linear_backward(device, *arrays, **options):
    gradients = ol.linear_backward(*moved(device, *arrays), **options)
    return [ol.to_device(gradient, "cpu") for gradient in gradients]


def doubles(*arrays):
    return [array.astype(np.float64) for array in arrays]


def assert_close(got, exact):
    """To one rounding in its own type, and a few in the type of the sums."""
    of_sums = np.finfo(np.float64 if got.dtype == np.float64 else np.float32).eps
    rounding = float(ml_dtypes.finfo(got.dtype).eps) / 2 * np.abs(exact)
    sizes = np.abs(exact).max(-1, keepdims=True)
    assert got.shape == exact.shape
    assert (np.abs(got.astype(np.float64) - exact) <= rounding + 32 * of_sums * sizes).all()


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [131, 136])
def test_tall_tiles_with_ragged_edges(device, many_rows, dtype, columns):
    arrays = random(dtype, (many_rows, 72), (72, columns), columns)
    x, w, bias = doubles(*arrays)
    y = linear(device, *arrays, activation="relu", alpha=0.5)
    assert_close(y, np.maximum(0.5 * x @ w + bias, 0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_in_tall_tiles(device, many_rows, dtype):
    arrays = random(dtype, (many_rows, 24), (many_rows, 130), (130, 24), 24)
    # As in a model. The rounding of larger sums would show in the activation's slope.
    arrays[2] /= 16
    wanted = ol.linear_backward(*doubles(*arrays), activation="gelu")
    for got, exact in zip(linear_backward(device, *arrays, activation="gelu"), wanted, strict=True):
        assert_close(got, exact)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, 17, 33])
def test_a_split_depth_gives_the_same_bits_each_time(device, dtype, rows):
    arrays = random(dtype, (rows, 600), (600, 24))
    y = linear(device, *arrays)
    assert_close(y, np.matmul(*doubles(*arrays)))
    assert_same_bits(linear(device, *arrays), y)


@pytest.mark.parametrize("mode", extremes.INTEGER_MODES)
def test_scales_neither_overflow_nor_underflow(run, mode):
    extremes.check_extreme_layers(run, mode)


@pytest.mark.parametrize("tiny_side", [0, 1])
def test_float16s_subnormals_count(device, tiny_side):
    x, w = random(np.float16, (40, 64), (64, 48))
    scales = np.roll([2.0**-18, 2.0**12], tiny_side)
    x, w = (x * scales[0]).astype(np.float16), (w * scales[1]).astype(np.float16)
    assert_close(linear(device, x, w), np.matmul(*doubles(x, w)))


def test_alpha_may_be_too_small_for_float32(run):
    extremes.check_tiny_alpha(run)


@pytest.mark.parametrize("dtype", FLOATS)
def test_packing_floats_changes_no_bit(device, dtype):
    x, w = random(dtype, (3, 200), (200, 131))
    assert_same_bits(linear(device, x, ol.pack_weight(w)), linear(device, x, w))


@pytest.mark.parametrize("compute", EXACT_MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_modes_give_the_cpus_bits_in_any_batch(device, many_rows, compute, dtype):
    x, w, bias = random(dtype, (many_rows, 130), (130, 35), 35)
    packed = ol.pack_weight(w, compute)
    wanted = ol.linear(x, packed, bias, alpha=0.3)
    for rows in (1, 17, many_rows):
        assert_same_bits(linear(device, x[:rows], packed, bias, alpha=0.3), wanted[:rows])


@pytest.mark.parametrize("compute", EXACT_MODES)
def test_a_long_line_is_rounded_as_on_the_cpu(device, compute):
    x, w = random(np.float64, (1, 4200), (4200, 2))
    x[0, 4100:] *= 5
    assert_same_bits(linear(device, x, w, compute=compute), ol.linear(x, w, compute=compute))


def test_int16_reaches_beyond_two_signed_bytes(device):
    x = np.array([[1, 0, 0], [-1, 0, 0], [1, 0.997, 0], [0, -0.997, 1]])
    y = linear(device, x, x.T.copy(), compute="int16")
    assert_same_bits(y, ol.linear(x, x.T, compute="int16"))


def test_sums_of_bytes_do_not_wrap(device):
    depth = 140_000
    x, w = np.ones((1, depth)), np.ones((depth, 1))
    packed = ol.pack_weight(w, "int8")
    assert 127 * 127 * depth > 2**31
    assert_same_bits(linear(device, x, packed), ol.linear(x, packed))


def test_a_slope_above_one_does_not_overflow_float16(device):
    grad, x, w = (np.full((1, 1), value, np.float16) for value in (65504, 0.25, 0.25))
    bias = np.full(1, 1.5, np.float16)
    dx, dw, _ = linear_backward(device, grad, x, w, bias, activation="gelu")
    exact = ol.linear_backward(*doubles(grad, x, w, bias), activation="gelu")
    assert_close(dx, exact[0])
    assert_close(dw, exact[1])


@pytest.mark.parametrize("compute", ["int16", "int32", "int8_blocks"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradients_flow_through_a_wide_packed_weight(device, compute, dtype):
    grad, x, w = random(dtype, (3, 9), (3, 21), (21, 9))
    packed = ol.pack_weight(w, compute)
    wanted = ol.linear_backward(grad, x, packed, activation="silu")
    gradients = linear_backward(device, grad, x, packed, activation="silu")
    for got, close in zip(gradients, wanted, strict=True):
        assert_close(got, close)


@pytest.mark.parametrize("compute", ["float", "bfloat16", *EXACT_MODES])
def test_no_call_waits_once_a_weight_is_on_the_device(device, emulator, compute):
    grad, x, w = random(np.float32, (2, 5), (2, 8), (8, 5))
    packed = ol.pack_weight(w, compute)
    grad, x, w = moved(device, grad, x, w)
    ol.linear(x, packed)
    before = emulator.synchronizations, emulator.uploads
    for weight in (w, packed):
        ol.linear(x, weight, compute=compute)
        ol.linear_backward(grad, x, weight, compute=compute, activation="gelu")
    assert (emulator.synchronizations, emulator.uploads) == before


def test_a_packed_weights_layout_is_made_once_and_freed_with_it(device, emulator):
    x, w = random(np.float32, (2, 8), (8, 5))
    x = ol.to_device(x, device)
    gc.collect()
    live = emulator.live_allocations
    packed = ol.pack_weight(w, "int16")
    ol.linear(x, packed)
    launches = emulator.launches
    ol.linear(x, packed)
    assert emulator.launches - launches == 2, "one to round x, and one to multiply"
    del packed
    assert emulator.live_allocations == live


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_plain_weight_is_read_where_it_lies(device, emulator, dtype):
    x, w = moved(device, *random(dtype, (2, 8), (8, 5)))
    launches = emulator.launches
    ol.linear(x, w)
    assert emulator.launches - launches == 1
