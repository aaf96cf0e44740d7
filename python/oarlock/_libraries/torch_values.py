"""Reading a PyTorch tensor's values directly, where PyTorch does not see it done."""

from typing import Any

import torch

from oarlock._libraries.loaded import has_tangent
from oarlock._libraries.torch_private import has_storage, is_lazy_zero, is_tracing, is_wrapper


def readable(who: str, name: str, tensor: Any) -> Any:
    """A plain tensor whose memory holds the values of `tensor`."""
    if is_tracing() or has_tangent(tensor):
        raise TypeError(f"{who}: {name} is traced, but its values must be known: make it outside")
    # Its class gives it its values, as DTensor's does, whatever its own memory holds.
    if is_wrapper(tensor):
        return _unwrapped(who, name, tensor)
    refuse_freed(who, name, tensor)
    return resolved(tensor)


def refuse_as_output(who: str, name: str, tensor: Any) -> None:
    """Unless what is written to its memory becomes its values."""
    if is_wrapper(tensor) or is_lazy_zero(tensor):
        kind = type(tensor).__name__
        raise TypeError(f"{who}: {name} is a {kind} with no memory, but must be plain")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{who}: {name} is a lazily conjugated or negated view, but must be plain")
    refuse_freed(who, name, tensor)
    if tensor.data_ptr() % tensor.itemsize:
        raise ValueError(f"{who}: {name} is misaligned, but must be a plain array")


def refuse_freed(who: str, name: str, tensor: Any) -> None:
    """Sharded training frees a parameter's memory between uses, and keeps its shape."""
    is_ordinary = has_storage(tensor) and not is_lazy_zero(tensor)
    if is_ordinary and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{who}: {name} has no memory, but must hold its values")


def resolved(tensor: Any) -> Any:
    """DLPack would lose PyTorch's lazy negation or conjugation, and its zeros have no memory."""
    if is_lazy_zero(tensor):
        return tensor.new_zeros(tensor.shape)
    return tensor.resolve_neg().resolve_conj()


def _unwrapped(who: str, name: str, wrapper: Any) -> Any:
    if torch.masked.is_masked_tensor(wrapper):
        raise TypeError(f"{who}: {name} has masked entries, but must be a plain tensor")
    refusal = TypeError(
        f"{who}: {name} is a {type(wrapper).__name__}, which does not give its values, "
        "but must be a plain tensor"
    )
    # A class with no values, such as FakeTensor, may ignore the copy, which then shows the filling.
    for filling in (0, 1):
        try:
            copy = torch.full(wrapper.shape, filling, dtype=wrapper.dtype, device=wrapper.device)
            copy.copy_(wrapper)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise refusal from error
        if not is_wrapper(copy) and (copy.numel() == 0 or (copy != filling).any()):
            return copy
    raise refusal
