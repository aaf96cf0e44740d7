"""Sparse arrays of any library, to and from their parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from oarlock import _core
from oarlock._arrays.parts import CSR, ROW_SPARSE, Parts
from oarlock._arrays.scipy import is_scipy, scipy_parts, to_scipy
from oarlock._libraries.loaded import is_torch_sparse

Kind = TypeVar("Kind", bound="OwnSparse")


class OwnSparse:
    """Oarlock's own, without the arithmetic that a layer above gives them."""

    __slots__ = ("__weakref__", "_parts")
    _parts: Parts
    _classes: ClassVar[dict[int, type[OwnSparse]]] = {}

    @classmethod
    def _wrap(cls: type[Kind], parts: Sequence[Any]) -> Kind:
        array = object.__new__(cls)
        array._parts = Parts(*parts)
        return array


def is_sparse(value: Any) -> bool:
    return isinstance(value, OwnSparse) or is_scipy(value) or is_torch_sparse(value)


def sparse_parts(who: str, name: str, array: Any) -> Parts:
    if isinstance(array, OwnSparse):
        return array._parts
    if is_scipy(array):
        return scipy_parts(who, name, array)
    from oarlock._arrays import torch_sparse

    return torch_sparse.torch_parts(who, name, array)


def csr_parts(who: str, name: str, array: Any) -> Parts:
    """Checked, from a sparse array of any kind."""
    return in_storage(who, name, sparse_parts(who, name, array), CSR)


def from_parts(parts: Sequence[Any], models: Sequence[Any]) -> Any:
    """A result, in PyTorch's type if one of `models` is its sparse tensor, else in SciPy's."""
    if tensors := [model for model in models if is_torch_sparse(model)]:
        from oarlock._arrays import torch_sparse

        return torch_sparse.to_torch(Parts(*parts), tensors)
    for model in models:
        if is_scipy(model):
            return to_scipy(Parts(*parts), model, in_order=True)
    return OwnSparse._classes[CSR if parts[0] == CSR else ROW_SPARSE]._wrap(parts)


def in_storage(who: str, name: str, parts: Parts, storage: int) -> Parts:
    if parts.storage != storage:
        return Parts(*_core.to_storage(who, name, parts, storage))
    _core.check_sparse(who, name, parts)
    return parts
