"""PyTorch's sparse tensors, in and out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oarlock import _core
from oarlock._arrays.parts import CSC, CSR, ROW_SPARSE, Parts, from_coordinates, read_parts
from oarlock._libraries.torch_private import raw_indices, raw_values
from oarlock._libraries.torch_values import refuse_as_output


def has_coordinates(tensor: Any) -> bool:
    """Whether it is COO, and more than row-sparse."""
    return bool(tensor.is_sparse and tensor.sparse_dim() > 1)


def torch_tensors(who: str, name: str, tensor: Any) -> tuple[int, Any, Any, Any]:
    """The storage, offsets, indices and values. A COO matrix has its rows for offsets."""
    layout = tensor.layout
    if layout is torch.sparse_coo and tensor.sparse_dim() == 1:
        rows = raw_indices(tensor)[0]
        return ROW_SPARSE, rows, rows, raw_values(tensor)
    is_known = layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_coo)
    if not is_known or tensor.ndim != 2 or tensor.dense_dim() != 0:
        raise TypeError(
            f"{who}: {name} is {layout} of {list(tensor.shape)}, but a sparse tensor must be "
            "a CSR, CSC or COO matrix, or COO with one sparse dimension"
        )
    if layout is torch.sparse_coo:
        return CSR, raw_indices(tensor)[0], raw_indices(tensor)[1], raw_values(tensor)
    if layout is torch.sparse_csr:
        return CSR, tensor.crow_indices(), tensor.col_indices(), tensor.values().detach()
    return CSC, tensor.ccol_indices(), tensor.row_indices(), tensor.values().detach()


def written_values(who: str, name: str, out: Any) -> Any:
    """The dense tensor that holds the values of an output, which is refused if none does."""
    if out.layout is not torch.strided:
        if has_coordinates(out):
            raise TypeError(f"{who}: {name} is in COO format, but must be CSR, CSC or row-sparse")
        out = torch_tensors(who, name, out)[-1]
    refuse_as_output(who, name, out)
    return out


def torch_parts(who: str, name: str, tensor: Any) -> Parts:
    """CSR, CSC and row-sparse COO as they lie, and a COO matrix as CSR."""
    storage, offsets, indices, values = torch_tensors(who, name, tensor)
    if has_coordinates(tensor):
        return from_coordinates(who, name, offsets, indices, values, tuple(tensor.shape))
    return read_parts(who, name, storage, offsets, indices, values, tensor.shape)


def constant_from(who: str, name: str, parts: Parts) -> Any:
    """A checked copy of another library's array, which need not be in order."""
    _core.check_sparse(who, name, parts)
    offsets, indices = (torch.from_numpy(x.astype(np.int64)) for x in parts[1:3])
    values = torch.from_numpy(parts.values.copy())
    if parts.storage == ROW_SPARSE or len(parts.shape) == 1:
        return torch.sparse_coo_tensor(indices[None], values, parts.shape, check_invariants=False)
    make = torch.sparse_csr_tensor if parts.storage == CSR else torch.sparse_csc_tensor
    return make(offsets, indices, values, parts.shape, check_invariants=False)


def to_torch(parts: Parts, models: Sequence[Any]) -> Any:
    """From NumPy's arrays or from tensors. COO if it is row-sparse, or if all `models` are COO."""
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
