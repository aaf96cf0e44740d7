"""The weights of sparse attention, and their gradients."""

from collections.abc import Collection
from typing import Any, TypeVar

from oarlock._ops.attention import both_sides
from oarlock._ops.callers import builtin
from oarlock._prepared.pattern import Pattern, require_pattern

__all__ = ["attention_weights", "attention_weights_backward"]

Array = TypeVar("Array")

_forward, _backward = builtin("attention_weights"), builtin("attention_weights_backward")


def attention_weights(
    q: Array,
    k: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    compute: str | None = None,
) -> Array:
    """The weights that `sparse_attention` gives to the pairs of `pattern`.

    Args:
        q: [B, H, Lq, D]. B, or B and H, may be left out of every shape.
        k: [B, Hkv, Lk, D].
        pattern, scale, key_mask, key_range, bias, relative_bias, positions, softcap, compute: as
            `sparse_attention` takes them, except that there must be a pattern.

    Returns:
        [B, H, nnz], of q's type, in the order of `pattern.to_csr()`. A pair that an option hides
        has 0, and so has a place past the pairs of its head.

    >>> q = k = np.zeros((2, 4))
    >>> ol.attention_weights(q, k, ol.Pattern.causal(2)).tolist()
    [1.0, 0.5, 0.5]
    """
    require_pattern("attention_weights", "pattern", pattern)
    query_positions, key_positions = both_sides("attention_weights", positions)
    weights: Array = _forward(
        q=q,
        k=k,
        pattern=pattern,
        key_mask=key_mask,
        key_range=key_range,
        bias=bias,
        relative_bias=relative_bias,
        query_positions=query_positions,
        key_positions=key_positions,
        scale=scale,
        softcap=softcap,
        compute=compute,
    )
    return weights


def attention_weights_backward(
    grad: Array,
    q: Array,
    k: Array,
    pattern: Pattern,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    compute: str | None = None,
    wanted: Collection[str] | None = None,
) -> tuple[Array, ...]:
    """The gradients of `attention_weights`.

    Args:
        grad: [B, H, nnz], the gradient for the weights.
        q, k, pattern, scale, key_mask, key_range, bias, relative_bias, positions, softcap, compute:
            as the forward call took them.
        wanted: the names of the gradients to compute, such as ["dq"]. The others are None.

    Returns:
        (dq, dk), and then dbias and drelative_bias, each if its input is given.

    >>> q, k = np.zeros((1, 1)), np.array([[0.0], [4.0]])
    >>> dq, dk = ol.attention_weights_backward(np.array([0.0, 1.0]), q, k, ol.Pattern.full((1, 2)))
    >>> dq.tolist()
    [[1.0]]
    """
    require_pattern("attention_weights_backward", "pattern", pattern)
    query_positions, key_positions = both_sides("attention_weights_backward", positions)
    gradients: tuple[Array, ...] = _backward(
        grad=grad,
        q=q,
        k=k,
        pattern=pattern,
        key_mask=key_mask,
        key_range=key_range,
        bias=bias,
        relative_bias=relative_bias,
        query_positions=query_positions,
        key_positions=key_positions,
        scale=scale,
        softcap=softcap,
        compute=compute,
        wanted=wanted,
    )
    given = zip(gradients[2:], (bias, relative_bias), strict=True)
    return (*gradients[:2], *(own for own, option in given if option is not None))
