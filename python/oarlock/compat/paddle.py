"""Paddle's functions that run on only some of its devices, here on any CPU.

They take Paddle's tensors, with gradients, and any other arrays that Oarlock does.
"""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oarlock as ol
from oarlock._arrays.dense import as_array, as_indices, refuse_static
from oarlock._arrays.scalars import integer
from oarlock._libraries.untraced import untraced
from oarlock._prepared.packed_weight import Compute

__all__ = ["attention", "inverse", "sparse_attention", "xpu_fc"]

# Paddle's order, for each type of x. The first that is set wins, whatever its value. Products in
# TF32 or float16 are taken in float, which loses no more.
_XPU_MODES: dict[str, dict[str, Compute]] = {
    "float32": {
        "XPU_PADDLE_FC_FLOAT": "float",
        "XPU_PADDLE_FC_LOCAL_INT16": "float",
        "XPU_PADDLE_FC_TF32": "float",
        "XPU_PADDLE_FC_INT16": "int16",
        "XPU_PADDLE_FC_INT32": "int32",
        "XPU_PADDLE_FC_INT32_WITH_LL": "int32_ll",
        "XPU_PADDLE_FC_INT_WITH_LL": "int32_ll",
    },
    "float16": {
        "XPU_PADDLE_FC_FLOAT16": "float",
        "XPU_PADDLE_FC_INT16": "int16",
        "XPU_PADDLE_FC_FLOAT": "float",
        "XPU_PADDLE_FC_LOCAL_INT16": "float",
    },
}

# A model passes the same indices to each layer, and comparing them costs less than a new plan.
_last_pattern: list[tuple[list[NDArray[Any]], ol.Pattern]] = []


@untraced
def sparse_attention(
    query: Any,
    key: Any,
    value: Any,
    sparse_csr_offset: Any,
    sparse_csr_columns: Any,
    key_padding_mask: Any = None,
    attn_mask: Any = None,
    name: str | None = None,
) -> Any:
    """As `paddle.nn.functional.sparse_attention`.

    Args:
        query, key, value: [B, H, S, D].
        sparse_csr_offset: [B, H, S + 1].
        sparse_csr_columns: [B, H, nnz].
        key_padding_mask: [B, S], in which 0 hides a key.
        attn_mask: [S, S], in which 0 hides a pair.

    >>> x = np.array([[[[0.0], [2.0]]]])
    >>> ol.compat.paddle.sparse_attention(0 * x, x, x, [[[0, 1, 3]]], [[[0, 0, 1]]]).tolist()
    [[[[0.0], [1.0]]]]
    """
    who = "sparse_attention"
    refuse_static(who, "query", query)
    offsets = as_indices(who, "sparse_csr_offset", sparse_csr_offset)
    columns = as_indices(who, "sparse_csr_columns", sparse_csr_columns)
    return _attend(who, query, key, value, offsets, columns, key_padding_mask, attn_mask)


@untraced
def attention(
    query: Any,
    key: Any,
    value: Any,
    sparse_mask: Any,
    key_padding_mask: Any = None,
    attn_mask: Any = None,
    name: str | None = None,
) -> Any:
    """As `paddle.sparse.nn.functional.attention`.

    Args:
        query, key, value, key_padding_mask, attn_mask: as for `sparse_attention`.
        sparse_mask: one of Paddle's CSR tensors, [B * H, S, S], whose stored entries are the pairs.
    """
    who = "attention"
    refuse_static(who, "query", query)
    refuse_static(who, "sparse_mask", sparse_mask)
    if not (hasattr(sparse_mask, "is_sparse_csr") and sparse_mask.is_sparse_csr()):
        came = "COO" if getattr(sparse_mask, "is_sparse_coo", bool)() else "not sparse"
        raise TypeError(f"{who}: sparse_mask is {came}, but must be one of Paddle's CSR tensors")
    batch, heads, queries, _ = _shape(who, "query", query)
    wanted = [batch * heads, queries, _shape(who, "key", key)[2]]
    if list(sparse_mask.shape) != wanted:
        raise ValueError(f"{who}: sparse_mask is {list(sparse_mask.shape)}, but must be {wanted}")
    # Each head's offsets start at 0, and its columns follow the last head's.
    offsets = as_indices(who, "sparse_mask", sparse_mask.crows()).reshape(batch, heads, queries + 1)
    joined = as_indices(who, "sparse_mask", sparse_mask.cols())
    counts = offsets[..., -1:]
    if counts.min(initial=0) < 0 or counts.sum() != joined.size:
        raise ValueError(
            f"{who}: sparse_mask has {joined.size} columns, but its offsets count {counts.sum()}"
        )
    is_stored = np.arange(counts.max(initial=0)) < counts
    columns = np.zeros(is_stored.shape, joined.dtype)
    columns[is_stored] = joined
    return _attend(who, query, key, value, offsets, columns, key_padding_mask, attn_mask)


