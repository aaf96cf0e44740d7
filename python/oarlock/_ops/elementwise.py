"""Arithmetic on numbers, dense arrays and sparse arrays, in any mix."""

from collections.abc import Collection
from typing import Any

from oarlock._ops.callers import builtin

__all__ = [
    "add",
    "add_backward",
    "divide",
    "divide_backward",
    "multiply",
    "multiply_backward",
    "subtract",
    "subtract_backward",
]

_CALLERS = {name: builtin(name) for name in __all__}


def add(a: Any, b: Any, out: Any = None) -> Any:
    """a + b. Two sparse operands give their union, and any other two a dense array.

    Args:
        a, b: numbers, dense arrays, `Csr`, `RowSparse`, or SciPy's or PyTorch's sparse arrays.
            They broadcast and promote as in NumPy, except that small integers and booleans widen
            to int32.
        out: an array of the result's storage, shape, type and pattern, whose values are
            written. It may be a or b.

    >>> weight = np.zeros((3, 2))
    >>> ol.add(weight, ol.RowSparse([1], [[5.0, 6.0]], (3, 2)), out=weight).tolist()
    [[0.0, 0.0], [5.0, 6.0], [0.0, 0.0]]
    """
    return _CALLERS["add"](a=a, b=b, out=out)


def subtract(a: Any, b: Any, out: Any = None) -> Any:
    """a - b, with the arguments and the result's storage of `add`.

    >>> ol.subtract(ol.Csr.from_dense([[5, 0]]), ol.Csr.from_dense([[5, 2]])).values.tolist()
    [0, -2]
    """
    return _CALLERS["subtract"](a=a, b=b, out=out)


def multiply(a: Any, b: Any, out: Any = None) -> Any:
    """a * b, with the arguments of `add`. It stores the entries that every sparse operand does.

    >>> ol.multiply(ol.Csr.from_dense([[0, 2]]), [np.inf, 3]).to_dense().tolist()
    [[0.0, 6.0]]
    """
    return _CALLERS["multiply"](a=a, b=b, out=out)


def divide(a: Any, b: Any, out: Any = None) -> Any:
    """a / b, with the arguments of `add`. It keeps a's pattern, unless b is sparse.

    >>> ol.divide(ol.Csr.from_dense([[0, 3]]), [0, 2]).to_dense().tolist()
    [[0.0, 1.5]]
    """
    return _CALLERS["divide"](a=a, b=b, out=out)


def add_backward(grad: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None) -> Any:
    """The gradients of `add`, summed over the dimensions along which an operand was repeated.

    Args:
        grad: the gradient for the result: of its shape, in any storage.
        a, b: as in the forward call.
        wanted: the names of the gradients to compute, such as ["da"]. The others are None.

    Returns:
        (da, db), each with its operand's shape, storage and pattern.

    >>> da, db = ol.add_backward([[1.0, 2.0]], ol.Csr.from_dense([[0.0, 7.0]]), 5)
    >>> da.values.tolist(), db.tolist()
    ([2.0], 3.0)
    """
    return _CALLERS["add_backward"](grad=grad, a=a, b=b, wanted=wanted)


def subtract_backward(grad: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None) -> Any:
    """The gradients of `subtract`, as for `add_backward`.

    >>> ol.subtract_backward([1.0, 2.0], [7.0, 7.0], [5.0])[1].tolist()
    [-3.0]
    """
    return _CALLERS["subtract_backward"](grad=grad, a=a, b=b, wanted=wanted)


def multiply_backward(grad: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None) -> Any:
    """The gradients of `multiply`, as for `add_backward`.

    >>> da, db = ol.multiply_backward(np.ones((1, 2)), ol.Csr.from_dense([[0, 7]]), [2.0, 3.0])
    >>> da.values.tolist(), db.tolist()
    ([3.0], [0.0, 7.0])
    """
    return _CALLERS["multiply_backward"](grad=grad, a=a, b=b, wanted=wanted)


def divide_backward(grad: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None) -> Any:
    """The gradients of `divide`, as for `add_backward`.

    >>> [gradient.tolist() for gradient in ol.divide_backward([1.0], [6.0], [2.0])]
    [[0.5], [-1.5]]
    """
    return _CALLERS["divide_backward"](grad=grad, a=a, b=b, wanted=wanted)
