"""Batches of linear systems, and their gradients."""

from typing import Any, NamedTuple

import numpy as np

from oarlock import _core
from oarlock._frameworks.owners import framework_of
from oarlock._ops.callers import builtin

__all__ = ["solve", "solve_backward", "solve_ex"]

_forward, _with_verdicts, _backward = map(builtin, ("solve", "solve_ex", "solve_backward"))


class SolveResults(NamedTuple):
    """What `solve_ex` returns."""

    x: Any
    info: Any


def _is_vector(b: Any) -> bool:
    return (np.ndim(b) if isinstance(b, list | tuple) else getattr(b, "ndim", None)) == 1


def _with_column(vectors: Any) -> Any:
    if isinstance(vectors, _core.Array):
        return _core.reshaped(vectors, (*vectors.shape, 1))
    return (vectors if framework_of(vectors) else np.asanyarray(vectors))[..., None]


def _without_column(x: Any) -> Any:
    return _core.reshaped(x, x.shape[:-1]) if isinstance(x, _core.Array) else x[..., 0]


def solve(a: Any, b: Any) -> Any:
    """The x of a @ x = b for each matrix, by LU with partial pivoting.

    Args:
        a: [..., n, n], in float32, float64, complex64 or complex128. Integers become float64.
        b: [..., n, k], or one vector of [n], in a's type. The two batches broadcast.

    Returns:
        x, [..., n, k] or [..., n]. It is all NaN where the matrix has a NaN or an infinity.

    Raises:
        SingularMatrixError: if a matrix is exactly singular. It names the first one.

    >>> ol.solve(np.array([[1.0, 2.0], [2.0, 2.0]]), np.array([5.0, 6.0])).tolist()
    [1.0, 2.0]
    """
    if _is_vector(b):
        return _without_column(_forward(a=a, b=_with_column(b)))
    return _forward(a=a, b=b)


def solve_ex(a: Any, b: Any) -> SolveResults:
    """As `solve`, with a verdict on each matrix instead of an error for a singular one.

    Returns:
        x: all NaN for a singular matrix.
        info: int32, with the shape of the broadcast batch, and as `inverse_ex` gives it.

    >>> x, info = ol.solve_ex(np.array([2 * np.eye(2), [[1, 2], [2, 4]]]), np.ones(2))
    >>> x.tolist(), info.tolist()
    ([[0.5, 0.5], [nan, nan]], [0, 2])
    """
    if _is_vector(b):
        x, info = _with_verdicts(a=a, b=_with_column(b))
        return SolveResults(_without_column(x), info)
    return SolveResults(*_with_verdicts(a=a, b=b))


def solve_backward(grad: Any, a: Any, x: Any) -> tuple[Any, Any]:
    """The gradients of `solve`: db = a^-H @ grad, and da = -db @ x^H.

    Args:
        grad: [..., n, k], the gradient for x. A vector needs a last axis of 1 here.
        a: what the forward call took.
        x: [..., n, k], what it returned.

    Returns:
        da and db, both with the whole batch. Sum one where its input was broadcast.

    >>> da, db = ol.solve_backward(np.ones((1, 1)), np.array([[2.0]]), np.array([[3.0]]))
    >>> da.tolist(), db.tolist()
    ([[-1.5]], [[0.5]])
    """
    da, db = _backward(a=a, x=x, grad=grad)
    return da, db
