"""A backward call computes only the gradients that are wanted, and those keep their bits."""

import itertools

import numpy as np
import pytest

import oarlock as ol

RANDOM = np.random.default_rng(0)
PATTERN = ol.Pattern.causal(40) & ol.Pattern.window(40, 30)


def attention(**wanted):
    q, k, v, grad = np.random.default_rng(1).standard_normal((4, 2, 40, 8), np.float32)
    bias = np.cos(np.arange(PATTERN.nnz, dtype=np.float32))
    out, lse = ol.sparse_attention(q, k, v, PATTERN, bias=bias, return_lse=True)
    return ol.sparse_attention_backward(grad, q, k, v, out, lse, PATTERN, bias=bias, **wanted)


def linear(**wanted):
    x, w, grad = np.random.default_rng(2).standard_normal((3, 20, 20), np.float32)
    return ol.linear_backward(grad, x, w, w[0], activation="gelu", **wanted)


def divide(**wanted):
    grad, a = np.random.default_rng(3).standard_normal((2, 3, 4))
    da, db = ol.divide_backward(grad, ol.Csr.from_dense(a * (a > 0)), np.arange(1.0, 5), **wanted)
    return da and da.values, db


@pytest.mark.parametrize(
    ("backward", "names"),
    [(attention, "dq dk dv dbias"), (linear, "dx dw dbias"), (divide, "da db")],
)
def test_each_choice_gives_the_bits_of_the_whole_call(backward, names):
    names, whole = names.split(), backward()
    for choice in itertools.product([False, True], repeat=len(names)):
        found = backward(wanted=list(itertools.compress(names, choice)))
        assert [gradient is not None for gradient in found] == list(choice)
        for own, expected in itertools.compress(zip(found, whole, strict=True), choice):
            np.testing.assert_array_equal(own, expected, strict=True)


@pytest.mark.parametrize(
    ("wanted", "kind"), [(["dq"], ValueError), ("dx", TypeError), (1, TypeError)]
)
def test_wanted_must_list_the_operators_gradients(wanted, kind):
    with pytest.raises(kind, match=r"linear_backward: wanted is .*some of \['dx', 'dw', 'dbias'\]"):
        linear(wanted=wanted)
