"""Moving arrays between devices, and finding the plug-ins that bring those."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from oarlock import _core
from oarlock._arrays.dense import as_operand
from oarlock._arrays.parts import CSC
from oarlock._arrays.scalars import text
from oarlock._arrays.sparse import csr_parts, from_parts, is_sparse, sparse_parts

ENTRY_POINTS = "oarlock.devices"
# The GPU back end's devices, and the compilers that build it for them.
GPU_COMPILERS = {"cuda": "nvcc", "hip": "hipcc"}


def to_device(x: Any, device: str) -> Any:
    """`x` on a device such as "cuda", "hip:1" or "cpu". If it is there, it is not copied.

    A dense array becomes an `Array`, and comes back as NumPy's. A sparse one becomes a `Csr` or a
    `RowSparse` of `Array`s. Patterns and packed weights need no moving.

    >>> x = np.ones(2)
    >>> ol.to_device(x, "cpu") is x
    True
    """
    who = "to_device"
    target = find_device(who, device)
    if not is_sparse(x):
        array = as_operand(who, "x", x)
        if _device_of(array) != target:
            return _core.to_device(array, target)
        return x if hasattr(x, "__dlpack__") else array
    parts = sparse_parts(who, "x", x)
    if _device_of(parts.values) == target:
        return x
    if parts.storage == CSC:
        parts = csr_parts(who, "x", x)
    return from_parts(_core.to_device(parts, target), ())


def synchronize(device: str) -> None:
    """Wait for the work that is queued on a device, as timing it needs. Copies wait by themselves.

    >>> ol.synchronize("cpu")
    """
    _core.synchronize(find_device("synchronize", device))


def find_device(who: str, device: str) -> str:
    """Its full name, such as "opencl:0". An installed plug-in is loaded when first asked for."""
    name = text(who, "device", device)
    kind = name.partition(":")[0]
    if kind not in _core.backends_by_device():
        if entry := next((x for x in installed_plugins() if x.name == kind), None):
            _load_plugin(who, entry)
        elif kind in GPU_COMPILERS:
            _load_gpu_plugin(who, kind)
    return _core.find_device(name)


def installed_plugins() -> list[Any]:
    import importlib.metadata  # It is slow to import, and seldom needed.

    return list(importlib.metadata.entry_points(group=ENTRY_POINTS))


def _load_plugin(who: str, entry: Any) -> None:
    """An entry point names a library's path, or a module that loads one as it is imported."""
    try:
        target = entry.load()
        if isinstance(target, str | os.PathLike):
            _core.load_library(target)
    except Exception as error:
        raise _core.DeviceError(
            f"{who}: the plug-in for {entry.name!r}, {entry.value}, does not load: {error}"
        ) from error


def _load_gpu_plugin(who: str, kind: str) -> None:
    path = next(Path(_core.__file__).parent.glob(f"oarlock_{kind}.*"), None)
    if path is None:
        raise _core.DeviceError(
            f"{who}: this Oarlock was built without {kind} kernels; with {GPU_COMPILERS[kind]} on "
            f"PATH, install it again with OARLOCK_BUILD_GPU=ON and OARLOCK_GPU={kind}"
        )
    try:
        _core.load_library(path)
    except _core.BuildError as error:
        raise _core.DeviceError(f"{who}: the {kind} kernels do not load: {error}") from error


def _device_of(array: Any) -> str:
    return "cpu" if isinstance(array, np.ndarray) else array.device
