"""What a definition declares, as JAX follows it: derivatives and sizes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from peaks import assert_a_constant_bias_costs_no_gradient

MODES = pytest.mark.parametrize("mode", [lambda function: function, jax.jit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def _use_64_bits():
    with jax.enable_x64():
        yield


def randn(*shape):
    return jnp.asarray(np.random.default_rng(len(shape)).standard_normal(shape))


@MODES
def test_a_forward_mode_operator_gives_tangents(contracts, mode):
    a, b = randn(2, 1, 4), randn(3, 4)
    check_grads(mode(contracts.dot), (a, b), order=1, modes=["fwd"])
    np.testing.assert_allclose(mode(jax.jacfwd(contracts.dot, 1))(a[0, 0], b[0]), a[0, 0])
    with pytest.raises(NotImplementedError, match="dot: a needs a gradient, but there is no back"):
        mode(jax.grad(contracts.dot))(a[0, 0], b[0])
    with pytest.raises(TypeError, match="dot_tangent: forward-mode derivatives are not defined"):
        mode(jax.jacfwd(jax.jacfwd(lambda a: contracts.dot(a, a))))(b[0])


@MODES
@pytest.mark.parametrize(
    ("outer", "inner"), [*itertools.product([jax.jacfwd, jax.jacrev], repeat=2)]
)
def test_the_modes_nest_in_any_order(contracts, mode, outer, inner):
    def hessian(square):
        return mode(outer(inner(lambda x: jnp.sin(jax.vmap(square)(x)).sum())))(randn(2, 3))

    np.testing.assert_allclose(hessian(contracts.square), hessian(jnp.square), atol=1e-12)


@MODES
def test_a_formula_takes_an_absent_inputs_tangent_for_zero_and_refuses_its_value(contracts, mode):
    x, w = randn(2, 3), randn(3)
    check_grads(mode(contracts.shifted), (x, w), order=1)
    check_grads(mode(lambda b: contracts.shifted(x, w, b)), (randn(1),), order=1)
    with pytest.raises(NotImplementedError, match="for x's derivative uses w, which was left out"):
        mode(jax.grad(contracts.shifted))(1.0)


@MODES
def test_a_number_keeps_its_own_type(contracts, mode):
    assert mode(contracts.above)(jnp.array([0.25, 0.75]), 0.5).tolist() == [False, True]


@MODES
def test_vmap_keeps_the_broadcasting_of_each_example(contracts, mode):
    a, b = randn(5, 4), randn(5, 3, 4)
    np.testing.assert_allclose(mode(jax.vmap(contracts.dot))(a, b), (a[:, None] * b).sum(-1))


def test_a_constant_bias_costs_no_gradient(python):
    step = """
        import jax
        def attend(q, bias):
            return ol.sparse_attention(q, q, q, pattern, bias=bias).sum()
        q, bias = jax.block_until_ready(jax.device_put((q, bias)))
        jax.jit(ol.add)(q, q)
        def step(trains_bias):
            gradient = jax.jit(jax.grad(attend, (0, 1) if trains_bias else 0))
            jax.block_until_ready(gradient(q, bias))"""
    assert_a_constant_bias_costs_no_gradient(python, step)
