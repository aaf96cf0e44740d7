"""solve, det, slogdet and cholesky on a GPU, where the table of cases does not reach."""

import numpy as np
import pytest

import factor_checks as checks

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


@pytest.mark.parametrize("n", [3, 9])
def test_the_gradient_of_det_is_the_cofactors(run, n):
    checks.check_cofactors(run, n, np.complex128)
