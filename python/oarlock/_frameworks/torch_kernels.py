"""Running an operator on PyTorch's tensors, in their own memory and on PyTorch's threads."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oarlock import _core
from oarlock._arrays.parts import Parts
from oarlock._arrays.scalars import NUMBERS
from oarlock._arrays.torch_sparse import (
    has_coordinates,
    to_torch,
    torch_parts,
    torch_tensors,
    written_values,
)
from oarlock._calls import on_host
from oarlock._calls.arguments import OBJECTS
from oarlock._calls.definitions import Definition
from oarlock._frameworks.calls import Call, Claim, flatten, map_value
from oarlock._frameworks.owners import FIRST_PROCESS
from oarlock._frameworks.torch_gpu import TorchGpu
from oarlock._frameworks.torch_tokens import held_by
from oarlock._libraries import torch_private as private
from oarlock._libraries.loaded import is_torch_sparse
from oarlock._libraries.torch_values import readable, refuse_freed, resolved

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_WIDEST_ITEM = 16

_library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else private.LIBRARY_FILE)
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
        private.count_dispatch_modes()
        or private.has_function_mode()
        or torch.jit.is_tracing()
        or private.is_transformed()
    )


def has_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and private.has_storage(tensor) and not tensor.is_meta


def _counts_from_null(tensor: torch.Tensor) -> bool:
    """As autograd's zeros and freed parameters do."""
    return bool(tensor.data_ptr() <= tensor.storage_offset() * _WIDEST_ITEM)


