"""Masks on their way into a pattern. A sparse one means what its dense form does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_indices
from oarlock._arrays.sparse import csr_parts, is_sparse

# The mildest value that additive masks are known to hide a pair with.
_HIDING = -10_000


def dense_mask(who: str, name: str, mask: Any) -> NDArray[Any]:
    if is_sparse(mask):
        return sparse_mask_pattern(who, name, mask).to_mask()
    array = as_indices(who, name, mask)
    # The extension refuses all floats.
    if array.dtype.kind == "i":
        _refuse_additive(who, name, array)
    return array


def sparse_mask_pattern(who: str, name: str, mask: Any) -> _core.Pattern:
    """The entries that are not zero once repeats are added up."""
    if mask.ndim != 2:
        raise ValueError(f"{who}: {name} is {list(mask.shape)}, but a sparse one must be [Lq, Lk]")
    _, offsets, keys, values, (rows, columns) = csr_parts(who, name, mask)
    stored = _core.Pattern.from_csr(offsets, keys, (rows, columns))
    if stored.nnz() < values.size:
        places = stored.index(_rows_of_entries(offsets), keys)
        sums = np.zeros(stored.nnz(), values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, places, values)
        values = sums[places]

    if values.dtype.kind in "if":
        _refuse_additive(who, name, values)
    is_true = values != 0
    if is_true.all():
        return stored
    queries = _rows_of_entries(offsets)
    return _core.Pattern.from_edges(queries[is_true], keys[is_true], (rows, columns))


def _rows_of_entries(offsets: NDArray[Any]) -> NDArray[np.intp]:
    return np.arange(offsets.size - 1).repeat(np.diff(offsets).astype(np.intp))


def _refuse_additive(who: str, name: str, values: NDArray[Any]) -> None:
    if float(values.min(initial=0)) <= _HIDING and np.array_equal(values <= _HIDING, values != 0):
        raise ValueError(
            f"{who}: {name} holds only 0 and values of {_HIDING} or less, as an additive mask "
            "does, but must be true for the pairs that attend"
        )
