"""Calls that every bridge is held to. Each takes float64 or complex128 arrays, and gives one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import oarlock as ol

PATTERN = ol.Pattern.window(6, 2) | ol.Pattern.global_tokens(6, [4])
PER_HEAD = ol.Pattern.stack([ol.Pattern.causal(6), PATTERN])
PER_BATCH = ol.Pattern.stack([PER_HEAD, ol.Pattern.stack([PATTERN, PATTERN])])
KEY_MASK = np.array([[1, 1, 0, 1, 1, 1], [1, 0, 1, 1, 1, 0]], bool)
PACKED = ol.pack_weight(np.arange(12.0).reshape(4, 3) / 7)
INDICES = np.array([[0, -1], [0, 0], [1, 0], [2, 1], [-1, -1], [2, 0]])
RANGES = np.array([[[0, 4]] * 6, [[1, 9]] * 6])
EDGES = np.array([[0, 3, 3, 1, 2, 3, 0], [1, 1, 1, 0, 2, 0, 0]])
NODES = (3, 2, 3), (4, 2, 3), (4, 2, 2)
HEADS = (2, 2, 6, 3), (2, 1, 6, 3), (2, 1, 6, 2)


@dataclass
class Case:
    function: Callable  # It takes the extensions' operators first.
    shapes: tuple
    dtype: type = np.float64
    twice: bool = False  # Whether it has a second derivative.

    def inputs(self, *batch, seed=0):
        rng = np.random.default_rng(seed)
        arrays = []
        for shape in self.shapes:
            x = rng.uniform(0.5, 1.5, batch + shape) * rng.choice([-1, 1], batch + shape)
            if self.dtype is np.complex128:
                x = x + 1j * rng.standard_normal(batch + shape)
            is_square = len(shape) > 1 and shape[-1] == shape[-2]
            arrays.append(np.asarray(x + 4 * np.eye(shape[-1]) if is_square else x))
        return arrays


def _attention(pattern, **options):
    return lambda _, q, k, v: ol.sparse_attention(q, k, v, pattern, **options)


def _with_lse(_, q, k, v):
    out, lse = ol.sparse_attention(q, k, v, PATTERN, return_lse=True)
    return out * lse[..., None]


CASES = {
    "attention": Case(_attention(PATTERN, scale=0.7), HEADS),
    "attention, one head": Case(_attention(PATTERN), ((6, 3), (6, 3), (6, 2))),
    "attention, per head": Case(_attention(PER_HEAD, key_mask=KEY_MASK), HEADS),
    "attention, per batch": Case(_attention(PER_BATCH), HEADS),
    "attention, with lse": Case(_with_lse, HEADS),
    "attention, lse alone": Case(
        lambda _, *qkv: ol.sparse_attention(*qkv, PATTERN, return_lse=True)[1], HEADS
    ),
    "attention, with bias": Case(
        lambda _, q, k, v, bias: ol.sparse_attention(q, k, v, PATTERN, bias=bias, softcap=2.0),
        (*HEADS, (2, PATTERN.nnz)),
    ),
    "attention, with relative_bias": Case(
        lambda _, q, k, v, table: ol.sparse_attention(
            q, k, v, PATTERN, relative_bias=table, positions=np.array([0, 1, 2, 5, 6, 7])
        ),
        (*HEADS, (2, 7)),
    ),
    "attention, with dropout": Case(_attention(PER_HEAD, dropout=0.4, seed=5), HEADS),
    "attention, with key_range": Case(_attention(None, key_range=RANGES), HEADS),
    "selected attention": Case(
        lambda _, *qkv: ol.selected_attention(*qkv, INDICES, block_size=2, key_range=RANGES), HEADS
    ),
    "selected attention, of the top keys": Case(
        lambda _, q, k, v: ol.selected_attention(q, k, v, ol.top_keys(q, k, 3, causal=True)), HEADS
    ),
    "attention weights": Case(
        lambda _, q, k, bias: ol.attention_weights(q, k, PER_HEAD, bias=bias, key_mask=KEY_MASK),
        (*HEADS[:2], (PER_HEAD.nnz,)),
    ),
    "edge attention": Case(
        lambda _, q, k, v, features, of_values: ol.edge_attention(
            q, k, v, EDGES, edge_features=features, value_map=of_values
        ),
        (*NODES, (7, 1), (1, 2, 2)),
    ),
    "edge attention, additive weights": Case(
        lambda _, q, k, vector: ol.edge_attention(
            q, k, k, EDGES, score_vector=vector, return_weights=True
        )[1],
        (*NODES[:2], (2, 3)),
    ),
    "linear": Case(
        lambda _, x, w, b: ol.linear(x, w, b, activation="gelu", alpha=0.5),
        ((2, 5, 4), (4, 3), (3,)),
    ),
    "linear, transposed": Case(lambda _, x, w: ol.linear(x, w.T), ((4,), (3, 4))),
    "linear, packed": Case(
        lambda _, x, b: ol.linear(x, PACKED, b, activation="silu"), ((5, 4), (3,))
    ),
    "inverse": Case(lambda _, a: ol.inverse(a), ((2, 3, 3),), twice=True),
    "inverse, complex": Case(lambda _, a: ol.inverse(a), ((2, 2),), np.complex128, twice=True),
    "inverse_ex": Case(lambda _, a: ol.inverse_ex(a).inverse, ((3, 3),), twice=True),
    "rcond": Case(lambda _, a: ol.inverse_ex(a).rcond, ((2, 3, 3),), twice=True),
    "rcond, complex": Case(
        lambda _, a: ol.inverse_ex(a).rcond, ((2, 2),), np.complex128, twice=True
    ),
    "solve": Case(lambda _, a, b: ol.solve(a, b), ((2, 2), (3, 2, 1)), twice=True),
    "solve_ex, a complex vector": Case(
        lambda _, a, b: ol.solve_ex(a, b).x, ((2, 2), (2,)), np.complex128, twice=True
    ),
    "det": Case(lambda _, a: ol.det(a), ((2, 2, 2),), twice=True),
    "slogdet, complex": Case(lambda _, a: ol.slogdet(a).sign, ((2, 2),), np.complex128, twice=True),
    "logabsdet": Case(lambda _, a: ol.slogdet(a).logabsdet, ((2, 2),), twice=True),
    "cholesky": Case(lambda _, a: ol.cholesky(a * a.T), ((2, 2),), twice=True),
    "add": Case(lambda _, a, b: ol.add(a, b), ((2, 1, 3), (4, 1))),
    "subtract, from a number": Case(lambda _, b: ol.subtract(2, b), ((4,),)),
    "multiply": Case(lambda _, a, b: ol.multiply(a, b), ((3,), (2, 3))),
    "multiply, complex": Case(lambda _, a, b: ol.multiply(a, b), ((2, 3), ()), np.complex128),
    "divide": Case(lambda _, a, b: ol.divide(ol.divide(a, b), 0.3), ((2, 3), (2, 1))),
    "leaky_relu": Case(lambda ops, x: ops.leaky_relu(x, slope=0.2), ((2, 5),)),
    "cube": Case(lambda ops, x: ops.cube(x), ((2, 3),), twice=True),
    "differences": Case(lambda ops, x, y: ops.differences(x, y, PATTERN), ((2, 6), (2, 6))),
    "square": Case(lambda ops, x: ops.square(ops.square(x) - 1), ((2, 3),), twice=True),
    "formulas that broadcast": Case(
        lambda ops, x, w, b: ops.shifted(ops.shifted(x, w, b, 0.5), w),
        ((2, 3), (3,), (2, 1)),
        twice=True,
    ),
    "formulas, complex": Case(
        lambda ops, x, w: ops.shifted(ops.shifted(x, w), w), ((2,), ()), np.complex128, twice=True
    ),
    "affine": Case(lambda ops, shift: ops.affine([[1.0] * 3] * 2, [1.0, 2.0, 3.0], shift), ((3,),)),
}


def weights_like(y):
    """They make a real loss of an output: the real part of sum(y * weights)."""
    weights = np.cos(np.arange(np.prod(y.shape, dtype=int))).reshape(tuple(y.shape))
    return weights * (1 + 0.5j) if "complex" in str(y.dtype) else weights


def finite_differences(function, inputs, step=1e-6):
    """The gradients of that loss, with complex ones as PyTorch has them."""
    weights = weights_like(function(*inputs))
    gradients = []
    for place, x in enumerate(inputs):
        gradient = np.zeros_like(x)
        for index in np.ndindex(x.shape):
            for direction in (1, 1j) if np.iscomplexobj(x) else (1,):
                losses = []
                for sign in (1, -1):
                    moved = x.copy()
                    moved[index] += sign * step * direction
                    y = function(*inputs[:place], moved, *inputs[place + 1 :])
                    losses.append((y * weights).sum().real)
                gradient[index] += direction * (losses[0] - losses[1]) / (2 * step)
        gradients.append(gradient)
    return gradients


def assert_gradients(found, expected):
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(own), other, atol=1e-5, rtol=1e-3)
