"""JAX's own arrays, which need a real GPU."""

import numpy as np
import pytest

from attending import X, attend


def test_jax_eagerly_and_under_jit(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() == "cpu":
        pytest.skip("this JAX is for CPUs")
    x = jax.numpy.asarray(X)
    for function in (attend, jax.jit(attend)):
        np.testing.assert_allclose(function(x), attend(X), atol=1e-5)
