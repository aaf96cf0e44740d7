"""Element-wise operands of every storage, each beside the dense array that it stands for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

import oarlock as ol

OPERATIONS = ("add", "subtract", "multiply", "divide")
STORAGES = ("dense", "csr", "csc", "rows")
TYPES = (np.float32, np.float64, np.int32, np.int64, np.complex64, np.complex128)


@dataclass
class Operand:
    given: Any
    storage: str
    dense: Any
    stored: Any


def numbers(rng, shape, dtype):
    """Small and whole, so that sums are exact in any order. Some are zero."""
    values = rng.integers(-4, 9, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return np.asarray(np.abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)


def fits(storage, shape):
    return (
        len(shape) in {"dense": range(9), "csr": (1, 2), "csc": (2,), "rows": range(1, 9)}[storage]
    )


def make(rng, storage, shape, dtype, density=0.5, messy=False, index=np.int32):
    """A messy one has its entries shuffled, and some of them repeated."""
    if storage == "dense":
        dense = numbers(rng, shape, dtype)
        return Operand(dense, storage, dense, np.ones(shape, bool))
    grid = {"rows": (1, shape[0]), "csr": (1, *shape)[-2:], "csc": shape[::-1]}[storage]
    lines, indices = np.nonzero(rng.random(grid) < density)
    if messy and len(lines):
        picks = rng.permutation(np.r_[: len(lines), rng.integers(len(lines), size=3)])
        picks = picks[np.argsort(lines[picks], kind="stable")]
        lines, indices = lines[picks], indices[picks]
    values = numbers(rng, (len(lines), *(shape[1:] if storage == "rows" else ())), dtype)
    offsets = np.searchsorted(lines, np.arange(grid[0] + 1)).astype(index)
    indices = indices.astype(index)
    if storage == "rows":
        given, cells = ol.RowSparse(indices, values, shape), indices
    elif storage == "csr":
        given, cells = ol.Csr(offsets, indices, values, shape), (lines, indices)[-len(shape) :]
    else:
        given, cells = sp.csc_array((values, indices, offsets), shape), (indices, lines)
    dense, stored = np.zeros(shape, dtype), np.zeros(shape, bool)
    np.add.at(dense, cells, values)
    stored[cells] = True
    return Operand(given, storage, dense, stored)


def parts_of(array):
    """Its storage, its arrays of indices, and its values."""
    if sp.issparse(array):
        return array.format, [array.indptr, array.indices], array.data
    if isinstance(array, ol.Csr):
        return "csr", [array.offsets, array.columns], array.values
    if isinstance(array, ol.RowSparse):
        return "rows", [array.rows], array.values
    return "dense", [], np.asarray(array)


def arrays_of(array):
    _, indices, values = parts_of(array)
    return [*indices, values]


def unpack(array):
    """A result as an Operand, once it is seen to be sorted and free of repeats."""
    storage, indices, values = parts_of(array)
    if storage == "dense":
        return Operand(array, storage, values, np.ones(values.shape, bool))
    cells = (indices[-1],)
    if storage != "rows":
        cells = np.repeat(np.arange(len(indices[0]) - 1), np.diff(indices[0])), indices[1]
    order = list(zip(*cells, strict=True))
    assert order == sorted(set(order))
    cells = cells[::-1] if storage == "csc" else cells[-array.ndim :]
    dense, stored = np.zeros(array.shape, values.dtype), np.zeros(array.shape, bool)
    dense[cells], stored[cells] = values, True
    return Operand(array, storage, dense, stored)


def expected(operation, a, b):
    """The design's table, on dense NumPy arrays."""
    dtype = np.result_type(a.dense, b.dense)
    if dtype.kind in "biu":
        widened = dtype if dtype.itemsize == 8 else np.result_type(dtype, np.int32)
        dtype = np.float64 if operation == "divide" else widened
    with np.errstate(all="ignore"):
        dense = getattr(np, operation)(np.asarray(a.dense, dtype), np.asarray(b.dense, dtype))
    sparse = [each for each in (a, b) if each.storage != "dense"]
    stays_sparse = {
        "multiply": len(sparse) > 0,
        "divide": a.storage != "dense" and b.storage == "dense",
    }.get(operation, len(sparse) == 2)
    if not stays_sparse:
        return Operand(None, "dense", dense, np.ones(dense.shape, bool))
    stored = a.stored | b.stored if operation in ("add", "subtract") else a.stored & b.stored
    kinds = {each.storage if each.dense.ndim == dense.ndim else "csr" for each in sparse}
    storage = kinds.pop() if len(kinds) == 1 else "csr"
    return Operand(None, storage, np.where(stored, dense, dense.dtype.type(0)), stored)


def assert_matches(array, wanted, roundings=0, terms=0):
    """Each entry is judged by its own size, or by that of its `terms` if it is a sum."""
    got = unpack(array)
    assert (got.storage, got.dense.dtype) == (wanted.storage, wanted.dense.dtype)
    assert got.dense.shape == wanted.dense.shape
    assert np.array_equal(got.stored, wanted.stored)
    if got.dense.dtype.kind == "c":  # NumPy rounds complex quotients in another order.
        roundings = max(roundings, 4)
    if roundings == 0:
        assert np.array_equal(got.dense, wanted.dense, equal_nan=True)
        return
    finite = np.isfinite(wanted.dense)
    assert np.array_equal(np.isfinite(got.dense), finite)
    got, wanted = (np.atleast_1d(np.where(finite, each.dense, 0)) for each in (got, wanted))
    sizes = np.fmin(np.fmax(np.abs(wanted), terms), np.abs(wanted).max(initial=1))
    assert (np.abs(got - wanted) <= roundings * sizes * np.finfo(got.dtype).eps).all()


def check(operation, a, b):
    """The result, in new memory and in given memory, and that the operands stay as they were."""
    run, wanted = getattr(ol, operation), expected(operation, a, b)
    inputs = arrays_of(a.given) + arrays_of(b.given)
    before = [each.tobytes() for each in inputs]
    result = run(a.given, b.given)
    assert_matches(result, wanted)
    assert not any(np.may_share_memory(x, y) for x in arrays_of(result) for y in inputs)
    parts_of(result)[2][...] = 77
    assert run(a.given, b.given, out=result) is result
    assert_matches(result, wanted)
    assert before == [each.tobytes() for each in inputs]
