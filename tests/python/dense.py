"""Attention the textbook way, to hold Oarlock to."""

import numpy as np
from hypothesis import strategies as st

import oarlock as ol


def random_inputs(pattern, batch=1, heads=2, kv_heads=2, size=16, value_size=16, dtype=np.float32):
    """q, k, v and grad."""
    queries, keys = pattern.shape[-2:]
    rng = np.random.default_rng(0)
    shapes = [
        (heads, queries, size),
        (kv_heads, keys, size),
        (kv_heads, keys, value_size),
        (heads, queries, value_size),
    ]
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def sparse(q, k, v, grad, pattern, **options):
    """out, lse, dq, dk and dv, from Oarlock."""
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True, **options)
    return out, lse, *ol.sparse_attention_backward(grad, q, k, v, out, lse, pattern, **options)


def dense(q, k, v, grad, mask, dtype, scale=None):
    """The same, computed in `dtype`, and then the largest score."""
    group = q.shape[1] // k.shape[1]
    q, grad = q.astype(dtype), grad.astype(dtype)
    k, v = (x.astype(dtype).repeat(group, axis=1) for x in (k, v))
    scale = dtype(q.shape[-1] ** -0.5 if scale is None else scale)

    scores = np.where(mask, q @ k.swapaxes(-1, -2) * scale, -np.inf)
    top = scores.max(-1, keepdims=True, initial=np.finfo(dtype).min)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]

    dweights = grad @ v.swapaxes(-1, -2)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * scale
    dk, dv = (
        x.reshape(len(x), -1, group, *x.shape[2:]).sum(2)
        for x in (dscores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ grad)
    )
    largest = np.abs(scores[np.isfinite(scores)]).max(initial=0)
    return (weights @ v, lse, dscores @ k, dk, dv), largest


def restrided(data, x):
    """The same values, with the axes stored in any order and direction, and with gaps."""
    order = data.draw(st.permutations(range(x.ndim)))
    steps = data.draw(st.tuples(*[st.sampled_from([1, 1, -1, 2])] * x.ndim))
    stored = np.full([abs(steps[axis]) * x.shape[axis] for axis in order], np.nan, x.dtype)
    view = stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = x
    return view


def assert_same_bits(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
