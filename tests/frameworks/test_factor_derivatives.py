"""The inverse's and the factorizations' derivatives, in both modes, against the frameworks' own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import oarlock as ol
from factor_checks import adjoint, gaussian

# Each takes a library, a matrix, and right-hand sides.
FUNCTIONS = {
    "inverse": lambda own, a, b: (ol.inverse if own is ol else own.inv)(a) @ b,
    "solve": lambda own, a, b: own.solve(a, b),
    "det": lambda own, a, b: own.det(a) * b,
    "slogdet": lambda own, a, b: own.slogdet(a)[0] * b + own.slogdet(a)[1],
    "cholesky": lambda own, a, b: own.cholesky(a @ adjoint(a)) @ b,
}
EACH = pytest.mark.parametrize("name", FUNCTIONS)
INPUTS = gaussian((2, 3, 3), float) + 3 * np.eye(3)


@pytest.fixture(autouse=True)
def _use_64_bits():
    with jax.enable_x64():
        yield


@EACH
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_pytorchs_tangents_match_finite_differences_to_second_order(name, dtype):
    a, b = (torch.tensor(x, requires_grad=True) for x in gaussian((2, 2, 2), dtype) + np.eye(2))

    def function(a, b):
        return FUNCTIONS[name](ol, a, b)

    assert torch.autograd.gradcheck(function, (a, b), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (a, b), check_fwd_over_rev=True)


@pytest.mark.parametrize("learned", [0, 1])
def test_solve_has_a_second_derivative_in_one_input_alone(learned):
    inputs = [torch.tensor(x, requires_grad=at == learned) for at, x in enumerate(INPUTS)]
    assert torch.autograd.gradgradcheck(ol.solve, inputs, check_fwd_over_rev=True)


def test_rcond_has_a_tangent():
    a = torch.tensor(gaussian((2, 3, 3), np.complex128), requires_grad=True)
    assert torch.autograd.gradcheck(lambda a: ol.inverse_ex(a).rcond, a, check_forward_ad=True)


@EACH
@pytest.mark.parametrize("transform", ["jacfwd", "hessian"])
def test_transforms_give_jaxs_own_results_in_both_frameworks(name, transform):
    def loss_with(own):
        return lambda both: (FUNCTIONS[name](own, both[0], both[1]) ** 2).sum()

    expected = jax.jit(getattr(jax, transform)(loss_with(jnp.linalg)))(INPUTS)
    in_jax = jax.jit(getattr(jax, transform)(loss_with(ol)))(INPUTS)
    in_torch = getattr(torch.func, transform)(loss_with(ol))(torch.tensor(INPUTS))
    for found in (in_jax, in_torch):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: ol.solve_ex(a, a).x,
        lambda a: ol.inverse_ex(a).inverse,
        lambda a: ol.inverse_ex(a).rcond,
        lambda a: ol.cholesky_ex(a).factor,
        lambda a: ol.slogdet(a).sign + ol.slogdet(a).logabsdet,
        ol.det,
    ],
)
def test_a_bad_matrix_can_be_masked_out_of_a_loss(function):
    batch = np.array([[[2.0, 1], [1, 3]], np.ones((2, 2)), np.full((2, 2), np.nan)])
    a = torch.tensor(batch, requires_grad=True)
    function(a)[0].sum().backward()
    assert a.grad[0].isfinite().all()
    assert not a.grad[1:].any()
    assert not jax.grad(lambda a: function(a)[0].sum())(batch)[1:].any()
