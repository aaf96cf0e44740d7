"""What every device must get right in solve, det, slogdet and cholesky.

Each check takes `run`, as those of extremes.py do. Ratios are LAPACK's, whose limit is 30.
"""

import numpy as np
import pytest

import oarlock as ol
from extremes import integers, is_complex, singular_matrices, wilkinson


def gaussian(shape, dtype):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if is_complex(dtype) else real).astype(dtype)


def wide(x):
    return np.asarray(x, np.result_type(x, np.float64))


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def norm(x):
    return np.abs(x).sum(-2).max(-1)


def hard_matrices(n, dtype):
    """Ill conditioned, triangular, with entries that grow, and near underflow and overflow."""
    limits = np.finfo(dtype)
    u, v = np.linalg.qr(wide(gaussian((2, n, n), dtype)))[0]
    graded = [u * np.geomspace(1, x, n) @ v for x in (1e-4, 10 * float(limits.eps))]
    small = float(limits.tiny / limits.eps)
    upper = np.linalg.qr(graded[0])[1]
    growing = np.triu(wilkinson(n)) - 0.99 * np.tri(n, k=-1)
    growing[-1, :-1] = 0
    return np.array([*graded, upper[::-1], wilkinson(n), growing, u * small, u / small], dtype)


def check_solutions(run, n, columns, dtype):
    a = hard_matrices(n, dtype)
    b = (wide(a) @ gaussian((n, columns), dtype)).astype(dtype)
    x, info = run(ol.solve_ex, a, b)
    assert not info.any()
    a, b, x = map(wide, (a, b, x))
    scales = norm(a)[:, None, None]
    residual = np.abs(b / scales - a / scales @ x).sum(-2) / np.abs(x).sum(-2)
    assert residual.max() / (np.finfo(dtype).eps / 2) < 30


