import pickle

import numpy as np
import pytest

import extremes
import kalman
import oarlock as ol
from dense import assert_same_bits
from extremes import TYPES, on_the_cpu

# Some orders in each regime: in registers, in lanes, in columns, and blocked.
ORDERS = [1, 2, 3, 4, 5, 8, 13, 33, 62, 150, 300]


def gaussian(rng, shape, dtype):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values


def well_conditioned(batch, n, dtype=np.float64):
    rng = np.random.default_rng(n)
    large = rng.permuted(np.broadcast_to(np.arange(n), (*batch, n)), axis=-1)
    return (gaussian(rng, (*batch, n, n), dtype) + 4 * n**0.5 * np.eye(n)[large]).astype(dtype)


def hard_matrices(n, dtype):
    rng = np.random.default_rng(n)
    info = np.finfo(dtype)
    for condition in (2, info.eps**-0.5, 0.1 / info.eps):
        spread = np.geomspace(1, 1 / float(condition), n)
        u, v = np.linalg.qr(gaussian(rng, (2, n, n), dtype))[0]
        full = u * spread @ v
        upper = np.linalg.qr(full)[1]
        yield from (np.diag(spread), full, upper, upper.T, upper[::-1], upper.T[:, ::-1])
        yield u * np.where(np.arange(n) == n - 1, spread[-1], 1) @ v
    yield np.eye(n)[rng.permutation(n)]
    yield gaussian(rng, (n, n), dtype)
    small = float(info.tiny / info.eps)
    yield from (u * small, u / small)


def norm(x):
    return np.abs(x).sum(axis=-2).max(axis=-1)


def lapack_ratio(a, y):
    epsilon, n = np.finfo(a.dtype).eps / 2, a.shape[-1]
    a, y = (x.astype(np.result_type(x, np.float64)) for x in (a, y))
    residual = np.minimum(norm(np.eye(n) - a @ y), norm(np.eye(n) - y @ a))
    return residual / (n * epsilon * norm(a) * norm(y))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", ORDERS)
def test_lapacks_ratio_is_small_on_hard_matrices(n, dtype):
    a = np.array(list(hard_matrices(n, dtype)), dtype)
    y, info, rcond = ol.inverse_ex(a)
    assert y.dtype == dtype
    assert not info.any()
    assert lapack_ratio(a, y).max() < 30
    assert (info.dtype, rcond.dtype) == (np.int32, y.real.dtype)
    np.testing.assert_allclose(rcond, 1 / (norm(a) * norm(y)), rtol=8 * n * np.finfo(dtype).eps)
    assert_same_bits([ol.inverse(a)], [y])


def test_known_answers():
    assert ol.inverse(np.array([[0.0, 1], [1, 0]])).tolist() == [[0, 1], [1, 0]]
    np.testing.assert_allclose(ol.inverse(np.eye(3, dtype="f4") * 1e-20), np.eye(3) * 1e20, 1e-6)


@pytest.mark.parametrize("dtype", [*TYPES, int])
@pytest.mark.parametrize(
    "a", [[[3, 6], [1, 2]], [[4, 4], [5, 5]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]]
)
def test_rounding_hides_no_singular_matrix(a, dtype):
    with pytest.raises(ol.SingularMatrixError, match=f"pivot {len(a)} is zero"):
        ol.inverse(np.array(a, dtype))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", ORDERS[1:])
