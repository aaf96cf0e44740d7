"""A sparse matrix as a mask, which means what its dense form does."""

from typing import Any

import numpy as np

from oarlock import _core
from oarlock._sparse import csr_parts

# The mildest value that additive masks are known to hide a pair with.
_HIDING = -1e4


def true_entries(who: str, name: str, mask: Any) -> _core.Pattern:
    """The pattern of the entries that are not zero once repeats are added up."""
    if mask.ndim != 2:
        raise ValueError(f"{who}: {name} is {list(mask.shape)}, but a sparse one must be [Lq, Lk]")
    _, offsets, keys, values, (rows, columns) = csr_parts(who, name, mask)
    stored = _core.Pattern.from_csr(offsets, keys, (rows, columns))
    lengths = np.diff(offsets).astype(np.intp)
    if stored.nnz() < values.size:
        places = stored.index(np.arange(rows).repeat(lengths), keys)
        sums = np.zeros(stored.nnz(), values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(sums, places, values)
        values = sums[places]

    is_true = values != 0
    if values.dtype.kind == "f" and is_true.any() and np.array_equal(values <= _HIDING, is_true):
        raise ValueError(
            f"{who}: {name} holds only 0 and values of {_HIDING:.0f} or less, as an additive mask "
            "does, but must be true for the pairs that attend"
        )
    if is_true.all():
        return stored
    queries = np.arange(rows).repeat(lengths)
    return _core.Pattern.from_edges(queries[is_true], keys[is_true], (rows, columns))
