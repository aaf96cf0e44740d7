"""Arrays on their way in and out."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import _core
from oarlock._libraries.loaded import is_dense_tensor

# Ordinary and pinned memory.
_DLPACK_HOST_DEVICES = (1, 3, 11)


def as_array(who: str, name: str, value: Any) -> NDArray[Any]:
    """A NumPy view of `value`. Only lists, and misaligned or byte-swapped data, are copied."""
    array: NDArray[Any] = value if type(value) is np.ndarray else _read(who, name, value, _view)
    dtype = array.dtype
    # NumPy knows bfloat16 only through another package, such as ml_dtypes.
    if (dtype.kind not in "biufc" and dtype.name != "bfloat16") or dtype.char in "gG":
        came = dtype if isinstance(value, np.ndarray) else f"a {type(value).__name__} of {dtype}"
        raise TypeError(f"{who}: {name} is {came}, but must be an array of numbers up to 64 bits")
    if array.ndim > _core.MAX_RANK:
        raise ValueError(f"{who}: {name} has {array.ndim} dimensions, above {_core.MAX_RANK}")
    # A complex field of records can be aligned, and yet not a whole number of items from the next.
    in_step = dtype.kind != "c" or not any(stride % dtype.itemsize for stride in array.strides)
    if dtype.isnative and array.flags.aligned and in_step:
        return array
    return array.astype(dtype.newbyteorder("="))


def as_operand(who: str, name: str, value: Any) -> Any:
    """As `as_array`, except that an array on a plug-in's device stays there."""
    return value if type(value) is _core.Array else as_array(who, name, value)


def as_array_or_capsule(who: str, name: str, value: Any) -> Any:
    """As `as_array`, except that another library's bfloat16, which NumPy refuses, stays DLPack."""
    is_bfloat16 = str(getattr(value, "dtype", "")).lower().endswith("bfloat16")
    if not is_bfloat16 or not _exchanges(value):
        return as_array(who, name, value)
    return _read(who, name, value, capsule_of)


def capsule_of(array: Any, **options: Any) -> Any:
    """With a version if its library knows them, asked for as DLPack prescribes."""
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        return array.__dlpack__(**options)


def as_indices(who: str, name: str, value: Any) -> NDArray[Any]:
    """As `as_array`, except that an empty list, which NumPy takes for floats, holds integers."""
    array = as_array(who, name, value)
    is_untyped = array.size == 0 and array.dtype.kind not in "iu"
    return np.empty(array.shape, np.int64) if is_untyped else array


def without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    """A view of size 1 along each dimension that `array` only broadcasts."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def like(model: Any, result: NDArray[Any]) -> Any:
    """`result` in the array type of the library that `model` comes from, without a copy."""
    if isinstance(model, np.ndarray | _core.Array):
        return result
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(result)
    for base in type(model).__mro__:
        library = sys.modules.get(base.__module__.partition(".")[0])
        if library is not None and hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)
    return result


def _plain(who: str, name: str, value: Any) -> Any:
    """NumPy would drop a mask, a tangent or a trace, also from the items of a list."""
    if isinstance(value, list | tuple):
        holds_numbers = not value or np.isscalar(value[0])  # It may be long.
        return value if holds_numbers else [_plain(who, name, item) for item in value]
    if np.ma.is_masked(value):
        raise TypeError(f"{who}: {name} has masked entries, but must be a plain array")
    if not is_dense_tensor(value):
        return value
    from oarlock._libraries import torch_values

    return torch_values.readable(who, name, value)


def _view(value: Any) -> NDArray[Any]:
    array = np.from_dlpack(value)
    # NumPy allocates where it is given a null pointer.
    if array.flags.owndata and array.size:
        raise BufferError("it has no memory of its own")
    return array


def refuse_static(who: str, name: str, value: Any) -> None:
    if type(value).__name__ == "Value" and type(value).__module__.startswith("paddle"):
        raise TypeError(
            f"{who}: {name} is of a static graph, but must be a dynamic one's tensor: Oarlock "
            "cannot be in a static program, paddle.jit.save or to_static(full_graph=True)"
        )


def _exchanges(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _read(who: str, name: str, value: Any, exchange: Callable[[Any], Any]) -> Any:
    refuse_static(who, name, value)
    exchanges = _exchanges(value)
    # Paddle marks integers that were cast from a trainable tensor as trainable too.
    if hasattr(value, "stop_gradient") and not (value.is_floating_point() or value.is_complex()):
        value = value.detach()
    if exchanges and type(value).__name__.endswith("Tracer"):
        raise TypeError(f"{who}: {name} is traced, but its values must be known: make it outside")
    value = _plain(who, name, value)
    if exchanges and not _is_on_host(value):
        raise _core.DeviceError(
            f"{who}: {name} is on {getattr(value, 'device', 'a device')}, but must be on the CPU"
        )
    try:
        return exchange(value) if exchanges else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        came = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{who}: {name} ({came}) cannot be read as an array: {error}") from error


def _is_on_host(value: Any) -> bool:
    try:
        return value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    except ValueError:  # A device that DLPack has no number for.
        return False
