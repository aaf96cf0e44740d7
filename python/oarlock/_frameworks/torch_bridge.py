"""PyTorch: reading a call, and choosing how much of PyTorch it has to go through."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock._arrays.dense import without_repeats
from oarlock._arrays.sparse import is_sparse
from oarlock._calls.arguments import OBJECTS, read_attributes
from oarlock._calls.definitions import Definition
from oarlock._calls.on_host import is_eager
from oarlock._frameworks.calls import Call, Claim, flatten, map_value, read_constant
from oarlock._frameworks.outlines import check_outline, without_numbers
from oarlock._frameworks.torch_kernels import (
    autocast_device,
    gpu_of,
    is_unobserved,
    run_kernel,
    try_directly,
)
from oarlock._frameworks.torch_library import apply, guess_size
from oarlock._frameworks.torch_tokens import exported_token
from oarlock._libraries.loaded import has_tangent
from oarlock._libraries.torch_private import (
    is_exporting,
    is_functorch_wrapper,
    is_tracing,
    is_transformed,
)
from oarlock._libraries.untraced import untraced
from oarlock._prepared.tickets import Ticket

_SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_CAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDER = {"float32": "float64", "complex64": "complex128"}


def call(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    if is_eager(definition, arguments, out):
        return call_eagerly(definition, arguments, out, unwanted)
    casts = autocast_device(arguments)
    is_plain = not casts and not unwanted and is_unobserved()
    return (is_plain and try_directly(definition, arguments)) or _apply(
        _read(definition, arguments, unwanted), casts
    )


@untraced
def call_eagerly(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    """With `out` or a sparse operand, which PyTorch neither compiles nor transforms."""
    who, out_name = definition.name, definition.output_names[0]
    if is_tracing():
        raise NotImplementedError(
            f"{who}: the call is being traced, but with {out_name} or a sparse operand "
            "it must be eager"
        )
    count, casts = len(definition.inputs), autocast_device(arguments)
    given = Call(definition, arguments[:count], arguments[count:], unwanted)
    named = [*zip(given.names(), given.arrays(), strict=True), (out_name, out)]
    tensors = [(name, x) for name, x in named if isinstance(x, torch.Tensor)]
    for name, tensor in tensors if is_transformed() else ():
        if is_functorch_wrapper(tensor) or has_tangent(tensor):
            raise NotImplementedError(
                f"{who}: {name} is under torch.func or forward-mode derivatives, "
                f"but those take only dense operands, and no {out_name}"
            )
    variable = next((name for name, x in tensors if x.requires_grad), None)
    if variable is None or not torch.is_grad_enabled():
        given.attributes = read_attributes(definition, arguments)
        results = run_kernel(_autocast(given, None, casts) if casts else given, out)
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
        return given.group(results) if out is None else (out,)
    if out is not None:
        raise ValueError(
            f"{who}: {variable} requires grad, but with {out_name} there is no gradient"
        )
    for name, value in named:
        if is_sparse(value) and not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{who}: {name} is a {type(value).__name__}, but must be a sparse tensor of "
                f"PyTorch's, as {variable} requires grad"
            )
    return _apply(_read(definition, arguments, unwanted), casts)


def _apply(read: Call, casts: str | None) -> tuple[Any, ...]:
    packed = next((x[1].dtype for x in read.inputs if isinstance(x, Claim) and len(x) > 1), None)
    results = apply(_without_numbers(_autocast(read, packed, casts) if casts else read))
    if casts and packed:
        results = [_cast(result, torch.get_autocast_dtype(casts)) for result in results]
    return read.group(results)


def _read(definition: Definition, arguments: Sequence[Any], unwanted: tuple[str, ...]) -> Call:
    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, np.generic) and (gpu := gpu_of(arguments)):
            dtype = getattr(torch, read_constant(who, name, value, "torch").dtype.name)
            value = torch.full((), value.item(), dtype=dtype, device=gpu)
        if not isinstance(value, torch.Tensor):
            array = read_constant(who, name, value, "torch")
            value = _constant(array, is_recorded(flatten(arguments)))
        if value.is_nested or not (value.layout is torch.strided or definition.takes_sparse):
            came = "nested" if value.is_nested else value.layout
            raise TypeError(f"{who}: {name} is {came}, but must be a dense tensor")
        check_outline(who, name, value)
        return value

    read = Call.read(definition, [_pinned(value) for value in arguments], unwanted, read_array)
    read.require_one_device(lambda array: getattr(array, "device", None))
    read.inputs = [_claim(x) if isinstance(x, OBJECTS) else x for x in read.inputs]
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


def _claim(held: Any) -> Claim:
    token = exported_token(held) if is_exporting() else torch.from_numpy(held._ticket.token)
    return Claim(claim_parts(held._ticket, token))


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

    return without_numbers(call, make, guess_size)


def _autocast(call: Call, packed: torch.dtype | None, device: str) -> Call:
    """The call's type is a packed weight's, else half precision if it has kernels, else float32."""
    low = torch.get_autocast_dtype(device)
    has_low = str(low).removeprefix("torch.") in call.definition.dtypes
    dtypes = {"call": packed or (low if has_low else torch.float32), "float32": torch.float32}
    inputs = [
        map_value(functools.partial(_cast, dtype=dtypes[operand.autocast]), value)
        if operand.autocast in dtypes and not isinstance(value, Claim)
        else value
        for operand, value in zip(call.definition.inputs, call.inputs, strict=True)
    ]
    return call.with_inputs(inputs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if getattr(value, "dtype", None) in _CAST_TYPES else value