def test_the_first_dependent_column_is_found(n, dtype):
    extremes.check_singular_matrices(on_the_cpu, 2 + 600 // n, n, dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_regular_matrices_are_inverted_at_any_scale(dtype):
    extremes.check_regular_extremes(on_the_cpu, dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", [20, 70, 150])
def test_pivots_that_grow_spoil_neither_inverse_nor_verdict(n, dtype):
    extremes.check_growing_pivots(on_the_cpu, n, dtype)


@pytest.mark.parametrize("n", [8, 40, 150])
def test_a_pivot_that_rounding_makes_zero_does_not_stop_a_large_matrix(n):
    a = np.eye(n)
    a[-2:, -2:] = [[1, 1 + 2.0**-30], [1 - 2.0**-30, 1]]
    a[:2, :2] = [[3, 1], [1, 1 / 3]]
    y, info, rcond = ol.inverse_ex(a)
    assert (info, 0 < rcond < 1e-15) == (0, True)
    assert lapack_ratio(a, y) < 30


def test_poses_with_long_translations_are_right_in_every_block():
    rng = np.random.default_rng(0)
    a = np.zeros((100, 4, 4), np.float32)
    a[:, :3, :3] = np.linalg.qr(rng.standard_normal((100, 3, 3)))[0]
    a[:, :3, 3], a[:, 3, 3] = 1e5 * rng.standard_normal((100, 3)), 1
    y, info, rcond = ol.inverse_ex(a)
    assert not info.any()
    np.testing.assert_allclose(rcond, 1 / (norm(a) * norm(y)), 1e-5)
    assert (abs(y - np.linalg.inv(a.astype(float))) <= 1e-6 * abs(y).max(1, keepdims=True)).all()
    assert y[:, 3].tolist() == [[0, 0, 0, 1]] * 100


def test_a_determinant_that_many_primes_divide_is_not_taken_for_zero():
    numbers = np.arange(2**23 - 3, 2**23 - 20_000, -8)
    primes = numbers[(numbers[:, None] % np.arange(2, 2900)).all(1)]
    # The last entry puts each matrix in doubt.
    diagonal = np.r_[primes, 2**31 - 1, 1e-30]
    np.testing.assert_allclose(ol.inverse(np.diag(diagonal)), np.diag(1 / diagonal), 1e-15)


@pytest.mark.parametrize("dtype", TYPES)
def test_rcond_is_never_above_one(dtype):
    for n in (1, 3, 9, 30):
        a = np.random.default_rng(0).uniform(1, 2, (200, 1, 1)) * np.eye(n) * (0.6 + 0.8j)
        rcond = ol.inverse_ex((a if extremes.is_complex(dtype) else a.real).astype(dtype)).rcond
        assert 0.999 < rcond.min() <= rcond.max() <= 1


@pytest.mark.parametrize("n", [3, 40, 300])
def test_a_second_look_gives_the_same_bits_in_any_batch_and_on_any_threads(n):
    a = well_conditioned((3 + 3000 // n**2,), n, np.float32)
    a[1:, :, 0] *= 1e-20
    a[2, :, 1] = 2 * a[2, :, 2]
    ol.set_num_threads(1)
    expected = ol.inverse_ex(a)
    ol.set_num_threads(3)
    assert_same_bits(ol.inverse_ex(np.asfortranarray(a)), expected)
    assert_same_bits([ol.inverse(a[1])], [expected.inverse[1]])


def test_rcond_holds_where_the_inverse_is_subnormal():
    assert ol.inverse_ex(np.array([[1e38 + 1e38j]], np.complex64)).rcond == pytest.approx(1, 1e-5)


def test_any_byte_but_zero_is_true():
    assert ol.inverse(np.diag(np.uint8([2, 255])).view(bool)).tolist() == [[1, 0], [0, 1]]


def test_a_singular_matrix_is_named():
    a = np.array([np.eye(2), [[1, 2], [2, 4]], 2 * np.eye(2)])
    with pytest.raises(ol.SingularMatrixError, match=r"at index 1 is singular \(pivot 2 is zero"):
        ol.inverse(a)
    with pytest.raises(np.linalg.LinAlgError, match=r"^inverse: the matrix is singular") as caught:
        ol.inverse(a[1])
    assert type(pickle.loads(pickle.dumps(caught.value))) is ol.SingularMatrixError
    y, info, rcond = ol.inverse_ex(a)
    np.testing.assert_array_equal(y, [np.eye(2), np.full((2, 2), np.nan), np.eye(2) / 2])
    assert (info.tolist(), rcond.tolist()) == ([0, 2, 0], [1, 0, 1])


@pytest.mark.parametrize("n", [3, 9, 40])
def test_the_first_of_many_singular_matrices_is_named(n):
    a = well_conditioned((30, 2000 // n), n, np.float32)
    a[4, 1:, :, 2] = a[5:, :, :, 0] = 0
    with pytest.raises(ol.SingularMatrixError, match=r"index \(4, 1\) is singular \(pivot 3 "):
        ol.inverse(a)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", ORDERS[1:-1])
def test_bad_matrices_leave_their_neighbours_intact(n, dtype):
    clean = well_conditioned((19,), n, dtype)
    a = clean.copy()
    a[1, :, n // 2] = 0
    a[3, 0] = a[3, -1]
    a[5, -1, 0] = np.nan
    a[16, 0, -1] = np.inf
    a[18, :, 0], a[18, 0, -1] = 0, np.nan
    bad = np.isin(np.arange(19), [1, 3, 5, 16, 18])
    y, info, rcond = ol.inverse_ex(a)
    assert np.isnan(y[bad].view(rcond.dtype)).all()
    assert info[bad].tolist() == [n // 2 + 1, n, 0, 0, 0]
    np.testing.assert_array_equal(rcond[bad], [0, 0, np.nan, np.nan, np.nan])
    assert_same_bits([y[~bad], info[~bad], rcond[~bad]], ol.inverse_ex(clean[~bad]))
    assert_same_bits([ol.inverse(a[4:])[13]], [ol.inverse(a[17])])


def test_a_large_batch_is_right_throughout():
    a = well_conditioned((65_537,), 3, np.float32)
    assert lapack_ratio(a, ol.inverse(a)).max() < 30


@pytest.mark.parametrize("shape", [(0, 3, 3), (5, 0, 0), (0, 0), (2, 0, 40, 40)])
def test_empty_shapes(shape):
    a = np.zeros(shape, np.float32)
    y, info, rcond = ol.inverse_ex(a)
    assert y.shape == ol.inverse(a).shape == ol.inverse_backward(a, y).shape == shape
    assert_same_bits([info, rcond], [np.zeros(shape[:-2], "i4"), np.ones(shape[:-2], "f4")])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("n", [3, 40])
def test_integers_become_float64(dtype, n):
    a = np.tri(n, dtype=dtype)[::-1]
    assert_same_bits(ol.inverse_ex(a), ol.inverse_ex(a.astype(float)))
    assert_same_bits([ol.inverse(a.tolist())], [ol.inverse(a)])


def in_records(x):
    records = np.zeros(x.shape, [("other", x.real.dtype), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        in_records,
        lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.pad(x, 1)[1:-1, 1:-1, 1:-1, 1:-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("n", [3, 7, 35])
def test_any_layout_gives_the_same_bits(layout, dtype, n):
    a = well_conditioned((3, 16), n, dtype)
    y = ol.inverse(a)
    assert_same_bits(ol.inverse_ex(layout(a)), ol.inverse_ex(a))
    assert_same_bits([ol.inverse_backward(layout(a), layout(y))], [ol.inverse_backward(a, y)])


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("n", [1, 4, 9, 40])
def test_the_gradient_matches_finite_differences(dtype, n):
    a = well_conditioned((3,), n, dtype)
    grad, direction = gaussian(np.random.default_rng(0), (2, *a.shape), dtype)
    losses = [np.vdot(grad, ol.inverse(a + step * direction)).real for step in (1e-6, -1e-6)]
    slope = np.vdot(ol.inverse_backward(grad, ol.inverse(a)), direction).real
    np.testing.assert_allclose(slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("function", [ol.inverse, ol.inverse_ex])
@pytest.mark.parametrize(
    ("a", "kind", "text"),
    [
        (np.ones((2, 3)), ValueError, r"a is \[2, 3\], but must be square: \[..., n, n\]"),
        (np.ones(3), ValueError, r"a is \[3\], but must be \[..., n, n\]"),
        (2.0, ValueError, r"a is \[\], but must be"),
        (np.ones((2, 2), np.float16), TypeError, "a is float16, but must be float32, float64, "),
        (np.ones((2, 2), "M8[s]"), TypeError, r"a is datetime64\[s\], but must be an array of"),
        (None, TypeError, "a is missing"),
        (np.broadcast_to(1.0, (2**21, 2**21)), ValueError, r"a's order \(n\) is 2097152, above"),
        (np.broadcast_to(1.0, (2**45, 3, 3)), MemoryError, "cannot allocate"),
    ],
)
def test_bad_input_is_refused(function, a, kind, text):
    with pytest.raises(kind, match=f"^{function.__name__}: {text}"):
        function(a)


def test_a_gradient_must_match_the_inverse():
    y = np.ones((2, 3, 3))
    with pytest.raises(ValueError, match=r"grad is \[3, 3\], but must start with \[2\]"):
        ol.inverse_backward(y[0], y)
    with pytest.raises(TypeError, match="grad is float32, but y is float64"):
        ol.inverse_backward(y.astype("f4"), y)


def test_the_kalman_example_filters_and_skips_the_broken_sensor(capsys):
    kalman.main()
    assert capsys.readouterr().out.splitlines() == [
        "position error: 1.00 as seen, 0.56 filtered",
        "mean log-likelihood: -4.83",
        "targets skipped: [7]",
    ]
