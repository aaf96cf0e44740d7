"""SciPy's sparse arrays, in and out. Its own conversions trust their input, so we check first."""

import functools
import itertools
import sys
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays.dense import as_indices
from oarlock._arrays.parts import CSC, CSR, Parts, from_coordinates, read_parts


def is_scipy(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def scipy_parts(who: str, name: str, array: Any) -> Parts:
    """CSR and CSC as they lie, and any other format as CSR."""
    if array.format in ("csr", "csc"):
        storage = CSR if array.format == "csr" else CSC
        return _compressed(who, name, storage, array, array.data, array.shape)
    if array.ndim > 2:
        raise ValueError(
            f"{who}: {name} is {list(array.shape)}, but SciPy's may have 2 dimensions at most"
        )
    if array.format == "lil":
        return _from_lists(who, name, array)
    if array.format == "bsr":
        _check_blocks(who, name, array)
    elif array.format == "dia":
        array = _checked_diagonals(who, name, array)
    else:
        array = array.tocoo(copy=False)
        return from_coordinates(who, name, array.row, array.col, array.data, array.shape)
    return scipy_parts(who, name, array.tocsr())


def to_scipy(parts: Parts, model: Any = None, *, in_order: bool = False) -> Any:
    """A matrix or an array as `model` is, and of its class if it can be."""
    import scipy.sparse

    storage = "csr" if parts.storage == CSR else "csc"
    family = "matrix" if isinstance(model, scipy.sparse.spmatrix) else "array"
    kind = getattr(scipy.sparse, f"{storage}_{family}")
    if isinstance(model, kind):
        kind = type(model)
    arrays = parts.values, parts.indices, parts.offsets
    if not in_order:
        array = kind(arrays, shape=parts.shape)
        # SciPy sorts in place whenever it likes, and may have copied only some of the arrays.
        shares = map(np.may_share_memory, arrays, (array.data, array.indices, array.indptr))
        return array if all(shares) and array.has_canonical_format else array.copy()
    if kind.__module__.startswith("scipy."):
        # The constructor's checks would take longer than a small operation does.
        array = object.__new__(kind)
        vars(array).update(_attributes(kind, parts.shape))
        array.data, array.indices, array.indptr = arrays
    else:
        array = kind(arrays, shape=parts.shape)
    array.has_canonical_format = True
    return array


@functools.lru_cache
def _attributes(kind: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    """What SciPy keeps in an array of this shape, beside its three arrays."""
    return {**vars(kind(shape)), "data": None, "indices": None, "indptr": None}


def _compressed(who: str, name: str, storage: int, array: Any, values: Any, shape: Any) -> Parts:
    parts = read_parts(who, name, storage, array.indptr, array.indices, values, shape)
    _, offsets, indices, values, _ = parts
    # SciPy allows spare room after the last entry.
    is_flat = offsets.ndim == indices.ndim == 1 and indices.shape == values.shape
    if is_flat and offsets.size and 0 <= offsets[-1] < indices.size:
        return parts._replace(
            indices=indices[: int(offsets[-1])], values=values[: int(offsets[-1])]
        )
    return parts


def _from_lists(who: str, name: str, array: Any) -> Parts:
    lengths = [len(row) for row in array.rows]
    if lengths != [len(row) for row in array.data]:
        raise ValueError(f"{who}: {name}'s rows and data hold lists of different lengths")
    offsets = np.cumsum([0, *lengths])
    index = np.int32 if max(offsets[-1], *array.shape) < 2**31 else np.int64
    try:
        columns = np.fromiter(itertools.chain.from_iterable(array.rows), index)
        values = np.fromiter(itertools.chain.from_iterable(array.data), array.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{who}: {name}'s rows or data cannot be read: {error}") from error
    return read_parts(who, name, CSR, offsets.astype(index), columns, values, array.shape)


def _check_blocks(who: str, name: str, array: Any) -> None:
    block = array.data.shape[1:]
    if len(block) != 2 or 0 in block or np.any(np.remainder(array.shape, block)):
        raise ValueError(
            f"{who}: {name}'s blocks are {list(block)}, which do not tile {list(array.shape)}"
        )
    grid = np.floor_divide(array.shape, block)
    _core.check_sparse(who, name, _compressed(who, name, CSR, array, array.data[:, 0, 0], grid))


def _checked_diagonals(who: str, name: str, array: Any) -> Any:
    """Without those that miss the matrix, whose offsets SciPy might wrap around."""
    if array.data.ndim != 2 or array.offsets.shape != array.data.shape[:1]:
        raise ValueError(
            f"{who}: {name}'s data is {list(array.data.shape)}, but must have one row "
            f"for each of its {array.offsets.size} offsets"
        )
    offsets = as_indices(who, f"{name}'s offsets", array.offsets)
    if offsets.dtype.kind not in "iu":
        raise TypeError(f"{who}: {name}'s offsets is {offsets.dtype}, but must hold integers")
    if np.unique(offsets).size < offsets.size:
        raise ValueError(f"{who}: {name}'s offsets has repeats, but must name each diagonal once")
    inside = (-array.shape[0] < offsets) & (offsets < array.shape[1])
    data = array.data if inside.all() else array.data[inside]
    return sys.modules["scipy.sparse"].dia_array((data, offsets[inside]), shape=array.shape)
