"""Sparse attention and its gradients."""

from collections.abc import Collection
from typing import Any, Literal, TypeVar, overload

from oarlock._ops.callers import builtin
from oarlock._ops.seeds import read_seed
from oarlock._prepared.pattern import Pattern, require_pattern

__all__ = ["sparse_attention", "sparse_attention_backward"]

Array = TypeVar("Array")

_forward, _backward = builtin("sparse_attention"), builtin("sparse_attention_backward")


@overload
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: Literal[False] = False,
) -> Array: ...


@overload
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: Literal[True],
) -> tuple[Array, Array]: ...


def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q @ k.T) @ v, over the pairs of `pattern` alone.

    B, or B and H, may be left out of every shape. A query with no key gives zeros.

    Args:
        q: [B, H, Lq, D], float32, float64, float16 or bfloat16. The last two are summed in
            float32, which is then the type of `lse`.
        k: [B, Hkv, Lk, D], where Hkv divides H.
        v: [B, Hkv, Lk, Dv].
        pattern: [Lq, Lk], or with leading dimensions that broadcast against [B, H] or [B, Hkv].
            None stands for all pairs.
        scale: by default 1 / sqrt(D).
        key_mask: [B, Lk] or [Lk], of booleans or integers. True keeps a key.
        key_range: [B, Lq, 2] or [Lq, 2], of integers. A query sees only the keys from its first
            number up to, and without, its second. They are clipped to the keys that exist.
        bias: [..., nnz], added to the pairs' scores, in the order of `pattern.to_csr()`. Its
            leading dimensions broadcast against [B, H].
        relative_bias: a table [H, n] or [n], with n odd, of q's type or float32. A pair's
            score gains entry clip(key's position - query's position + n // 2, 0, n - 1).
        positions: integers [L] for both sides, or a tuple of the queries' and the keys'. By default
            keys count from 0, and the last query lines up with the last key.
        softcap: turns a score s into softcap * tanh(s / softcap), before any bias is added.
        dropout: the chance that a pair's weight becomes 0. The others are divided by 1 - dropout.
        seed: which pairs are dropped: an integer, a 0-d array, or a JAX key. By default it is
            drawn anew, from PyTorch's or Paddle's generator for their tensors.
        compute: "bfloat16" or "float16" allows the matrix products to round their operands to that
            type, as FlashAttention does, which is faster where the processor has
            instructions for it. The default is "float".
        return_lse: also return each row's log-sum-exp, [B, H, Lq], which the backward pass needs.

    Returns:
        out, [B, H, Lq, Dv], or (out, lse).

    >>> q = k = np.zeros((3, 4))
    >>> v = np.array([[0.0], [2.0], [10.0]])
    >>> ol.sparse_attention(q, k, v, ol.Pattern.window(3, left=1)).tolist()
    [[0.0], [1.0], [6.0]]
    """
    who = "sparse_attention"
    if pattern is not None:
        require_pattern(who, "pattern", pattern)
    query_positions, key_positions = both_sides(who, positions)
    number, array = read_seed(who, seed, dropout, model=q)
    results: tuple[Array, Array] = _forward(
        q=q,
        k=k,
        v=v,
        pattern=pattern,
        key_mask=key_mask,
        key_range=key_range,
        bias=bias,
        relative_bias=relative_bias,
        query_positions=query_positions,
        key_positions=key_positions,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        seed=number,
        seed_array=array,
        compute=compute,
    )
    return results if return_lse else results[0]


def sparse_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    pattern: Pattern | None = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    key_range: Any = None,
    bias: Any = None,
    relative_bias: Any = None,
    positions: Any = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    grad_lse: Array | None = None,
    wanted: Collection[str] | None = None,
) -> tuple[Array, ...]:
    """The gradients of `sparse_attention`.

    Args:
        grad: [B, H, Lq, Dv], the gradient for `out`.
        q, k, v, pattern, scale, key_mask, key_range, bias, relative_bias, positions, softcap,
            dropout, seed, compute: as the forward call took them. Dropout needs the seed.
        out, lse: as it returned them.
        grad_lse: [B, H, Lq], the gradient for `lse`, if the loss depends on that too.
        wanted: the names of the gradients to compute, such as ["dq", "dk", "dv"].
            The others are None.

    Returns:
        (dq, dk, dv), shaped like q, k and v, and then dbias and drelative_bias, each if its
        input is given.

    >>> q = k = v = np.ones((2, 1))
    >>> pattern = ol.Pattern.causal(2)
    >>> out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True)
    >>> dq, dk, dv = ol.sparse_attention_backward(np.ones_like(out), q, k, v, out, lse, pattern)
    >>> dv.round(6).tolist()
    [[1.5], [0.5]]
    """
    who = "sparse_attention_backward"
    if pattern is not None:
        require_pattern(who, "pattern", pattern)
    query_positions, key_positions = both_sides(who, positions)
    number, array = read_seed(who, seed, dropout, model=None)
    gradients: tuple[Array, ...] = _backward(
        grad=grad,
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        pattern=pattern,
        key_mask=key_mask,
        key_range=key_range,
        bias=bias,
        relative_bias=relative_bias,
        query_positions=query_positions,
        key_positions=key_positions,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        seed=number,
        seed_array=array,
        compute=compute,
        grad_lse=grad_lse,
        wanted=wanted,
    )
    given = zip(gradients[3:], (bias, relative_bias), strict=True)
    return (*gradients[:3], *(own for own, option in given if option is not None))


def both_sides(who: str, positions: Any) -> tuple[Any, Any]:
    holds_arrays = isinstance(positions, list) and any(getattr(x, "ndim", 0) for x in positions)
    if not isinstance(positions, tuple) and not holds_arrays:
        return positions, positions
    if len(positions) != 2:
        raise ValueError(
            f"{who}: positions has {len(positions)} parts, but must be one array, or a pair "
            "of the queries' and the keys'"
        )
    return positions[0], positions[1]
