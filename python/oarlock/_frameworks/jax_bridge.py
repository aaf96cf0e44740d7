"""JAX: one primitive for every operator, with its gradient and its rule for vmap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import batching, mlir
from numpy.typing import NDArray

from oarlock import _core
from oarlock._any_arrays import evaluate
from oarlock._arrays import as_array
from oarlock._definitions import find
from oarlock._frameworks import jax_ffi
from oarlock._frameworks.batching import Mapper, map_call
from oarlock._frameworks.calls import Call, read_constant
from oarlock._frameworks.gradients import Derivative
from oarlock._frameworks.jax_programs import run_compiled
from oarlock._frameworks.outlines import Outline, check_outline, output_outlines, without_numbers
from oarlock._sparse import is_sparse


def call(key: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    definition = find(key)

    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, jax.Array):
            check_outline(who, name, _outline_of(value))
            return value
        if hasattr(value, "todense"):
            raise TypeError(f"{who}: {name} is a {type(value).__name__}, but must be a dense array")
        # A copy, as JAX may share NumPy's memory, and read it as late as the backward pass.
        return jnp.asarray(_narrowed(who, name, read_constant(who, name, value, "jax")).copy())

    read = Call.read(definition, arguments, read_array)
    read.require_one_device(_device_of)
    return read.group(_apply(_without_numbers(read) if definition.broadcasts else read))


def combine(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if out is None and not any(map(is_sparse, operands)):
        return call(key, operands)
    if any(isinstance(x, jax.core.Tracer) for x in (*operands, out)):
        cause = "out must be None" if out is not None else "the operands must be dense"
        raise TypeError(
            f"{key}: under jit, grad or vmap {cause}, as JAX's arrays never change, "
            "and a sparse result's size depends on the data"
        )
    if isinstance(out, jax.Array):
        raise TypeError(f"{key}: out is JAX's, which never changes, but must be writable")
    pairs = zip(("a", "b", "grad"), operands, strict=False)
    views = [as_array(key, name, x) if isinstance(x, jax.Array) else x for name, x in pairs]
    results = evaluate(key, views, out)
    # Each gradient is of its operand's kind, and a lone result is JAX's if it is dense.
    owners = operands if len(results) > 1 else [x for x in operands if isinstance(x, jax.Array)]
    return tuple(
        jax.device_put(_narrowed(key, "the result", x), owner.device if owner.committed else None)
        if out is None and isinstance(owner, jax.Array) and not is_sparse(x)
        else x
        for x, owner in zip(results, owners or [None], strict=False)
    )


def _without_numbers(call: Call) -> Call:
    """A transformation passes a number as a weakly typed array, which must promote as it did."""

    def is_number(x: Any) -> bool:
        return isinstance(x, jax.Array) and x.ndim == 0 and jax.typeof(x).weak_type

    numbers = call.map(lambda x: x.dtype.type(1).item() if is_number(x) else x)
    typed = without_numbers(numbers, _outline_of, functools.partial(_number, str(call)))
    pairs = zip(call.arrays(), typed.arrays(), strict=True)
    return call.with_arrays(x.astype(y.dtype) if is_number(x) else y for x, y in pairs)


def _number(who: str, number: Any, dtype: str) -> Any:
    # Too large for int32, it may still fit uint32, and the arithmetic is in int64 either way.
    if dtype == "int64" and _held_as(dtype).name != dtype and number >= 2**31:
        dtype = "uint64"
    # Beside float32 a larger number is infinite, as it is in the kernels.
    with np.errstate(over="ignore"):
        return jnp.asarray(_narrowed(who, "a number", np.asarray(number, dtype)))


def _outline_of(array: Any) -> Outline:
    return Outline(array.dtype.name, tuple(array.shape))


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
    return list(_differentiable(Derivative(call), *_varying_like(arrays, arrays)))


def _varying_like(arrays: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    """Under shard_map, an array's type names the devices' axes along which it differs."""
    axes = frozenset().union(*(jax.typeof(model).mat.varying for model in models))
    lacking = [tuple(axes - jax.typeof(array).mat.varying) for array in arrays]
    pairs = zip(arrays, lacking, strict=True)
    return [jax.lax.pcast(x, own, to="varying") if own else x for x, own in pairs]


class _Capsule:
    """JAX and NumPy take a capsule only from an object that offers it."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def _run(*arrays: Any, call: Call) -> list[Any]:
    """Eagerly, so that errors come at once and in their own types."""
    arrays = tuple(map(jnp.asarray, arrays))
    for name, array in zip(call.names(), arrays, strict=True):
        if len(array.devices()) > 1:
            raise _core.DeviceError(f"{call}: {name} is on several devices, which takes jit")
    if any(map(_is_on_gpu, arrays)):
        return run_compiled(_primitive.bind, call, arrays)
    inputs = call.with_arrays(array.__dlpack__() for array in arrays).inputs
    capsules = _core.exchange(call.definition.operator, (*inputs, *call.attributes), None)
    if capsules is None:
        raise TypeError(f"{call}: an array's type or rank is none that it can take")
    outputs = [_import_result(str(call), capsule) for capsule in capsules]
    device = next((array.device for array in arrays if array.committed), None)
    if device is None and jax.device_count() > 1:
        # DLPack's arrays are committed to their device, and would clash with others' there.
        return [jax.device_put(np.asarray(x), may_alias=True) for x in outputs]
    return [x if device in (None, x.device) else jax.device_put(x, device) for x in outputs]


