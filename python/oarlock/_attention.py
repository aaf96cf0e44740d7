"""Sparse attention and its gradients."""

from typing import Any, Literal, TypeVar, overload

from oarlock._operators import call
from oarlock._pattern import Pattern, require_pattern

Array = TypeVar("Array")


@overload
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    return_lse: Literal[False] = False,
) -> Array: ...


@overload
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    return_lse: Literal[True],
) -> tuple[Array, Array]: ...


def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q @ k.T) @ v, over the pairs of `pattern` alone.

    B, or B and H, may be left out of every shape. A query with no key gives zeros.

    Args:
        q: [B, H, Lq, D], float32, float64, float16 or bfloat16. The last two are summed in
            float32, which is then the type of `lse`.
        k: [B, Hkv, Lk, D], where Hkv divides H.
        v: [B, Hkv, Lk, Dv].
        pattern: [Lq, Lk], or with leading dimensions that broadcast against [B, H].
        scale: by default 1 / sqrt(D).
        key_mask: [B, Lk] or [Lk], of booleans or integers. True keeps a key.
        return_lse: also return each row's log-sum-exp, [B, H, Lq], which the backward pass needs.

    Returns:
        out, [B, H, Lq, Dv], or (out, lse).

    >>> q = k = np.zeros((3, 4))
    >>> v = np.array([[0.0], [2.0], [10.0]])
    >>> ol.sparse_attention(q, k, v, ol.Pattern.window(3, left=1)).tolist()
    [[0.0], [1.0], [6.0]]
    """
    who = "sparse_attention"
    require_pattern(who, "pattern", pattern)
    results: tuple[Array, ...] = call(who, q, k, v, pattern, key_mask, scale)
    out, lse = results
    return (out, lse) if return_lse else out


def sparse_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    grad_lse: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `sparse_attention`.

    Args:
        grad: [B, H, Lq, Dv], the gradient for `out`.
        q, k, v, pattern, scale, key_mask: as the forward call took them.
        out, lse: as it returned them.
        grad_lse: [B, H, Lq], the gradient for `lse`, if the loss depends on that too.

    Returns:
        (dq, dk, dv), shaped like q, k and v.

    >>> q = k = v = np.ones((2, 1))
    >>> pattern = ol.Pattern.causal(2)
    >>> out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True)
    >>> dq, dk, dv = ol.sparse_attention_backward(np.ones_like(out), q, k, v, out, lse, pattern)
    >>> dv.round(6).tolist()
    [[1.5], [0.5]]
    """
    who = "sparse_attention_backward"
    require_pattern(who, "pattern", pattern)
    dq, dk, dv = call(who, q, k, v, pattern, key_mask, grad, out, lse, grad_lse, scale)
    return dq, dk, dv