def check_extreme_sides(run, n, dtype):
    """Elimination overflows in the first, and one scale does not suit both sides in the second."""
    most = np.finfo(dtype).maxexp
    a = np.array([np.eye(n), np.eye(n) * 2.0 ** (most // 2)], dtype)
    b, expected = np.zeros((2, 2, n, 1), dtype)
    a[0, :2, :2] = [[4, 4], [4, -4]]
    b[0, :2, 0], expected[0, 1] = [2.0 ** (most - 1), -(2.0 ** (most - 1))], 2.0 ** (most - 3)
    a[1, 1, 1] = 2.0 ** (most // 16)
    b[1, 1], expected[1, 1] = 2.0 ** (-most * 3 // 4), 2.0 ** (-most * 13 // 16)
    assert run(ol.solve, a, b).tolist() == expected.tolist()


def check_determinants(run, n, dtype):
    limits = np.finfo(dtype)
    a = np.linalg.qr(gaussian((4, n, n), dtype))[0] + gaussian((4, n, n), dtype) / (4 * n)
    a[1] = wilkinson(n) / 2
    sign, logarithm = np.linalg.slogdet(wide(a))
    tolerance = 4 * n * limits.eps
    np.testing.assert_allclose(run(ol.det, a), sign * np.exp(logarithm), rtol=tolerance)
    for shift in (0, limits.maxexp - 8, limits.minexp + limits.nmant + 20):
        found = run(ol.slogdet, a * 2.0**shift)
        np.testing.assert_allclose(found[0], sign, atol=tolerance)
        expected = logarithm + n * shift * np.log(2)
        np.testing.assert_allclose(found[1], expected, 4 * limits.eps, tolerance)
    huge = np.eye(n, dtype=dtype) * 2.0 ** (limits.maxexp // 3)
    assert n < 3 or run(ol.det, huge * 8) == np.inf
    assert n < 4 or run(ol.det, np.linalg.inv(huge)) == 0


def check_factors(run, n, dtype):
    limits = np.finfo(dtype)
    u = np.linalg.qr(wide(gaussian((n, n), dtype)))[0]
    graded = [u * np.geomspace(1, x, n) @ adjoint(u) for x in (0.5, 1e-3, 100 * float(limits.eps))]
    small = float(limits.tiny / limits.eps)
    a = np.array([*graded, graded[1] * small, graded[1] / small], dtype)
    a = np.tril(a, -1) + adjoint(np.tril(a, -1)) + a.real * np.eye(n, dtype=dtype)
    factor, info = run(ol.cholesky_ex, np.where(np.tri(n, dtype=bool), a, np.nan).astype(dtype))
    assert not info.any()
    assert not np.triu(factor, 1).any()
    a, factor = wide(a), wide(factor)
    assert (norm(factor @ adjoint(factor) - a) / norm(a) / (n * limits.eps / 2)).max() < 30


def check_singular_matrices(run, count, n, dtype):
    a, steps = singular_matrices(count, n, dtype)
    x, info = run(ol.solve_ex, a, np.ones(n, dtype))
    assert info.tolist() == steps.tolist()
    assert np.isnan(x).all()
    assert not run(ol.det, a).any()
    sign, logarithm = run(ol.slogdet, a)
    assert not sign.any()
    assert (logarithm == -np.inf).all()
    with pytest.raises(
        ol.SingularMatrixError, match=rf"^solve: .* 0 is singular \(pivot {steps[0]} "
    ):
        run(ol.solve, a, np.ones(n, dtype))
    thin = integers(np.random.default_rng(n), (count, n, n - 1), dtype)
    grams = (thin @ adjoint(thin)).astype(dtype)
    factor, info = run(ol.cholesky_ex, grams)
    assert info.all()
    assert np.isnan(factor).all()
    with pytest.raises(ol.SingularMatrixError, match=r"^cholesky: .* 0 is not positive definite"):
        run(ol.cholesky, grams)


def check_bits_in_a_batch(run, n, dtype):
    a, b = gaussian((21, n, n), dtype), gaussian((21, n, 2), dtype)
    a[::2] = a[::2] @ adjoint(a[::2])
    a[4], a[6, 0, 0] = 1, np.nan
    for function, inputs in {ol.solve_ex: (a, b), ol.slogdet: (a,), ol.cholesky_ex: (a,)}.items():
        together = run(function, *inputs)
        for index in (0, 4, 5, 6, 20):
            alone = run(function, *(np.asfortranarray(x[index]) for x in inputs))
            assert [x[index].tobytes() for x in together] == [x.tobytes() for x in alone]
    shared = run(ol.solve, a[1], b)
    assert shared[7].tobytes() == run(ol.solve, a[1], b[7]).tobytes()


def check_gradients_of_zero(run, n, dtype):
    bad = np.array([np.ones((n, n)), np.full((n, n), np.nan)], dtype)
    nans, zeros = bad[[1, 1]], np.zeros_like(bad)
    gradients = [
        *run(ol.solve_backward, zeros, bad, nans),
        run(ol.inverse_backward, zeros, nans),
        run(ol.cholesky_backward, zeros, nans),
        run(ol.det_backward, zeros[:, 0, 0], bad),
        run(ol.slogdet_backward, zeros[:, 0, 0].real, bad),
    ]
    assert not np.any(gradients)


def check_cofactors(run, n, dtype):
    """At a regular matrix, and at those of rank n - 1 and n - 2."""
    a = integers(np.random.default_rng(n), (4, n, n), dtype, 3)
    a[1:, :, -1] = a[1:, :, 0]
    a[2, :, -1] = a[3, :, 1] = 0
    minors = [[np.delete(np.delete(a, i, 1), j, 2) for j in range(n)] for i in range(n)]
    signs = (-1) ** np.add.outer(range(n), range(n))
    expected = np.linalg.det(minors).transpose(2, 0, 1).round().conj() * signs
    found = run(ol.det_backward, np.ones(4, dtype), a.astype(dtype))
    np.testing.assert_allclose(
        found, expected, atol=100 * np.finfo(dtype).eps * abs(expected).max()
    )
    large = 2.0 ** (np.finfo(dtype).maxexp * 3 // 4)
    found = run(ol.det_backward, np.ones((), dtype), np.array([[large, 1], [2, large]], dtype))
    np.testing.assert_allclose(found, [[large, -2], [-1, large]], rtol=1e-6)
    top = np.array(np.finfo(dtype).max, dtype)
    found = run(ol.det_backward, top, np.eye(2, dtype=dtype) * 0.875)
    np.testing.assert_allclose(found, np.eye(2) * (top * 0.875), rtol=1e-6)
