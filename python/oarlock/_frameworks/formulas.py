"""The functions that a definition's formulas may call, in what every framework's tensors can do."""

from collections.abc import Callable
from typing import Any

from oarlock._frameworks.owners import functions_for


def _norm_slope(matrices: Any) -> Any:
    """The gradient of the 1-norm's logarithm. Columns that tie for the largest share it."""
    if not matrices.shape[-1]:
        return matrices
    library = functions_for(matrices)
    sizes = library.abs(matrices)
    sums = sizes.sum(-2)[..., None, :]
    is_largest = sums == library.amax(sums, -1)[..., None]
    chosen = library.where(is_largest, library.ones_like(sums), library.zeros_like(sums))
    signs = matrices / library.where(sizes == 0, sizes + 1, sizes)
    return signs * (chosen / (chosen * sums).sum(-1)[..., None])


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "adjoint": lambda matrices: matrices.conj().mT,
    "each": lambda numbers: numbers[..., None, None],
    "norm_slope": _norm_slope,
}
