"""Sparse arrays, as views of the caller's own arrays."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_array
from oarlock._arrays.parts import CSC, CSR, DENSE, ROW_SPARSE, read_parts
from oarlock._arrays.scipy import is_scipy, scipy_parts, to_scipy
from oarlock._arrays.sparse import OwnSparse, csr_parts, in_storage, is_sparse, sparse_parts
from oarlock._arrays.stored import read_state
from oarlock._ops import elementwise, products

__all__ = ["Csr", "RowSparse"]

Kind = TypeVar("Kind", bound="SparseArray")

_FORMAT_VERSION = 1
_UFUNCS = (np.add, np.subtract, np.multiply, np.divide)
_TORCH_UPDATES = {
    **dict.fromkeys(("add_", "__iadd__"), "add"),
    **dict.fromkeys(("sub_", "__isub__"), "subtract"),
    **dict.fromkeys(("mul_", "__imul__"), "multiply"),
    **dict.fromkeys(("div_", "__idiv__", "__itruediv__"), "divide"),
}


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """With the array on the left, on the right, and in place."""
    return (
        lambda own, other: getattr(elementwise, name)(own, other),
        lambda own, other: getattr(elementwise, name)(other, own),
        lambda own, other: own._update(name, other),
    )


class SparseArray(OwnSparse):
    """What Csr and RowSparse have in common."""

    __slots__ = ()
    _storage: ClassVar[int]
    _fields: ClassVar[tuple[str, ...]]

    def _hold(self, offsets: Any, indices: Any, values: Any, shape: Any) -> None:
        who = type(self).__name__
        parts = read_parts(who, "", self._storage, offsets, indices, values, shape)
        _core.check_sparse(who, "", parts)
        self._parts = parts

    @classmethod
    def from_dense(cls: type[Kind], array: Any) -> Kind:
        """Stores the entries, or for RowSparse the rows, that are not zero.

        >>> ol.Csr.from_dense([[0, 5], [6, 0]]).columns.tolist()
        [1, 0]
        """
        who = f"{cls.__name__}.from_dense"
        if is_scipy(array):
            raise TypeError(f"{who}: array is sparse, but must be dense; from_scipy takes it")
        return cls._wrap(
            _core.to_storage(who, "array", as_array(who, "array", array), cls._storage)
        )

    @classmethod
    def from_scipy(cls: type[Kind], array: Any) -> Kind:
        """From any of SciPy's formats. A Csr of a CSR array shares its memory.

        >>> import scipy.sparse
        >>> ol.RowSparse.from_scipy(scipy.sparse.coo_array([[0, 0], [6, 0]])).rows.tolist()
        [1]
        """
        who = f"{cls.__name__}.from_scipy"
        if not is_scipy(array):
            raise TypeError(
                f"{who}: array is a {type(array).__name__}, but must be a SciPy sparse array"
            )
        return cls._wrap(in_storage(who, "array", scipy_parts(who, "array", array), cls._storage))

    def to_dense(self) -> NDArray[Any]:
        """With zeros for absent entries, and repeats added up.

        >>> ol.RowSparse([1, 1], [[1, 2], [10, 20]], (2, 2)).to_dense().tolist()
        [[0, 0], [11, 22]]
        """
        who = f"{type(self).__name__}.to_dense"
        dense: NDArray[Any] = _core.to_storage(who, "", self._parts, DENSE)
        return dense

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`. That of a Csr in order shares its memory, if SciPy can.

        >>> ol.Csr.from_dense([[0, 5]]).to_scipy().toarray().tolist()
        [[0, 5]]
        """
        return to_scipy(csr_parts(f"{type(self).__name__}.to_scipy", "the array", self))

    @property
    def values(self) -> NDArray[Any]:
        return self._parts.values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._parts.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nnz(self) -> int:
        """How many values are stored, with zeros and repeats."""
        return self.values.size

    __add__, __iadd__ = _operators("add")[::2]
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")

    def __neg__(self) -> Any:
        return elementwise.multiply(self, -1)

    def __matmul__(self, other: Any) -> Any:
        return products.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return products.matmul(other, self)

    def sum(self, axis: int | None = None, out: None = None, dtype: None = None) -> Any:
        """As `oarlock.sum`. NumPy's `sum` calls this.

        >>> ol.Csr.from_dense([[0, 2], [3, 4]]).sum(0).tolist()
        [3, 6]
        """
        if out is not None:
            raise TypeError("sum: out is given, but must be None, as the result is a new array")
        if dtype is not None:
            raise TypeError(f"sum: dtype is {dtype!r}, but must be None: convert the result")
        return products.sum(self, axis)

    def __radd__(self, other: Any) -> Any:
        """`sum` starts from 0, which leaves the array sparse."""
        return self * 1 if type(other) is int and other == 0 else elementwise.add(other, self)

    def _update(self: Kind, who: str, other: Any) -> Kind:
        """In its own values where the result fits them, and otherwise in new arrays."""
        operator = getattr(elementwise, who)
        with contextlib.suppress(TypeError, ValueError):
            operator(self, other, out=self)
            return self
        result, kind = operator(self, other), type(self).__name__
        if not is_sparse(result):
            raise TypeError(f"{who}: the result is dense, but must be sparse to update a {kind}")
        if tuple(result.shape) != self.shape:
            raise ValueError(
                f"{who}: the result is {list(result.shape)}, "
                f"but must be {list(self.shape)} to update a {kind} of that shape"
            )
        parts = sparse_parts(who, "the result", result)
        self._parts = in_storage(who, "the result", parts, self._storage)
        return self

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        # SciPy's * and / leave the work to ours only if they get an array of one object here.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("scipy.sparse._"):
            return np.array(None)
        raise TypeError(
            f"{type(self).__name__}: it is sparse, and is made dense only by to_dense()"
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        """Makes `tensor -= gradient` write to the tensor."""
        who = _TORCH_UPDATES.get(getattr(function, "__name__", ""))
        if who is None or options or len(arguments) != 2:
            return NotImplemented
        tensor, change = arguments
        try:
            return getattr(elementwise, who)(tensor, _rounded_for(tensor, change), out=tensor)
        except TypeError as error:
            # PyTorch would swallow it, and Python would then bind the name to a new tensor.
            raise RuntimeError(*error.args) from error

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Makes `weight -= gradient` touch only the stored entries."""
        (out,) = options.pop("out", (None,))[:1]
        if ufunc is np.matmul and method == "__call__" and out is None and not options:
            return products.matmul(*inputs)
        if ufunc not in _UFUNCS or method != "__call__" or options:
            return NotImplemented
        if out is inputs[0]:
            inputs = out, _rounded_for(out, inputs[1])
        return getattr(elementwise, ufunc.__name__)(*inputs, out=out)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={list(self.shape)}, nnz={self.nnz}, dtype={self.dtype})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION} | {name: getattr(self, name) for name in self._fields}

    def __setstate__(self, state: Any) -> None:
        fields = read_state(type(self).__name__, state, _FORMAT_VERSION, self._fields)
        self._hold(fields[0], *fields[-3:])


class Csr(SparseArray):
    """Compressed rows: row i has the entries from offsets[i] up to offsets[i + 1].

    The arrays are checked, and not copied. Columns may come in any order, and repeats add up.

    Args:
        offsets: [rows + 1] integers, rising from 0 to nnz.
        columns: [nnz] integers.
        values: [nnz].
        shape: (rows, columns), or (columns,) for a vector, which has one row.

    >>> ol.Csr([0, 1, 3], [2, 0, 1], [5, 6, 7], (2, 3)).to_dense().tolist()
    [[0, 0, 5], [6, 7, 0]]
    """

    __module__ = "oarlock"  # Pickles name the class by where users find it.
    __slots__ = ()
    _storage = CSR
    _fields = "offsets", "columns", "values", "shape"

    def __init__(self, offsets: Any, columns: Any, values: Any, shape: Any) -> None:
        self._hold(offsets, columns, values, shape)

    @property
    def offsets(self) -> NDArray[Any]:
        return self._parts.offsets

    @property
    def columns(self) -> NDArray[Any]:
        return self._parts.indices

    @property
    def T(self) -> Csr:
        """The transpose, as a copy in compressed rows. A vector is unchanged."""
        if self.ndim == 1:
            return self
        turned = self._parts._replace(storage=CSC, shape=self.shape[::-1])
        return self._wrap(in_storage("Csr.T", "the array", turned, CSR))


class RowSparse(SparseArray):
    """Some whole rows of an array of any rank, such as an embedding's gradient.

    The arrays are checked, and not copied. Rows may come in any order, and repeats add up.

    Args:
        rows: [n] integers.
        values: [n, *shape[1:]]. Row rows[i] is values[i].
        shape: that of the whole array.

    >>> ol.RowSparse([2], [[5, 6]], (3, 2)).to_dense().tolist()
    [[0, 0], [0, 0], [5, 6]]
    """

    __module__ = "oarlock"
    __slots__ = ()
    _storage = ROW_SPARSE
    _fields = "rows", "values", "shape"

    def __init__(self, rows: Any, values: Any, shape: Any) -> None:
        self._hold(rows, rows, values, shape)

    @property
    def rows(self) -> NDArray[Any]:
        return self._parts.indices


OwnSparse._classes.update({CSR: Csr, ROW_SPARSE: RowSparse})


def _rounded_for(target: Any, change: Any) -> Any:
    """NumPy and PyTorch let an array of single precision be updated by a wider one."""
    dtype = str(target.dtype).removeprefix("torch.")
    if not isinstance(change, SparseArray) or dtype not in ("float32", "complex64"):
        return change
    if np.can_cast(change.dtype, dtype) or not np.can_cast(change.dtype, dtype, "same_kind"):
        return change
    return change._wrap(change._parts._replace(values=change.values.astype(dtype)))
