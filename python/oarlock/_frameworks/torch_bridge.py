"""PyTorch: reading a call, and choosing how much of PyTorch it has to go through."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock._arrays import without_repeats
from oarlock._definitions import Definition, find
from oarlock._frameworks import torch_any_arrays
from oarlock._frameworks.calls import OBJECTS, Call, Claim, flatten, map_value, read_constant
from oarlock._frameworks.outlines import check_outline, without_numbers
from oarlock._frameworks.torch_kernels import (
    autocast_device,
    gpu_of,
    is_transformed,
    is_unobserved,
    try_directly,
)
from oarlock._frameworks.torch_library import apply, guess_size, outline_of
from oarlock._sparse import is_sparse
from oarlock._tickets import Ticket

_SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDER = {"float32": "float64", "complex64": "complex128"}


def call(key: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    definition = find(key)
    casts = autocast_device(arguments)
    if not casts and is_unobserved() and (outputs := try_directly(definition, arguments)):
        return outputs
    read = _read(definition, arguments)
    packed = next((x[1].dtype for x in read.inputs if isinstance(x, Claim) and len(x) > 1), None)
    results = apply(_without_numbers(_autocast(read, packed, casts) if casts else read))
    if casts and packed:
        results = [_cast(result, torch.get_autocast_dtype(casts)) for result in results]
    return read.group(results)


def combine(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if out is None and not any(map(is_sparse, operands)):
        return call(key, operands)
    return torch_any_arrays.combine(key, operands, out)


def _read(definition: Definition, arguments: Sequence[Any]) -> Call:
    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, np.generic) and (gpu := gpu_of(arguments)):
            dtype = getattr(torch, read_constant(who, name, value, "torch").dtype.name)
            value = torch.full((), value.item(), dtype=dtype, device=gpu)
        if not isinstance(value, torch.Tensor):
            array = read_constant(who, name, value, "torch")
            value = _constant(array, is_recorded(flatten(arguments)))
        if value.layout is not torch.strided or value.is_nested:
            came = "nested" if value.is_nested else value.layout
            raise TypeError(f"{who}: {name} is {came}, but must be a dense tensor")
        check_outline(who, name, outline_of(value))
        return value

    read = Call.read(definition, [_pinned(value) for value in arguments], read_array)
    read.require_one_device(lambda array: getattr(array, "device", None))
    read.inputs = [_claim(x._ticket) if isinstance(x, OBJECTS) else x for x in read.inputs]
    return read


def is_recorded(values: Sequence[Any]) -> bool:
    """Under `vmap`, a tensor does not tell whether it requires grad."""
    return torch.is_grad_enabled() and (
        is_transformed() or any(getattr(x, "requires_grad", False) for x in values)
    )


def _constant(array: NDArray[Any], is_saved: bool) -> torch.Tensor:
    """PyTorch has neither read-only tensors nor negative strides, and cannot see NumPy's writes."""
    shape = array.shape
    if is_saved or not array.flags.writeable or min(array.strides, default=0) < 0:
        array = without_repeats(array).copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).expand(shape)
    return torch.from_numpy(array).expand(shape)


def _claim(ticket: Ticket) -> Claim:
    return Claim(claim_parts(ticket, torch.from_numpy(ticket.token)))


def claim_parts(ticket: Ticket, token: torch.Tensor) -> list[torch.Tensor]:
    if ticket.dtype is None:
        return [token]
    dtype = getattr(torch, ticket.dtype)
    return [token, torch.empty((0, *ticket.shape), dtype=dtype, device="cpu")]


def _pinned(value: Any) -> Any:
    """A compiled program is specialised to the value of a number that it passes."""
    if type(value) in _SYMBOLS:
        return _SYMBOLS[type(value)](value)
    is_list = isinstance(value, list | tuple) and not isinstance(value, Claim)
    return [_pinned(item) for item in value] if is_list else value


def _without_numbers(call: Call) -> Call:
    def make(number: Any, dtype: str) -> torch.Tensor:
        model = next(x for x in call.inputs if isinstance(x, torch.Tensor))
        # PyTorch would refuse a number too large for float32, where the kernels make it infinite.
        wide = _WIDER.get(dtype, dtype)
        tensor = torch.full((), number, dtype=getattr(torch, wide), device=model.device)
        return tensor.to(getattr(torch, dtype))

    return without_numbers(call, outline_of, make, guess_size)


def _autocast(call: Call, packed: torch.dtype | None, device: str) -> Call:
    """To a packed weight's type, else to half precision if there are kernels, else to float32."""
    low = torch.get_autocast_dtype(device)
    has_low = str(low).removeprefix("torch.") in call.definition.dtypes
    cast = functools.partial(_cast, dtype=packed or (low if has_low else torch.float32))
    inputs = [
        value if operand.role == "other" or isinstance(value, Claim) else map_value(cast, value)
        for operand, value in zip(call.definition.inputs, call.inputs, strict=True)
    ]
    return Call(call.definition, inputs, call.attributes)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if getattr(value, "dtype", None) in _CAST_TYPES else value
