"""Batched determinants and their gradients."""

from typing import Any, NamedTuple

from oarlock._ops.callers import builtin

__all__ = ["det", "det_backward", "slogdet", "slogdet_backward"]

_det, _det_backward = map(builtin, ("det", "det_backward"))
_slogdet, _slogdet_backward = map(builtin, ("slogdet", "slogdet_backward"))


class SlogdetResults(NamedTuple):
    """What `slogdet` returns."""

    sign: Any
    logabsdet: Any


def det(a: Any) -> Any:
    """The determinant of each matrix, by LU with partial pivoting.

    Args:
        a: [..., n, n], in float32, float64, complex64 or complex128. Integers become float64.

    Returns:
        [...]. It is exactly 0 for a singular matrix, and NaN for one with a NaN or an infinity.

    >>> ol.det(np.array([[[1.0, 2.0], [2.0, 2.0]], [[3.0, 6.0], [1.0, 2.0]]])).tolist()
    [-2.0, 0.0]
    """
    return _det(a=a)


def det_backward(grad: Any, a: Any) -> Any:
    """The gradient of `det`: `grad`, of [...], times the conjugates of a's cofactors.

    >>> ol.det_backward(np.ones(()), np.array([[3.0, 6.0], [1.0, 2.0]])).tolist()
    [[2.0, -1.0], [-6.0, 3.0]]
    """
    return _det_backward(a=a, grad=grad)


def slogdet(a: Any) -> SlogdetResults:
    """As `det`, in two parts that neither overflow nor underflow.

    Returns:
        sign: [...], of magnitude 1, or 0 for a singular matrix.
        logabsdet: [...], the natural logarithm of the magnitude, in the type of a's real parts.

    >>> sign, logabsdet = ol.slogdet(np.diag([-1e200, 1e200]))
    >>> sign.item(), round(logabsdet.item(), 3)
    (-1.0, 921.034)
    """
    return SlogdetResults(*_slogdet(a=a))


def slogdet_backward(grad: Any, a: Any) -> Any:
    """The gradient of `slogdet`, given the real `grad` for logabsdet: grad * a^-H.

    >>> ol.slogdet_backward(np.ones(()), np.array([[4.0]])).tolist()
    [[0.25]]
    """
    return _slogdet_backward(a=a, grad_logabsdet=grad)
