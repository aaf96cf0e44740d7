"""Products and sums of sparse arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np

from oarlock._arrays.sparse import is_sparse, sparse_parts
from oarlock._libraries.loaded import is_dense_tensor, is_torch_sparse
from oarlock._libraries.untraced import untraced
from oarlock._ops.callers import builtin

__all__ = [
    "matmul",
    "matmul_backward",
    "sampled_matmul",
    "sampled_matmul_backward",
    "sum",
    "sum_backward",
]

_CALLERS = {name: builtin(name) for name in __all__}


def matmul(a: Any, b: Any) -> Any:
    """a @ b, where one is sparse and the other dense (SpMM). The result is dense.

    Args:
        a: [M, K] or [K].
        b: [K, N] or [K]. The sparse one is a `Csr`, a `RowSparse`, or SciPy's or PyTorch's. Types
            promote as in `multiply`. An absent entry adds nothing, even against NaN.

    >>> ol.matmul(ol.Csr.from_dense([[0, 2], [3, 0]]), [[1, 10], [100, 1000]]).tolist()
    [[200, 2000], [3, 30]]
    """
    a, b = _recordable("a", a, beside=b), _recordable("b", b, beside=a)
    return _as_number(_CALLERS["matmul"](a=a, b=b))


def sampled_matmul(s: Any, a: Any, b: Any) -> Any:
    """a @ b at the entries that s stores (SDDMM), with s's pattern and class.

    Args:
        s: [M, N], sparse. Its values are not read, and it gets no gradient.
        a: [M, K], dense.
        b: [K, N], dense. It is read in place if it is the transpose of a row-major matrix.

    >>> s = ol.Csr.from_dense([[0, 1], [1, 0]])
    >>> ol.sampled_matmul(s, [[1], [2]], [[10, 20]]).to_dense().tolist()
    [[0, 20], [20, 0]]
    """
    return _CALLERS["sampled_matmul"](s=s.detach() if is_torch_sparse(s) else s, a=a, b=b)


def sum(a: Any, axis: int | None = None) -> Any:
    """The dense sums of a sparse array along one axis, or with None, the sum of everything.

    Floats add up in double precision and keep their type. Integers and booleans give 64 bits.

    >>> ol.sum(ol.Csr.from_dense([[0, 2], [3, 4]]), axis=1).tolist()
    [2, 7]
    """
    return _as_number(_CALLERS["sum"](a=a, axis=axis))


def matmul_backward(grad: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None) -> Any:
    """The gradients of `matmul`.

    Args:
        grad: the gradient for the result: of its shape, in any storage.
        a, b: as in the forward call.
        wanted: the names of the gradients to compute, such as ["db"]. The others are None.

    Returns:
        (da, db), each with its operand's shape, storage and pattern.

    >>> da, db = ol.matmul_backward([1.0], ol.Csr.from_dense([[0.0, 2.0]]), [5.0, 7.0])
    >>> da.values.tolist(), db.tolist()
    ([7.0], [0.0, 2.0])
    """
    return _CALLERS["matmul_backward"](grad=grad, a=a, b=b, wanted=wanted)


def sampled_matmul_backward(
    grad: Any, s: Any, a: Any, b: Any, *, wanted: Collection[str] | None = None
) -> Any:
    """The gradients of `sampled_matmul`, as for `matmul_backward`. `grad` counts at s's entries.

    >>> s = ol.Csr.from_dense([[0.0, 1.0]])
    >>> [x.tolist() for x in ol.sampled_matmul_backward(s, s, [[3.0]], [[5.0, 7.0]])]
    [[[7.0]], [[0.0, 3.0]]]
    """
    return _CALLERS["sampled_matmul_backward"](grad=grad, s=s, a=a, b=b, wanted=wanted)


def sum_backward(grad: Any, a: Any, axis: int | None = None) -> Any:
    """The gradient of `sum`, with a's storage and pattern.

    >>> ol.sum_backward([5.0, 7.0], ol.Csr.from_dense([[0, 2], [3, 4]]), axis=1).values.tolist()
    [5.0, 7.0, 7.0]
    """
    return _CALLERS["sum_backward"](grad=grad, a=a, axis=axis)


def _as_number(result: Any) -> Any:
    """NumPy's own products and sums give a scalar, and not an array of no dimensions."""
    return result[()] if type(result) is np.ndarray and result.ndim == 0 else result


def _recordable(name: str, operand: Any, beside: Any) -> Any:
    """A sparse constant as PyTorch's tensor, if the other operand's gradient will need it."""
    needs_it = getattr(beside, "requires_grad", False) and is_dense_tensor(beside)
    if needs_it and is_sparse(operand) and not is_torch_sparse(operand):
        return _copy_for_torch(name, operand)
    return operand


@untraced
def _copy_for_torch(name: str, operand: Any) -> Any:
    from oarlock._arrays.torch_sparse import constant_from

    return constant_from("matmul", name, sparse_parts("matmul", name, operand))
