"""Running an operator on PyTorch's tensors, in their own memory and on PyTorch's threads."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from oarlock import _core
from oarlock._definitions import Definition
from oarlock._frameworks import FIRST_PROCESS
from oarlock._frameworks.calls import Call, Claim, flatten, map_value
from oarlock._frameworks.torch_gpu import TorchGpu
from oarlock._tickets import redeem
from oarlock._torch_values import refuse_freed, resolved
from oarlock._versions import require_version

require_version("torch")

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_WIDEST_ITEM = 16

_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
_threads = _core.PyTorchThreads(
    ctypes.cast(_library.torch_parallel_for, ctypes.c_void_p).value or 0
)


class SingularMatrixError(_core.SingularMatrixError, torch.linalg.LinAlgError):  # type: ignore[misc]
    """Handlers for PyTorch's error catch it too."""


def threads() -> _core.HostThreads:
    # OpenMP hangs in a forked child, and our own pool does not.
    return _threads if os.getpid() == FIRST_PROCESS else _core.FewerThreads(torch.get_num_threads())


def is_unobserved() -> bool:
    """Whether nothing is tracing or transforming calls, so that they may skip the dispatcher."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch.jit.is_tracing()
        or is_transformed()
    )


def is_transformed() -> bool:
    return bool(
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and torch._C._has_storage(tensor) and not tensor.is_meta


def _counts_from_null(tensor: torch.Tensor) -> bool:
    """As autograd's zeros and freed parameters do."""
    return bool(tensor.data_ptr() <= tensor.storage_offset() * _WIDEST_ITEM)


def try_directly(definition: Definition, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """The outputs, unless an argument needs a gradient or has to be converted first."""
    if definition.has_lists_or_gaps:
        return None
    records = torch.is_grad_enabled()
    values = []
    gpu = None
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            if value.is_cuda:
                gpu = value.device
            if (records and value.requires_grad) or value.is_neg() or value.is_conj():
                return None
            try:
                if _counts_from_null(value):
                    return None
                value = to_dlpack(value)
            except (BufferError, RuntimeError):  # It is sparse, say, or has no memory.
                return None
        values.append(value)
    outputs = _exchange(definition, tuple(values), gpu)
    return None if outputs is None else tuple(outputs)


def run_kernel(call: Call) -> list[torch.Tensor]:
    definition = call.definition
    for name, tensor in zip(call.names(), call.arrays(), strict=True):
        if _counts_from_null(tensor):
            refuse_freed(definition.name, name, tensor)
    inputs = [
        redeem(definition.name, operand.name, value[0].item())
        if isinstance(value, Claim)
        else map_value(to_capsule, value)
        for operand, value in zip(definition.inputs, call.inputs, strict=True)
    ]
    outputs = _exchange(definition, (*inputs, *call.attributes), gpu_of(call.arrays()))
    if outputs is None:
        raise TypeError(f"{definition.name}: a tensor's type or rank is none that it can take")
    return outputs


def gpu_of(values: Sequence[Any]) -> torch.device | None:
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)


def autocast_device(values: Sequence[Any]) -> str | None:
    """The type of the tensors' device, if autocast is on for it."""
    if not torch._C._is_any_autocast_enabled():
        return None
    gpu = gpu_of(flatten(values))
    kind = gpu.type if gpu else "cpu"
    return kind if torch.is_autocast_enabled(kind) else None


def _exchange(
    definition: Definition, values: tuple[Any, ...], gpu: torch.device | None
) -> list[torch.Tensor] | None:
    try:
        if gpu is not None:
            return TorchGpu(gpu).exchange(definition, values)
        capsules = _core.exchange(definition.operator, values, threads())
    except _core.SingularMatrixError as error:
        raise SingularMatrixError(*error.args) from None
    return None if capsules is None else list(map(from_dlpack, capsules))


def to_capsule(tensor: torch.Tensor) -> Any:
    tensor = resolved(tensor)
    return to_dlpack(tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor)
