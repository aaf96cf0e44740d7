"""Derivatives that have no kernel, written in what every framework's tensors can do.

Complex gradients follow PyTorch's convention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock._frameworks import functions_for


class Formula(NamedTuple):
    """Its inputs and outputs are named as a backward operator's are."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    compute: Callable[..., tuple[Any, ...]]


def _second_derivative_of_inverse(y: Any, grad: Any, grad_da: Any) -> tuple[Any, Any]:
    turned = (grad_da @ y).conj().mT, (y @ grad_da).conj().mT
    return -(grad @ turned[0] + turned[1] @ grad), -(y @ grad_da @ y)


def _derivative_of_rcond(grad_rcond: Any, rcond: Any, a: Any, y: Any) -> tuple[Any, Any]:
    factor = (-grad_rcond * rcond)[..., None, None]
    return factor * _slope_of_log_norm(a), factor * _slope_of_log_norm(y)


def _slope_of_log_norm(matrices: Any) -> Any:
    """In the 1-norm. Columns that tie for the largest share it equally."""
    if not matrices.shape[-1]:
        return matrices
    library = functions_for(matrices)
    sizes = library.abs(matrices)
    sums = sizes.sum(-2)[..., None, :]
    is_largest = sums == library.amax(sums, -1)[..., None]
    chosen = library.where(is_largest, library.ones_like(sums), library.zeros_like(sums))
    signs = matrices / library.where(sizes == 0, sizes + 1, sizes)
    return signs * (chosen / (chosen * sums).sum(-1)[..., None])


# By operator: what stands for its backward operator.
BACKWARD = {
    "inverse_backward": Formula(
        ("y", "grad", "grad_da"), ("dy", "dgrad"), _second_derivative_of_inverse
    )
}

# By operator: from the gradient of an output that its backward operator does not take, terms of
# the first input's gradient and of the first output's.
SIDE_OUTPUTS = {
    "inverse_ex": Formula(("grad_rcond", "rcond", "a", "y"), ("da", "dy"), _derivative_of_rcond)
}
