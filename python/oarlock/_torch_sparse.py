"""PyTorch's sparse tensors, in and out."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays import as_array
from oarlock._parts import CSC, CSR, ROW_SPARSE, Parts, read_parts


def is_torch_sparse(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None and isinstance(value, torch.Tensor) and value.layout is not torch.strided
    )


def has_coordinates(tensor: Any) -> bool:
    """Whether it is COO, and more than row-sparse."""
    return bool(tensor.is_sparse and tensor.sparse_dim() > 1)


def torch_parts(who: str, name: str, tensor: Any) -> Parts:
    """CSR, CSC and row-sparse COO as they lie, and a COO matrix as CSR."""
    torch = sys.modules["torch"]
    layout, shape = tensor.layout, tensor.shape
    if layout is torch.sparse_coo and tensor.sparse_dim() == 1:
        rows = tensor._indices()[0]
        return read_parts(who, name, ROW_SPARSE, rows, rows, tensor._values(), shape)
    is_known = layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)
    if not is_known or tensor.ndim != 2 or tensor.dense_dim() != 0:
        raise TypeError(
            f"{who}: {name} is {layout} of {list(shape)}, but a sparse tensor must be "
            "a CSR, CSC or COO matrix, or COO with one sparse dimension"
        )
    if layout is torch.sparse_coo:
        rows, columns = as_array(who, f"{name}'s indices", tensor._indices())
        values = as_array(who, f"{name}'s values", tensor._values())
        return Parts(*_core.csr_from_coordinates(who, name, rows, columns, values, tuple(shape)))
    if layout is torch.sparse_csr:
        storage, offsets, indices = CSR, tensor.crow_indices(), tensor.col_indices()
    else:
        storage, offsets, indices = CSC, tensor.ccol_indices(), tensor.row_indices()
    return read_parts(who, name, storage, offsets, indices, tensor.values().detach(), shape)


def to_torch(parts: Parts, models: Sequence[Any]) -> Any:
    """COO if it is row-sparse, or if all of `models` are COO."""
    torch = sys.modules["torch"]
    values = torch.from_numpy(parts.values)
    if parts.storage == ROW_SPARSE or len(parts.shape) == 1:
        rows = torch.from_numpy(parts.indices).long()[None]
        return torch.sparse_coo_tensor(
            rows, values, parts.shape, is_coalesced=True, check_invariants=False, device="cpu"
        )
    index = np.promote_types(parts.offsets.dtype, parts.indices.dtype)
    offsets, indices = (torch.from_numpy(x.astype(index, copy=False)) for x in parts[1:3])
    make = torch.sparse_csr_tensor if parts.storage == CSR else torch.sparse_csc_tensor
    tensor = make(offsets, indices, values, parts.shape, check_invariants=False, device="cpu")
    return tensor.to_sparse_coo() if all(model.is_sparse for model in models) else tensor
