"""Batched matrix inverses and their gradients."""

from typing import Any, NamedTuple, TypeVar

from oarlock._ops.callers import builtin

__all__ = ["inverse", "inverse_backward", "inverse_ex"]

Array = TypeVar("Array")

_forward, _with_verdicts, _backward = map(builtin, ("inverse", "inverse_ex", "inverse_backward"))


class InverseResults(NamedTuple):
    """What `inverse_ex` returns."""

    inverse: Any
    info: Any
    rcond: Any


def inverse(a: Array) -> Array:
    """The inverse of each matrix, by elimination with partial pivoting.

    Args:
        a: [..., n, n], in float32, float64, complex64 or complex128. Integers become float64.

    Returns:
        The inverses, [..., n, n]. A matrix with a NaN or an infinity comes out all NaN.

    Raises:
        SingularMatrixError: if a matrix is exactly singular. It names the first one.

    >>> ol.inverse(np.array([[1.0, 2.0], [2.0, 2.0]])).tolist()
    [[-1.0, 1.0], [1.0, -0.5]]
    """
    y: Array = _forward(a=a)
    return y


def inverse_ex(a: Any) -> InverseResults:
    """As `inverse`, with a verdict on each matrix instead of an error for a singular one.

    Returns:
        inverse: [..., n, n], all NaN for a singular matrix.
        info: [...], int32. For an exactly singular matrix, the first column that depends on those
            before it, counted from 1. Otherwise 0.
        rcond: [...], 1 / (|a| |inverse|) in the 1-norm. It is 0 for a singular matrix, and near
            the type's epsilon for one whose inverse has no right digits.

    >>> y, info, rcond = ol.inverse_ex(np.array([np.eye(2), [[1, 2], [2, 4]]]))
    >>> info.tolist(), rcond.tolist()
    ([0, 2], [1.0, 0.0])
    """
    return InverseResults(*_with_verdicts(a=a))


def inverse_backward(grad: Array, y: Array) -> Array:
    """The gradient of `inverse`: -y^H @ grad @ y^H.

    Args:
        grad: [..., n, n], the gradient for y.
        y: [..., n, n], the inverse that the forward call returned.

    >>> ol.inverse_backward(np.ones((1, 1)), ol.inverse(np.array([[2.0]]))).tolist()
    [[-0.25]]
    """
    da: Array = _backward(y=y, grad=grad)
    return da
