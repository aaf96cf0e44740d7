"""JAX: one primitive for every operator, with its rule for vmap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir
from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_array, capsule_of
from oarlock._calls import on_host
from oarlock._calls.definitions import Definition
from oarlock._frameworks import jax_ffi
from oarlock._frameworks.batching import Mapper, map_call
from oarlock._frameworks.calls import Call, read_constant
from oarlock._frameworks.jax_derivatives import Primitive, differentiable
from oarlock._frameworks.jax_programs import run_compiled
from oarlock._frameworks.outlines import (
    check_outline,
    outline_of,
    output_outlines,
    trace,
    without_numbers,
)


def call(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    if on_host.is_eager(definition, arguments, out):
        return _on_host(definition, arguments, out, unwanted)

    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, jax.Array):
            check_outline(who, name, value)
            return value
        if hasattr(value, "todense"):
            raise TypeError(f"{who}: {name} is a {type(value).__name__}, but must be a dense array")
        # A copy, as JAX may share NumPy's memory, and read it as late as the backward pass.
        return jnp.asarray(_narrowed(who, name, read_constant(who, name, value, "jax")).copy())

    read = Call.read(definition, arguments, unwanted, read_array)
    read.require_one_device(_device_of)
    return read.group(_apply(_without_numbers(read) if definition.takes_numbers else read))


def _on_host(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    who, out_name = definition.name, definition.output_names[0]
    if any(isinstance(x, jax.core.Tracer) for x in (*arguments, out)):
        cause = f"{out_name} must be None" if out is not None else "the operands must be dense"
        raise TypeError(
            f"{who}: under jit, grad or vmap {cause}, as JAX's arrays never change, "
            "and a sparse result's size depends on the data"
        )
    if isinstance(out, jax.Array):
        raise TypeError(f"{who}: {out_name} is JAX's, which never changes, but must be writable")

    def adopt(result: Any, models: Sequence[Any]) -> Any:
        owner = next((x for x in models if isinstance(x, jax.Array)), None)
        if out is not None or owner is None or not isinstance(result, np.ndarray):
            return result
        device = owner.device if owner.committed else None
        return jax.device_put(_narrowed(who, "the result", result), device)

    pairs = zip(definition.names, arguments, strict=True)
    views = [as_array(who, name, x) if isinstance(x, jax.Array) else x for name, x in pairs]
    results = on_host.call(definition, views, out, unwanted)
    return tuple(map(adopt, results, on_host.models_of(definition, arguments)))


def _without_numbers(call: Call) -> Call:
    """A transformation passes a number as a weakly typed array, which must promote as it did."""

    def is_number(x: Any) -> bool:
        return isinstance(x, jax.Array) and x.ndim == 0 and jax.typeof(x).weak_type

    pairs = zip(call.definition.inputs, call.inputs, strict=True)
    numbers = call.with_inputs(
        [
            x.dtype.type(1).item() if operand.may_be_number and is_number(x) else x
            for operand, x in pairs
        ]
    )
    typed = without_numbers(numbers, functools.partial(_number, str(call)))
    arrays = zip(call.arrays(), typed.arrays(), strict=True)
    return call.with_arrays(x.astype(y.dtype) if is_number(x) else y for x, y in arrays)


def _number(who: str, number: Any, dtype: str) -> Any:
    # Too large for int32, it may still fit uint32, and the arithmetic is in int64 either way.
    if dtype == "int64" and _held_as(dtype).name != dtype and number >= 2**31:
        dtype = "uint64"
    # Beside float32 a larger number is infinite, as it is in the kernels.
    with np.errstate(over="ignore"):
        return jnp.asarray(_narrowed(who, "a number", np.asarray(number, dtype)))


def _held_as(dtype: str) -> Any:
    """Unless it is told otherwise, JAX holds 64-bit types in 32."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))


def _narrowed(who: str, name: str, array: NDArray[Any]) -> NDArray[Any]:
    """In the type that JAX holds it in. Its own conversion would wrap or overflow silently."""
    held = _held_as(array.dtype.name).name
    return array if held == array.dtype.name else _core.narrow(who, name, array, held)


