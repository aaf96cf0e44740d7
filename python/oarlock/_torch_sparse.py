"""PyTorch's sparse tensors, in and out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays import as_array
from oarlock._parts import CSC, CSR, ROW_SPARSE, Parts, read_parts
from oarlock._versions import loaded_torch


def is_torch_sparse(value: Any) -> bool:
    torch = loaded_torch()
    return (
        torch is not None and isinstance(value, torch.Tensor) and value.layout is not torch.strided
    )


def has_coordinates(tensor: Any) -> bool:
    """Whether it is COO, and more than row-sparse."""
    return bool(tensor.is_sparse and tensor.sparse_dim() > 1)


def torch_tensors(who: str, name: str, tensor: Any) -> tuple[int, Any, Any, Any]:
    """The storage, offsets, indices and values. A COO matrix has its rows for offsets."""
    torch = loaded_torch()
    layout = tensor.layout
    if layout is torch.sparse_coo and tensor.sparse_dim() == 1:
        rows = tensor._indices()[0]
        return ROW_SPARSE, rows, rows, tensor._values()
    is_known = layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)
    if not is_known or tensor.ndim != 2 or tensor.dense_dim() != 0:
        raise TypeError(
            f"{who}: {name} is {layout} of {list(tensor.shape)}, but a sparse tensor must be "
            "a CSR, CSC or COO matrix, or COO with one sparse dimension"
        )
    if layout is torch.sparse_coo:
        return CSR, tensor._indices()[0], tensor._indices()[1], tensor._values()
    if layout is torch.sparse_csr:
        return CSR, tensor.crow_indices(), tensor.col_indices(), tensor.values().detach()
    return CSC, tensor.ccol_indices(), tensor.row_indices(), tensor.values().detach()


def torch_parts(who: str, name: str, tensor: Any) -> Parts:
    """CSR, CSC and row-sparse COO as they lie, and a COO matrix as CSR."""
    storage, offsets, indices, values = torch_tensors(who, name, tensor)
    if not has_coordinates(tensor):
        return read_parts(who, name, storage, offsets, indices, values, tensor.shape)
    rows, columns = (as_array(who, f"{name}'s indices", x) for x in (offsets, indices))
    values = as_array(who, f"{name}'s values", values)
    return Parts(*_core.csr_from_coordinates(who, name, rows, columns, values, tuple(tensor.shape)))


def to_torch(parts: Parts, models: Sequence[Any]) -> Any:
    """From NumPy's arrays or from tensors. COO if it is row-sparse, or if all `models` are COO."""
    torch = loaded_torch()
    offsets, indices, values = (
        torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in parts[1:4]
    )
    options = {"check_invariants": False, "device": values.device}
    if parts.storage == ROW_SPARSE or len(parts.shape) == 1:
        rows = indices.long()[None]
        return torch.sparse_coo_tensor(rows, values, parts.shape, is_coalesced=True, **options)
    index = torch.promote_types(offsets.dtype, indices.dtype)
    make = torch.sparse_csr_tensor if parts.storage == CSR else torch.sparse_csc_tensor
    tensor = make(offsets.to(index), indices.to(index), values, parts.shape, **options)
    return tensor.to_sparse_coo() if all(model.is_sparse for model in models) else tensor
