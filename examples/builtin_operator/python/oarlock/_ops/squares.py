"""The sum of each matrix's squared entries."""

from typing import Any

from oarlock._ops.callers import builtin

__all__ = ["sum_of_squares"]

_forward = builtin("sum_of_squares")


def sum_of_squares(x: Any) -> Any:
    """For x of [..., M, N] in float32 or float64, each matrix's sum, [...].

    >>> ol.sum_of_squares(np.array([[[1.0, 2.0]], [[3.0, 4.0]]])).tolist()
    [5.0, 25.0]
    """
    return _forward(x=x)
