"""The inverse on a GPU, where the table of cases does not reach."""

import numpy as np
import pytest

import extremes
import oarlock as ol
from extremes import TYPES

# In a thread, in lanes, and in shared memory.
SMALL_ORDERS = [3, 7, 35]
SMALL_CASES = [(n, dtype) for dtype in TYPES for n in SMALL_ORDERS]
# No chip's shared memory holds these.
BLOCKED_CASES = [(243, np.float32), (123, np.complex128)]


def gaussian(shape, dtype):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def norm(x):
    return np.abs(x).sum(axis=-2).max(axis=-1)


def assert_inverts(a, y, info, rcond):
    epsilon, n = np.finfo(a.dtype).eps, a.shape[-1]
    a, y = (x.astype(np.result_type(x, np.float64)) for x in (a, y))
    residual = np.minimum(norm(np.eye(n) - a @ y), norm(np.eye(n) - y @ a))
    assert (residual / (n * epsilon / 2 * norm(a) * norm(y))).max() < 30
    assert not info.any()
    np.testing.assert_allclose(rcond, 1 / (norm(a) * norm(y)), rtol=8 * n * epsilon)


@pytest.mark.parametrize(("n", "dtype"), SMALL_CASES + BLOCKED_CASES[1:])
def test_lapacks_ratio_is_small_on_hard_matrices(run, n, dtype):
    limits = np.finfo(dtype)
    u, v = np.linalg.qr(gaussian((2, n, n), np.result_type(dtype, np.float64)))[0]
    full = u * np.geomspace(1, 10 * float(limits.eps), n) @ v
    small = float(limits.tiny / limits.eps)
    a = np.array([full, np.linalg.qr(full)[1][::-1], u * small, u / small], dtype)
    assert_inverts(a, *run(ol.inverse_ex, a))


@pytest.mark.parametrize(("n", "dtype"), SMALL_CASES + BLOCKED_CASES)
def test_bad_matrices_get_the_cpus_verdicts_and_spare_their_neighbour(run, n, dtype):
    a = gaussian((4, n, n), dtype)
    a[0, 0] = a[0, -1]
    a[1, :, 1], a[1, 0, -1] = 0, np.nan
    a[3, -1, 0] = np.inf
    y, info, rcond = run(ol.inverse_ex, a)
    assert np.isnan(y[[0, 1, 3]].view(rcond.dtype)).all()
    assert info.tolist() == [n, 0, 0, 0]
    np.testing.assert_array_equal(rcond[[0, 1, 3]], [0, np.nan, np.nan])
    assert_inverts(a[2], y[2], info[2], rcond[2])
    assert run(ol.inverse, a[2]).tobytes() == y[2].tobytes()


# The last orders that fit shared memory on AMD's chips, an A100 and an H100.
@pytest.mark.parametrize("n", [56, 96, 112])
def test_both_sides_of_shared_memorys_limit(run, n):
    for order in (n, n + 1):
        a = gaussian((order, order), np.complex128)
        assert_inverts(a, *run(ol.inverse_ex, a))


def test_a_strip_too_tall_for_shared_memory(run, device, is_emulated):
    if is_emulated and device == "cuda":
        pytest.skip("with so much shared memory, this takes too long to emulate")
    n = 470 if is_emulated else 2100
    a = gaussian((n, n), np.complex128)
    assert_inverts(a, *run(ol.inverse_ex, a))


@pytest.mark.parametrize(("count", "n"), [(65_537, 2), (601, 6), (39, 33)])
def test_a_batch_larger_than_the_grid(run, count, n):
    a = gaussian((count, n, n), np.float32)
    assert_inverts(a, *run(ol.inverse_ex, a))


@pytest.mark.parametrize(("n", "dtype"), SMALL_CASES)
def test_the_first_dependent_column_is_found(run, n, dtype):
    extremes.check_singular_matrices(run, 1500 // n**2 + 2, n, dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_regular_matrices_are_inverted_at_any_scale(run, dtype):
    extremes.check_regular_extremes(run, dtype)


@pytest.mark.parametrize(("n", "dtype"), [(20, np.float32), (70, np.float64), (257, np.float32)])
def test_pivots_that_grow_spoil_neither_inverse_nor_verdict(run, n, dtype):
    extremes.check_growing_pivots(run, n, dtype)


def test_a_large_matrix_in_a_graph_gets_its_verdict_with_no_wait(device, emulator, monkeypatch):
    a, steps = extremes.singular_matrices(1, 257, np.float32)
    a, before = ol.to_device(a, device), emulator.synchronizations
    with monkeypatch.context() as patch:
        patch.setattr(emulator, "is_capturing", True)
        info = ol.inverse_ex(a).info
    assert emulator.synchronizations == before
    assert ol.to_device(info, "cpu") == steps


@pytest.mark.parametrize("dtype", TYPES)
def test_extreme_entries_get_the_cpus_verdicts(run, dtype):
    limits = np.finfo(dtype)
    huge, subnormal = limits.max, limits.smallest_subnormal
    a = np.array([[[huge, 0], [huge, 0]], [[subnormal, 0], [0, 1]], [[0, 1], [1, 0]]], dtype)
    for got, wanted in zip(run(ol.inverse_ex, a), ol.inverse_ex(a), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("batch", "n"), [((), 3), ((300,), 3), ((2, 3), 9), ((2, 1, 2), 33), ((2,), 123)]
)
def test_the_first_singular_matrix_is_named_as_on_the_cpu(run, batch, n):
    a = gaussian((*batch, n, n), np.complex128)
    matrices = a.reshape(-1, n, n)
    matrices[len(matrices) // 2 :, :, 2] = matrices[len(matrices) // 2 + 1 :, :, 0] = 0
    with pytest.raises(ol.SingularMatrixError) as wanted:
        ol.inverse(a)
    with pytest.raises(ol.SingularMatrixError) as got:
        run(ol.inverse, a)
    assert str(got.value) == str(wanted.value)


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"])
@pytest.mark.parametrize("n", SMALL_ORDERS)
def test_integers_become_float64(run, n, dtype):
    a = (-np.tri(n, dtype=int)[::-1]).astype(dtype)
    assert run(ol.inverse, a).tobytes() == run(ol.inverse, a.astype(float)).tobytes()


def test_any_byte_but_zero_is_true(run):
    assert run(ol.inverse, np.diag(np.uint8([2, 255])).view(bool)).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("count", "n"), [(10_000, 2), (70, 5), (2, 44), (2, 45), (2, 64), (2, 65), (2, 68), (1, 131)]
)
def test_the_gradient_is_the_cpus(run, count, n, dtype):
    grad, y = gaussian((2, count, n, n), dtype)
    wanted = ol.inverse_backward(grad, y)
    error = np.abs(run(ol.inverse_backward, grad, y) - wanted)
    terms = np.sqrt(
        np.abs(y.swapaxes(1, 2)) ** 2 @ np.abs(grad) ** 2 @ np.abs(y.swapaxes(1, 2)) ** 2
    )
    sizes = np.maximum(terms, np.abs(wanted)).max(-1, keepdims=True).clip(max=np.abs(wanted).max())
    assert (error < 16 * np.finfo(dtype).eps * sizes).all()


@pytest.mark.parametrize("n", [*SMALL_ORDERS, 123])
def test_only_inverse_waits_and_only_once(device, emulator, n):
    a = ol.to_device(gaussian((n, n), np.complex128), device)
    before = emulator.synchronizations
    ol.inverse_backward(a, ol.inverse_ex(a).inverse)
    assert emulator.synchronizations == before
    ol.inverse(a)
    assert emulator.synchronizations == before + 1