def _device_of(array: Any) -> Any:
    is_placed = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return (
        " and ".join(sorted(map(str, array.devices()))) if is_placed and array.committed else None
    )


def _apply(call: Call) -> Sequence[Any]:
    arrays = call.arrays()
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return _run(*arrays, call=call)
    return differentiable(
        _as_parameter(call), _bind_varying, _apply, *_varying_like(arrays, arrays)
    )


def _varying_like(arrays: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    """Under shard_map, an array's type names the devices' axes along which it differs."""
    axes = frozenset().union(*(jax.typeof(model).mat.varying for model in models))
    lacking = [tuple(axes - jax.typeof(array).mat.varying) for array in arrays]
    pairs = zip(arrays, lacking, strict=True)
    return [jax.lax.pcast(x, own, to="varying") if own else x for x, own in pairs]


def _run(*arrays: Any, call: Call) -> list[Any]:
    """Eagerly, so that errors come at once and in their own types."""
    arrays = tuple(map(jnp.asarray, arrays))
    for name, array in zip(call.names(), arrays, strict=True):
        if len(array.devices()) > 1:
            raise _core.DeviceError(f"{call}: {name} is on several devices, which takes jit")
    if any(map(_is_on_gpu, arrays)):
        return run_compiled(_primitive.bind, call, arrays)
    results = call.with_arrays(map(capsule_of, arrays)).run(None, _core.AS_ARRAYS)
    outputs = [_import_result(str(call), result) for result in results]
    device = next((array.device for array in arrays if array.committed), None)
    if device is None and jax.device_count() > 1:
        # DLPack's arrays are committed to their device, and would clash with others' there.
        return [jax.device_put(np.asarray(x), may_alias=True) for x in outputs]
    return [x if device in (None, x.device) else jax.device_put(x, device) for x in outputs]


def _import_result(who: str, result: _core.Array) -> Any:
    dtype = _core.locate(result)[1]
    is_held = _held_as(dtype).name == dtype
    return jax.dlpack.from_dlpack(
        result if is_held else _narrowed(who, "the result", np.from_dlpack(result))
    )


def _is_on_gpu(array: Any) -> bool:
    return bool(array.device.platform != "cpu")


def _abstract_outputs(*avals: Any, call: Call) -> list[Any]:
    if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        raise TypeError(f"{call}: an array has a symbolic size, but jax.export must fix them all")
    outputs = output_outlines(trace(call.with_arrays(map(outline_of, avals))))
    if any(output.is_open for output in outputs):
        raise TypeError(
            f"{call}: an output's size depends on the data, but jit needs it beforehand; "
            "call it outside jit"
        )
    return [jax.core.ShapedArray(output.shape, _held_as(output.dtype)) for output in outputs]


def _lower(platform: str, context: Any, *operands: Any, call: Call) -> Any:
    outlined = call.with_arrays(map(outline_of, context.avals_in))
    return jax_ffi.lower(platform, context, outlined, *operands)


class _Parameter(Call):
    """It poses as a function, since JAX's caches keep any other parameter, and so its pattern."""

    def __call__(self) -> None:
        pass


def _as_parameter(call: Call) -> Call:
    return _Parameter(call.definition, call.map(lambda _: 0).inputs, call.attributes, call.unwanted)


def _bind(call: Call) -> Sequence[Any]:
    outputs: Sequence[Any] = _primitive.bind(*call.arrays(), call=_as_parameter(call))
    return outputs


def _bind_varying(call: Call) -> list[Any]:
    return _varying_like(_bind(call), call.arrays())


def _map(arrays: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    mapped = [axis is not None for axis in axes]
    moved = [
        x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(arrays, axes, strict=True)
    ]
    outputs = map_call(call.with_arrays(moved), mapped, moved[mapped.index(True)].shape[0], _JAX)
    return outputs, [0] * len(outputs)


_JAX = Mapper(_bind, trace, lambda shape, dtype: jnp.empty(shape, _held_as(dtype)), jax.lax.map)

_primitive = Primitive("oarlock")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract_outputs)
for _platform in jax_ffi.PLATFORMS:
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
batching.primitive_batchers[_primitive] = _map
