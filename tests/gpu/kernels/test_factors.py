"""solve, det, slogdet and cholesky on a GPU, where the table of cases does not reach."""

import numpy as np
import pytest

import factor_checks as checks
import oarlock as ol

# In a thread, in a block, and in panels.
EACH_KERNEL = pytest.mark.parametrize(
    ("n", "dtype"), [(3, np.complex64), (7, np.float64), (12, np.complex128), (67, np.float32)]
)


@EACH_KERNEL
def test_lapacks_ratios_are_small(run, n, dtype):
    checks.check_solutions(run, n, 2, dtype)
    checks.check_extreme_sides(run, min(n, 9), dtype)
    checks.check_factors(run, n, dtype)
    checks.check_determinants(run, min(n, 20), dtype)


@EACH_KERNEL
def test_bad_matrices_are_found_and_cost_only_themselves(run, n, dtype):
    checks.check_singular_matrices(run, 2, n, dtype)
    checks.check_gradients_of_zero(run, n, dtype)
    checks.check_bits_in_a_batch(run, min(n, 9), dtype)


def test_a_large_matrix_gets_the_plain_methods_scratch_only_if_it_needs_it(run, emulator):
    a = 4 * np.eye(260, dtype=np.float32)
    emulator.largest_allocation = 0
    np.testing.assert_array_equal(run(ol.cholesky, a), a / 2)
    assert emulator.largest_allocation < 3 * a.nbytes
    a[2, 2] = -1
    assert run(ol.cholesky_ex, a)[1] == 3
    assert emulator.largest_allocation > 3 * a.nbytes


@pytest.mark.parametrize("n", [3, 9])
def test_the_gradient_of_det_is_the_cofactors(run, n):
    checks.check_cofactors(run, n, np.complex128)
