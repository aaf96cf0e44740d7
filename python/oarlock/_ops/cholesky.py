"""Batched Cholesky factors and their gradients."""

from typing import Any, NamedTuple

from oarlock._ops.callers import builtin

__all__ = ["cholesky", "cholesky_backward", "cholesky_ex"]

_forward, _with_verdicts, _backward = map(builtin, ("cholesky", "cholesky_ex", "cholesky_backward"))


class CholeskyResults(NamedTuple):
    """What `cholesky_ex` returns."""

    factor: Any
    info: Any


def cholesky(a: Any) -> Any:
    """The lower triangular L of a = L @ L^H, for each positive definite matrix.

    Args:
        a: [..., n, n], in float32, float64, complex64 or complex128. Integers become float64.
            Only the lower triangle is used, and only the real parts of the diagonal.

    Returns:
        The factors, [..., n, n]. A matrix with a NaN or an infinity comes out all NaN.

    Raises:
        SingularMatrixError: if a matrix is not positive definite. It names the first one.

    >>> ol.cholesky(np.array([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return _forward(a=a)


def cholesky_ex(a: Any) -> CholeskyResults:
    """As `cholesky`, with a verdict on each matrix instead of an error.

    Returns:
        factor: [..., n, n], all NaN for a matrix that is not positive definite.
        info: [...], int32. The first step, counted from 1, whose pivot is not positive, or else 0.

    >>> ol.cholesky_ex(np.array([np.eye(2), [[1, 2], [2, 1]]])).info.tolist()
    [0, 2]
    """
    return CholeskyResults(*_with_verdicts(a=a))


def cholesky_backward(grad: Any, factor: Any) -> Any:
    """The gradient of `cholesky`, which is Hermitian, as PyTorch's is.

    Args:
        grad: [..., n, n], the gradient for the factor.
        factor: [..., n, n], what the forward call returned.

    >>> ol.cholesky_backward(np.ones((1, 1)), ol.cholesky(np.array([[4.0]]))).tolist()
    [[0.25]]
    """
    return _backward(factor=factor, grad=grad)
