"""Reading a PyTorch tensor's values directly, where PyTorch does not see it done."""

from typing import Any

from oarlock._versions import loaded_torch


def is_dense_tensor(value: Any) -> bool:
    torch = loaded_torch()
    return torch is not None and isinstance(value, torch.Tensor) and value.layout is torch.strided


def is_wrapper(tensor: Any) -> bool:
    """Whether its class gives it its values, as DTensor's does, whatever its own memory holds."""
    return bool(tensor._python_dispatch)


def has_tangent(value: Any) -> bool:
    """Whether it is PyTorch's, and carries a forward-mode derivative."""
    if not is_dense_tensor(value):
        return False
    return loaded_torch().autograd.forward_ad.unpack_dual(value).tangent is not None


def is_tracing() -> bool:
    """Whether a program is being recorded, in which whatever we read now would be a constant."""
    torch = loaded_torch()
    recorder = torch._C._TorchDispatchModeKey.PROXY
    return bool(
        torch.jit.is_tracing()
        or torch._C._get_dispatch_mode(recorder)
        or torch._ops._get_dispatch_mode_pre_dispatch(recorder)
    )


def readable(who: str, name: str, tensor: Any) -> Any:
    """A plain tensor whose memory holds the values of `tensor`."""
    if is_tracing() or has_tangent(tensor):
        raise TypeError(f"{who}: {name} is traced, but its values must be known: make it outside")
    if is_wrapper(tensor):
        return _unwrapped(who, name, tensor)
    refuse_freed(who, name, tensor)
    return resolved(tensor)


def refuse_freed(who: str, name: str, tensor: Any) -> None:
    """Sharded training frees a parameter's memory between uses, and keeps its shape."""
    torch = loaded_torch()
    is_ordinary = torch._C._has_storage(tensor) and not tensor._is_zerotensor()
    if is_ordinary and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{who}: {name} has no memory, but must hold its values")


def resolved(tensor: Any) -> Any:
    """DLPack would lose PyTorch's lazy negation or conjugation, and its zeros have no memory."""
    if tensor._is_zerotensor():
        return tensor.new_zeros(tensor.shape)
    return tensor.resolve_neg().resolve_conj()


def _unwrapped(who: str, name: str, wrapper: Any) -> Any:
    torch = loaded_torch()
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
