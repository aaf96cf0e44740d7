"""The arithmetic of derivatives, in what every framework's tensors can do."""

from collections.abc import Callable
from typing import Any

from oarlock._frameworks.owners import functions_for


def summed_to(value: Any, shape: tuple[Any, ...]) -> Any:
    padded = (1,) * (value.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if isinstance(size, int) and size == 1]
    return value.sum(tuple(axes)).reshape(shape)


def broadcast_to(value: Any, shape: tuple[Any, ...]) -> Any:
    """In memory of its own."""
    return functions_for(value).broadcast_to(value, shape) * 1


def cast(value: Any, dtype: Any) -> Any:
    if "complex" in str(value.dtype) and "complex" not in str(dtype):
        value = functions_for(value).real(value)
    return value.astype(dtype) if hasattr(value, "astype") else value.to(dtype)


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


def _finite(numbers: Any) -> Any:
    library = functions_for(numbers)
    return library.where(library.isfinite(numbers), numbers, library.zeros_like(numbers))


def _half_lower(matrices: Any) -> Any:
    library = functions_for(matrices)
    return (library.tril(matrices) + library.tril(matrices, -1)) / 2


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "adjoint": lambda matrices: matrices.conj().mT,
    "conj": lambda numbers: numbers.conj(),
    "each": lambda numbers: numbers[..., None, None],
    "finite": _finite,
    "half_lower": _half_lower,
    "hermitian": lambda matrices: (matrices + matrices.conj().mT) / 2,
    "imaginary": lambda numbers: (numbers - numbers.conj()) / 2,
    "norm_slope": _norm_slope,
    "ones": lambda numbers: functions_for(numbers).ones_like(numbers),
    "total": lambda matrices: matrices.sum((-2, -1)),
    "trace": lambda matrices: matrices.diagonal(0, -2, -1).sum(-1),
}
