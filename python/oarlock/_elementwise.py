"""Arithmetic on numbers, dense arrays and sparse arrays, in any mix."""

from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays import as_operand, like
from oarlock._parts import Parts
from oarlock._scalars import real
from oarlock._scipy import is_scipy
from oarlock._sparse import from_parts, is_sparse, sparse_parts

_NUMBERS = (bool, int, float, complex)


def add(a: Any, b: Any, out: Any = None) -> Any:
    """a + b. Two sparse operands give their union, and any other two a dense array.

    Args:
        a, b: numbers, dense arrays, `Csr`, `RowSparse`, or SciPy's sparse arrays. They broadcast
            and promote as in NumPy, except that small integers and booleans widen to int32.
        out: an array of the result's storage, shape, type and pattern, whose values are
            written. It may be a or b.

    >>> weight = np.zeros((3, 2))
    >>> ol.add(weight, ol.RowSparse([1], [[5.0, 6.0]], (3, 2)), out=weight).tolist()
    [[0.0, 0.0], [5.0, 6.0], [0.0, 0.0]]
    """
    return _forward("add", a, b, out)


def subtract(a: Any, b: Any, out: Any = None) -> Any:
    """a - b, with the arguments and the result's storage of `add`.

    >>> ol.subtract(ol.Csr.from_dense([[5, 0]]), ol.Csr.from_dense([[5, 2]])).values.tolist()
    [0, -2]
    """
    return _forward("subtract", a, b, out)


def multiply(a: Any, b: Any, out: Any = None) -> Any:
    """a * b, with the arguments of `add`. It stores the entries that every sparse operand does.

    >>> ol.multiply(ol.Csr.from_dense([[0, 2]]), [np.inf, 3]).to_dense().tolist()
    [[0.0, 6.0]]
    """
    return _forward("multiply", a, b, out)


def divide(a: Any, b: Any, out: Any = None) -> Any:
    """a / b, with the arguments of `add`. It keeps a's pattern, unless b is sparse.

    >>> ol.divide(ol.Csr.from_dense([[0, 3]]), [0, 2]).to_dense().tolist()
    [[0.0, 1.5]]
    """
    return _forward("divide", a, b, out)


def add_backward(grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of `add`, summed over the dimensions along which an operand was repeated.

    Args:
        grad: the gradient for the result: of its shape, in any storage.
        a, b: as in the forward call.

    Returns:
        (da, db), each with its operand's shape, storage and pattern.

    >>> da, db = ol.add_backward([[1.0, 2.0]], ol.Csr.from_dense([[0.0, 7.0]]), 5)
    >>> da.values.tolist(), db.tolist()
    ([2.0], 3.0)
    """
    return _backward("add_backward", grad, a, b)


def subtract_backward(grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of `subtract`, as for `add_backward`.

    >>> ol.subtract_backward([1.0, 2.0], [7.0, 7.0], [5.0])[1].tolist()
    [-3.0]
    """
    return _backward("subtract_backward", grad, a, b)


def multiply_backward(grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of `multiply`, as for `add_backward`.

    >>> da, db = ol.multiply_backward(np.ones((1, 2)), ol.Csr.from_dense([[0, 7]]), [2.0, 3.0])
    >>> da.values.tolist(), db.tolist()
    ([3.0], [0.0, 7.0])
    """
    return _backward("multiply_backward", grad, a, b)


def divide_backward(grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The gradients of `divide`, as for `add_backward`.

    >>> [gradient.tolist() for gradient in ol.divide_backward([1.0], [6.0], [2.0])]
    [[0.5], [-1.5]]
    """
    return _backward("divide_backward", grad, a, b)


def _forward(who: str, a: Any, b: Any, out: Any) -> Any:
    if out is None:
        return _result(_core.evaluate(who, _operands(who, a, b), ())[0], a, b)
    _core.evaluate(who, _operands(who, a, b), (_destination(who, out),))
    return out


def _backward(who: str, grad: Any, a: Any, b: Any) -> tuple[Any, Any]:
    da, db = _core.evaluate(who, (*_operands(who, a, b), _operand(who, "grad", grad)), ())
    return _result(da, a), _result(db, b)


def _operand(who: str, name: str, value: Any, other: Any = None) -> Any:
    if type(value) is int and not -(2**63) <= value < 2**64:
        dtype = np.dtype(getattr(other, "dtype", type(other)))
        if dtype.kind in "biu" and not who.startswith("divide"):
            raise ValueError(f"{who}: {name} has {value.bit_length()} bits, but must fit in 64")
        return real(who, name, value)
    if type(value) in _NUMBERS:
        return value
    if type(value) is not np.ndarray and is_sparse(value):
        return sparse_parts(who, name, value)
    return as_operand(who, name, value)


def _operands(who: str, a: Any, b: Any) -> tuple[Any, Any]:
    """An integer too large for any type is read after the other operand, which may be a float."""
    if type(a) is int:
        second = _operand(who, "b", b, a)
        return _operand(who, "a", a, _values(second)), second
    first = _operand(who, "a", a)
    return first, _operand(who, "b", b, _values(first))


def _values(operand: Any) -> Any:
    return operand.values if isinstance(operand, Parts) else operand


def _destination(who: str, out: Any) -> Any:
    """As an operand, but never a copy, in which the result would be lost."""
    if is_scipy(out) and out.format not in ("csr", "csc"):
        raise TypeError(f"{who}: out is in {out.format.upper()} format, but must be CSR or CSC")
    if not is_sparse(out) and not hasattr(out, "__dlpack__"):
        raise TypeError(f"{who}: out is a {type(out).__name__}, but must be an array")
    destination = _operand(who, "out", out)
    given = out.data if is_scipy(out) else out.values if is_sparse(out) else out
    if hasattr(given, "is_conj") and (given.is_conj() or given.is_neg()):
        raise ValueError(f"{who}: out is a lazily conjugated or negated view, but must be plain")
    written = _values(destination)
    if isinstance(given, np.ndarray) and written.size and not np.may_share_memory(given, written):
        raise ValueError(f"{who}: out is misaligned or byte-swapped, but must be a plain array")
    return destination


def _result(result: Any, *models: Any) -> Any:
    if isinstance(result, tuple):
        return from_parts(result, models)
    for model in models:
        if hasattr(model, "__dlpack__"):
            return like(model, result)
    return result