def try_directly(definition: Definition, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
    """The outputs, unless an argument needs a gradient or has to be converted first."""
    if definition.has_lists_or_gaps:
        return None
    records = torch.is_grad_enabled()
    values, gpu = [], None
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            if (records and value.requires_grad) or value.is_neg() or value.is_conj():
                return None
            if value.is_cuda:
                gpu = value.device
            try:
                if _counts_from_null(value):
                    return None
                value = private.to_capsule(value)
            except (BufferError, RuntimeError):  # It is sparse, say, or has no memory.
                return None
        values.append(value)
    run = definition.operator.run
    try:
        if gpu is not None:
            if not _are_all_on(gpu, arguments[: len(definition.inputs)]):
                return None
            work = functools.partial(run, tuple(values), (), None, None, _core.AS_ARRAYS)
            results = TorchGpu(gpu).lend(definition.name, work)
            return None if results is None else tuple(results)
        capsules = run(tuple(values), (), None, threads(), _core.AS_CAPSULES)
    except _core.SingularMatrixError as error:
        raise SingularMatrixError(*error.args) from None
    return None if capsules is None else tuple(map(private.from_capsule, capsules))


def try_on_one_tensor(
    definition: Definition, first: Any, prepared: Any, constant: Any, attributes: tuple[Any, ...]
) -> Any:
    """`try_directly` for a frozen layer on the CPU, whose whole call may take microseconds.

    The inputs are a tensor, a pattern or packed weight, and a tensor or None. There is one output.
    """
    if private.is_any_autocast_on() or not is_unobserved():
        return None
    records = torch.is_grad_enabled()
    first = _plain_capsule(first, records)
    last = None if constant is None else _plain_capsule(constant, records)
    if first is None or (last is None and constant is not None):
        return None
    values = first, prepared, last, *attributes
    capsules = definition.operator.run(values, (), None, threads(), _core.AS_CAPSULES)
    return None if capsules is None else private.from_capsule(capsules[0])


def _plain_capsule(value: Any, records: bool) -> Any:
    if type(value) not in PLAIN_TYPES or not value.is_cpu or (records and value.requires_grad):
        return None
    try:
        return None if value.is_neg() or _counts_from_null(value) else private.to_capsule(value)
    except (BufferError, RuntimeError):
        return None


def _are_all_on(gpu: torch.device, inputs: Sequence[Any]) -> bool:
    return all(
        x is None or (x.device == gpu if type(x) in PLAIN_TYPES else isinstance(x, OBJECTS))
        for x in inputs
    )


def run_kernel(call: Call, out: Any = None) -> list[Any]:
    """With `out` or a sparse operand, an input may be anything that a call takes."""
    definition = call.definition
    gpu = gpu_of([*call.arrays(), out])
    is_eager = on_host.is_eager(definition, call.inputs, out)
    read = _readable if is_eager and gpu is None else functools.partial(_export, gpu)
    inputs = [
        held_by(definition.name, operand.name, value[0])
        if type(value) is Claim
        else map_value(functools.partial(read, definition.name, operand.name), value)
        for operand, value in zip(definition.inputs, call.inputs, strict=True)
    ]
    if isinstance(out, torch.Tensor):
        written_values(definition.name, definition.output_names[0], out.detach())
    try:
        if gpu is not None:
            return _run_on_gpu(gpu, call, inputs, out)
        if is_eager:
            return _run_on_views(call.with_inputs(inputs), out)
        return list(
            map(private.from_capsule, call.with_inputs(inputs).run(threads(), _core.AS_CAPSULES))
        )
    except _core.SingularMatrixError as error:
        raise SingularMatrixError(*error.args) from None


def _run_on_views(call: Call, out: Any) -> list[Any]:
    if isinstance(out, torch.Tensor):
        out = out.detach()
        # Before 2.2.5, what NumPy takes by DLPack is read-only.
        if out.layout is torch.strided and out.is_cpu and out.dtype is not torch.bfloat16:
            out = out.numpy()
    results = on_host.call(
        call.definition, [*call.inputs, *call.attributes], out, call.unwanted, threads()
    )
    return [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in flatten(results)]


def _run_on_gpu(gpu: torch.device, call: Call, inputs: Sequence[Any], out: Any) -> list[Any]:
    who, name = call.definition.name, call.definition.output_names[0]
    target = None if out is None else _export(gpu, who, name, out)
    results = TorchGpu(gpu).run(call.with_inputs(inputs), target)
    if not any(isinstance(result, Parts) for result in results):
        return results
    pairs = zip(call.group(results), on_host.models_of(call.definition, call.inputs), strict=True)
    return flatten(
        to_torch(x, list(filter(is_torch_sparse, models))) if isinstance(x, Parts) else x
        for x, models in pairs
    )


def _readable(who: str, name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (
        readable(who, name, value.detach())
        if value.layout is torch.strided
        else resolved(value.detach())
    )


def _export(gpu: torch.device | None, who: str, name: str, value: Any) -> Any:
    """A capsule, Parts of capsules, or a number."""
    if gpu is not None and not (isinstance(value, torch.Tensor) and value.is_cuda):
        if type(value) in NUMBERS:
            return value
        if not isinstance(value, np.generic):
            raise TorchGpu(gpu).refuse(who, name, value)
        value = TorchGpu(gpu).scalar(value)
    if value.layout is torch.strided:
        if private.is_wrapper(value):
            value = readable(who, name, value.detach())
        if _counts_from_null(value):
            refuse_freed(who, name, value)
        return _to_capsule(value)
    if has_coordinates(value) and value.ndim == 2:
        value = _compressed(who, name, value)
    storage, *tensors = torch_tensors(who, name, resolved(value.detach()))
    offsets, indices, values = map(_to_capsule, tensors)
    return Parts(storage, offsets, indices, values, tuple(value.shape))


def _compressed(who: str, name: str, matrix: torch.Tensor) -> torch.Tensor:
    """PyTorch would fold an index that is out of range into another cell."""
    rows, columns = private.raw_indices(matrix)
    height, width = matrix.shape
    if ((rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)).any():
        torch_parts(who, name, matrix.cpu())  # It raises, in the CPU's words.
    return matrix.to_sparse_csr()


def gpu_of(values: Sequence[Any]) -> torch.device | None:
    return next((x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda), None)


def autocast_device(values: Sequence[Any]) -> str | None:
    """The type of the tensors' device, if autocast is on for it."""
    if not private.is_any_autocast_on():
        return None
    gpu = gpu_of(flatten(values))
    kind = gpu.type if gpu else "cpu"
    return kind if torch.is_autocast_enabled(kind) else None


def _to_capsule(tensor: torch.Tensor) -> Any:
    tensor = resolved(tensor)
    return private.to_capsule(tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor)