def inverse(x: Any, name: str | None = None) -> Any:
    """As `paddle.inverse`, for x of [..., n, n].

    >>> ol.compat.paddle.inverse(np.array([[4.0]])).tolist()
    [[0.25]]
    """
    return ol.inverse(x)


def xpu_fc(x: Any, w: Any, bias: Any = None, in_num_col_dims: int = 1, activation: str = "") -> Any:
    """activation(x @ w + bias), in the arithmetic that the environment picks on an XPU.

    That is int16, unless a variable such as XPU_PADDLE_FC_FLOAT or XPU_PADDLE_FC_INT32 is set. The
    manual lists them. For bfloat16 it is always float.

    Args:
        x: its first `in_num_col_dims` dimensions are kept, and the rest are flattened into K.
        w: [K, N].
        bias: [N].
        activation: "", or one of `linear`'s.

    >>> ol.compat.paddle.xpu_fc(np.ones((1, 2, 2)), np.ones((4, 1))).round(2).tolist()
    [[4.0]]
    """
    who = "xpu_fc"
    refuse_static(who, "x", x)
    x = x if hasattr(x, "shape") else as_array(who, "x", x)
    shape = list(x.shape)
    kept = integer(who, "in_num_col_dims", in_num_col_dims)
    if not 0 < kept < len(shape):
        raise ValueError(
            f"{who}: in_num_col_dims is {kept}, but must be at least 1, "
            f"and below x's {len(shape)} dimensions"
        )
    rows = x.reshape([*shape[:kept], math.prod(shape[kept:])]) if kept + 1 < len(shape) else x
    chosen: Any = activation or None
    return ol.linear(rows, w, bias, activation=chosen, compute=_xpu_mode(x))


def _xpu_mode(x: Any) -> Compute:
    dtype = str(x.dtype).lower().rpartition(".")[2]
    if dtype == "bfloat16":
        return "float"
    modes = _XPU_MODES.get(dtype, _XPU_MODES["float32"])
    return next((mode for variable, mode in modes.items() if variable in os.environ), "int16")


def _shape(who: str, name: str, array: Any) -> list[int]:
    refuse_static(who, name, array)
    shape = list(array.shape if hasattr(array, "shape") else np.shape(array))
    if len(shape) != 4:
        raise ValueError(f"{who}: {name} is {shape}, but must be [B, H, S, D]")
    return shape


def _attend(
    who: str,
    query: Any,
    key: Any,
    value: Any,
    offsets: NDArray[Any],
    columns: NDArray[Any],
    key_padding_mask: Any,
    attn_mask: Any,
) -> Any:
    batch, _, queries, _ = _shape(who, "query", query)
    keys = _shape(who, "key", key)[2]
    key_mask = _kept(who, "key_padding_mask", key_padding_mask, [batch, keys])
    pairs = _kept(who, "attn_mask", attn_mask, [queries, keys])
    pattern = _pattern(offsets, columns, (queries, keys), pairs)
    return ol.sparse_attention(query, key, value, pattern, key_mask=key_mask)


def _kept(who: str, name: str, mask: Any, shape: list[int]) -> NDArray[np.bool_] | None:
    if mask is None:
        return None
    # A mask may be of any type, and may be marked as needing a gradient.
    kept = as_array(who, name, mask != 0 if hasattr(mask, "shape") else np.not_equal(mask, 0))
    if list(kept.shape) != shape:
        raise ValueError(f"{who}: {name} is {list(kept.shape)}, but must be {shape}")
    return kept


def _pattern(
    offsets: NDArray[Any], columns: NDArray[Any], shape: tuple[int, int], pairs: NDArray[Any] | None
) -> ol.Pattern:
    arrays = [np.array(shape), offsets, columns, *([] if pairs is None else [pairs])]
    for known, pattern in _last_pattern[:]:
        is_alike = [x.dtype for x in known] == [x.dtype for x in arrays]
        if is_alike and all(map(np.array_equal, known, arrays)):
            return pattern
    pattern = ol.Pattern.from_csr(offsets, columns, shape)
    if pairs is not None:
        pattern &= ol.Pattern.from_mask(pairs)
    _last_pattern[:] = [([array.copy() for array in arrays], pattern)]
    return pattern