def _import_result(who: str, capsule: Any) -> Any:
    dtype = _core.locate(capsule)[1]
    if _held_as(dtype).name == dtype:
        return jax.dlpack.from_dlpack(_Capsule(capsule))
    return jax.dlpack.from_dlpack(_narrowed(who, "the result", np.from_dlpack(_Capsule(capsule))))


def _is_on_gpu(array: Any) -> bool:
    return bool(array.device.platform != "cpu")


def _abstract_outputs(*avals: Any, call: Call) -> list[Any]:
    outputs = output_outlines(call.with_arrays(map(_outline_of, avals)))
    if any(output.is_open for output in outputs):
        raise TypeError(
            f"{call}: an output's size depends on the data, but jit needs it beforehand; "
            "call it outside jit"
        )
    return [jax.core.ShapedArray(output.shape, _held_as(output.dtype)) for output in outputs]


def _lower(platform: str, context: Any, *operands: Any, call: Call) -> Any:
    outlined = call.with_arrays(map(_outline_of, context.avals_in))
    return jax_ffi.lower(platform, context, outlined, *operands)


class _Parameter(Call):
    """It poses as a function, since JAX's caches keep any other parameter, and so its pattern."""

    def __call__(self) -> None:
        pass


def _bind(call: Call) -> Sequence[Any]:
    outline = _Parameter(call.definition, call.map(lambda _: 0).inputs, call.attributes)
    outputs: Sequence[Any] = _primitive.bind(*call.arrays(), call=outline)
    return outputs


def _map(arrays: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    mapped = [axis is not None for axis in axes]
    moved = [
        x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(arrays, axes, strict=True)
    ]
    outputs = map_call(call.with_arrays(moved), mapped, moved[mapped.index(True)].shape[0], _JAX)
    return outputs, [0] * len(outputs)


_JAX = Mapper(
    apply=_bind,
    outline_of=_outline_of,
    guess=int,
    broadcast_to=jnp.broadcast_to,
    empty=lambda shape, dtype: jnp.empty(shape, _held_as(dtype)),
    loop=jax.lax.map,
)

_primitive = jax.extend.core.Primitive("oarlock")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract_outputs)
for _platform in jax_ffi.PLATFORMS:
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
batching.primitive_batchers[_primitive] = _map


def _forward(derivative: Derivative, *primals: Any) -> tuple[Any, Any]:
    arrays = [primal.value for primal in primals]
    outputs = _differentiable(derivative, *arrays)
    # Only a structure passes through as it is, where a boolean would become an array.
    wanted = [() if primal.perturbed else None for primal in primals]
    return outputs, (derivative.to_save(arrays, outputs), wanted)


def _backward(derivative: Derivative, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    saved, wanted = residuals
    # JAX's complex gradients are the conjugates of PyTorch's, which the kernels follow.
    gradients = derivative.gradients(
        saved,
        [None if _is_absent(x) else x.conj() for x in cotangents],
        [each is not None for each in wanted],
        lambda place: jnp.zeros(cotangents[place].shape, cotangents[place].dtype),
        _apply,
    )
    return tuple(None if gradient is None else gradient.conj() for gradient in gradients)


def _is_absent(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero) or cotangent.dtype == jax.dtypes.float0


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(derivative: Derivative, *arrays: Any) -> list[Any]:
    return _varying_like(_bind(derivative.call.with_arrays(arrays)), arrays)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
