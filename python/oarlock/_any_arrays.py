"""Element-wise calls on numbers, dense arrays and sparse arrays, as they lie in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays import as_operand, like
from oarlock._parts import Parts
from oarlock._scalars import NUMBERS, in_range
from oarlock._scipy import is_scipy
from oarlock._sparse import SparseArray, from_parts, is_sparse, sparse_parts
from oarlock._torch_sparse import has_coordinates, is_torch_sparse, torch_tensors
from oarlock._torch_values import is_dense_tensor, is_wrapper


def evaluate(
    who: str, operands: Sequence[Any], out: Any, threads: _core.HostThreads | None = None
) -> tuple[Any, ...]:
    """From a and b, the result. From a, b and grad, the gradients."""
    a, b = operands[:2]
    inputs = _operands(who, a, b)
    if len(operands) > 2:
        da, db = _core.evaluate(who, (*inputs, _operand(who, "grad", operands[2])), (), threads)
        return _result(da, a), _result(db, b)
    if out is None:
        return (_result(_core.evaluate(who, inputs, (), threads)[0], a, b),)
    _core.evaluate(who, inputs, (_destination(who, out),), threads)
    return (out,)


def _operand(who: str, name: str, value: Any, other: Any = None) -> Any:
    if type(value) is int and not -(2**63) <= value < 2**64:
        dtype = np.dtype(getattr(other, "dtype", type(other)))
        return in_range(who, name, value, dtype.kind in "biu")
    if type(value) in NUMBERS:
        return value
    if type(value) is not np.ndarray and is_sparse(value):
        return sparse_parts(who, name, value)
    return as_operand(who, name, value)


def _operands(who: str, a: Any, b: Any) -> tuple[Any, Any]:
    """An integer too large for any type is read after the other operand, which may be a float."""
    if type(a) is int:
        second = _operand(who, "b", b, a)
        return _operand(who, "a", a, _values(second)), second
    first = _operand(who, "a", a)
    return first, _operand(who, "b", b, _values(first))


def _values(operand: Any) -> Any:
    return operand.values if isinstance(operand, Parts) else operand


def _destination(who: str, out: Any) -> Any:
    """As an operand, but never a copy, in which the result would be lost."""
    if is_scipy(out) and out.format not in ("csr", "csc"):
        raise TypeError(f"{who}: out is in {out.format.upper()} format, but must be CSR or CSC")
    if not is_sparse(out) and not hasattr(out, "__dlpack__"):
        raise TypeError(f"{who}: out is a {type(out).__name__}, but must be an array")
    given = _given_values(who, out)
    if is_dense_tensor(given) and (is_wrapper(given) or given._is_zerotensor()):
        raise TypeError(f"{who}: out is a {type(out).__name__} with no memory, but must be plain")
    if is_dense_tensor(given) and (given.is_conj() or given.is_neg()):
        raise ValueError(f"{who}: out is a lazily conjugated or negated view, but must be plain")
    destination = _operand(who, "out", out)
    written = _values(destination)
    if isinstance(written, np.ndarray) and written.size:
        memory = given if isinstance(given, np.ndarray) else np.from_dlpack(given)
        if not np.may_share_memory(memory, written):
            raise ValueError(f"{who}: out is misaligned or byte-swapped, but must be a plain array")
    return destination


def _given_values(who: str, out: Any) -> Any:
    if not is_torch_sparse(out):
        return out.data if is_scipy(out) else out.values if isinstance(out, SparseArray) else out
    if has_coordinates(out):
        raise TypeError(f"{who}: out is in COO format, but must be CSR, CSC or row-sparse")
    return torch_tensors(who, "out", out)[-1]


def _result(result: Any, *models: Any) -> Any:
    if isinstance(result, tuple):
        return from_parts(result, models)
    for model in models:
        if hasattr(model, "__dlpack__"):
            return like(model, result)
    return result
