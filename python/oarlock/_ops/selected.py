"""Attention over keys that the model chooses, its gradients, and the choosing."""

from collections.abc import Collection
from typing import Any, Literal, TypeVar, overload

from oarlock._ops.callers import builtin
from oarlock._ops.seeds import read_seed

__all__ = ["selected_attention", "selected_attention_backward", "top_keys"]

Array = TypeVar("Array")

_forward, _backward = builtin("selected_attention"), builtin("selected_attention_backward")
_choose = builtin("top_keys")


def top_keys(
    q: Array,
    k: Array,
    count: int,
    *,
    weights: Any = None,
    relu: bool = False,
    block_size: int = 1,
    causal: bool = False,
    key_range: Any = None,
    key_mask: Any = None,
    compute: str | None = None,
) -> Array:
    """Each query's `count` best keys, or blocks of keys, as `selected_attention` takes them.

    A key's score is the sum of weights * (q · k) over the heads of q that share its head. A block's
    score is that of its best allowed key. Ties go to the lower index, and a key whose score is NaN
    is left out. The scores are never stored, and there is no gradient.

    Args:
        q: [B, H, Lq, D]. B, or B and H, may be left out of every shape.
        k: [B, Hkv, Lk, D], where Hkv divides H.
        count: how many to choose.
        weights: [B, H, Lq], of q's type or float32. By default they are 1.
        relu: count each head's q · k only where it is positive.
        block_size, causal, key_range, key_mask, compute: as in `selected_attention`.

    Returns:
        int32 [B, Hkv, Lq, count], in rising order, and then -1 where too few are allowed.

    >>> q, k = np.ones((4, 1)), np.array([[3.0], [1.0], [4.0], [2.0]])
    >>> ol.top_keys(q, k, 2, causal=True).tolist()
    [[0, -1], [0, 1], [0, 2], [0, 2]]
    """
    indices: Array = _choose(
        q=q,
        k=k,
        weights=weights,
        key_range=key_range,
        key_mask=key_mask,
        count=count,
        relu=relu,
        block_size=block_size,
        causal=causal,
        compute=compute,
    )
    return indices


@overload
def selected_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Any,
    *,
    block_size: int = 1,
    causal: bool = False,
    key_range: Any = None,
    key_mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: Literal[False] = False,
) -> Array: ...


@overload
def selected_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Any,
    *,
    block_size: int = 1,
    causal: bool = False,
    key_range: Any = None,
    key_mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: Literal[True],
) -> tuple[Array, Array]: ...


def selected_attention(
    q: Array,
    k: Array,
    v: Array,
    indices: Any,
    *,
    block_size: int = 1,
    causal: bool = False,
    key_range: Any = None,
    key_mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`sparse_attention` over the keys that `indices` names, which may be new in every call.

    Args:
        q, k, v: as in `sparse_attention`. v may be a view of k.
        indices: [B, G, Lq, n], int32 or int64, where G is 1, Hkv or H. Each entry names a block of
            keys. Order does not matter, a repeated entry counts once, and a negative one is
            padding. One past the last block is a ValueError, and on a GPU makes its row NaN.
        block_size: the keys in a block. The last block may be short.
        causal: hide the keys after each query's own. The last query lines up with the last key.
        key_range, key_mask, scale, softcap, dropout, seed, compute, return_lse: as in
            `sparse_attention`.

    Returns:
        out, [B, H, Lq, Dv], or (out, lse).

    >>> q, k, v = np.zeros((2, 4)), np.zeros((3, 4)), np.array([[0.0], [2.0], [10.0]])
    >>> ol.selected_attention(q, k, v, np.array([[2, 0], [1, -1]])).tolist()
    [[5.0], [2.0]]
    """
    number, array = read_seed("selected_attention", seed, dropout, model=q)
    results: tuple[Array, Array] = _forward(
        q=q,
        k=k,
        v=v,
        indices=indices,
        block_size=block_size,
        causal=causal,
        key_range=key_range,
        key_mask=key_mask,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        seed=number,
        seed_array=array,
        compute=compute,
    )
    return results if return_lse else results[0]


def selected_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    indices: Any,
    *,
    block_size: int = 1,
    causal: bool = False,
    key_range: Any = None,
    key_mask: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    compute: str | None = None,
    grad_lse: Array | None = None,
    wanted: Collection[str] | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `selected_attention`: (dq, dk, dv), shaped like q, k and v.

    `grad`, `out`, `lse`, `grad_lse` and `wanted` are as in `sparse_attention_backward`, and all
    else is as the forward call took it.

    >>> q = k = v = np.ones((2, 1))
    >>> indices = np.array([[0, -1], [0, 1]])
    >>> out, lse = ol.selected_attention(q, k, v, indices, return_lse=True)
    >>> dq, dk, dv = ol.selected_attention_backward(np.ones_like(out), q, k, v, out, lse, indices)
    >>> dv.round(6).tolist()
    [[1.5], [0.5]]
    """
    number, array = read_seed("selected_attention_backward", seed, dropout, model=None)
    gradients: tuple[Array, Array, Array] = _backward(
        grad=grad,
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        indices=indices,
        block_size=block_size,
        causal=causal,
        key_range=key_range,
        key_mask=key_mask,
        scale=scale,
        softcap=softcap,
        dropout=dropout,
        seed=number,
        seed_array=array,
        compute=compute,
        grad_lse=grad_lse,
        wanted=wanted,
    )
    return gradients
