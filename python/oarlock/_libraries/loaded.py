"""Telling whose a value is, without importing the library."""

import sys
from types import ModuleType
from typing import Any


def loaded_torch() -> Any:
    """PyTorch, if it is imported. Paddle's proxy for it is not, nor is one half imported."""
    torch = sys.modules.get("torch")
    if type(torch) is not ModuleType:
        return None
    return torch if hasattr(getattr(torch, "compiler", None), "is_dynamo_compiling") else None


def is_dense_tensor(value: Any) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor) and value.layout is torch.strided


def is_torch_sparse(value: Any) -> bool:
    torch = loaded_torch()
    return (
        torch is not None and isinstance(value, torch.Tensor) and value.layout is not torch.strided
    )


def has_tangent(value: Any) -> bool:
    """Whether it is PyTorch's, and carries a forward-mode derivative."""
    if not is_dense_tensor(value):
        return False
    return loaded_torch().autograd.forward_ad.unpack_dual(value).tangent is not None
