"""CuPy, whose arrays are all on GPUs, and have no gradients."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from oarlock import _core
from oarlock._arrays.dense import capsule_of
from oarlock._arrays.parts import CSC, CSR, Parts
from oarlock._calls.definitions import Definition
from oarlock._frameworks.calls import Call
from oarlock._frameworks.gpus import Gpu

_STORAGES = {"csr": CSR, "csc": CSC}


class _CupyGpu(Gpu):
    def __init__(self, values: Sequence[Any]) -> None:
        self._place = next(_device_in(values))
        kind = "hip" if cupy.cuda.runtime.is_hip else "cuda"
        with self._place:
            super().__init__(f"{kind}:{self._place.id}", cupy.cuda.get_current_stream().ptr)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> Any:
        with self._place:
            return cupy.empty(shape, dtype)

    def scalar(self, value: Any) -> Any:
        with self._place:
            return cupy.full((), value, value.dtype)

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def export(self, who: str, name: str, value: Any) -> Any:
        if not isinstance(value, cupy.ndarray):
            raise self.refuse(who, name, value)
        # The capsule of managed memory would not tell.
        if value.device.id != self._place.id:
            raise _core.DeviceError(
                f"{who}: {name} is on GPU {value.device.id}, but the call's first array is on "
                f"{self.device}"
            )
        # The work goes on CuPy's own stream, so there is nothing to wait for.
        return capsule_of(value, stream=-1)

    def export_any(self, who: str, name: str, value: Any) -> Any:
        if not _is_sparse(value):
            return self.export(
                who, name, self.scalar(value) if isinstance(value, np.generic) else value
            )
        if value.format not in _STORAGES:
            raise TypeError(
                f"{who}: {name} is in {value.format.upper()} format, but must be CSR or CSC"
            )
        offsets, indices, values = (
            self.export(who, name, x) for x in (value.indptr, value.indices, value.data)
        )
        return Parts(_STORAGES[value.format], offsets, indices, values, value.shape)

    def wrap(self, result: Any, operands: Sequence[Any]) -> Any:
        """A matrix or an array as the first sparse operand is, and of its class if it can be."""
        if not isinstance(result, Parts):
            return result
        sparse = sys.modules["cupyx.scipy.sparse"]
        model = next(filter(_is_sparse, operands))
        is_array = isinstance(model, getattr(sparse, f"{model.format}_array", ()))
        storage = "csr" if result.storage == CSR else "csc"
        kind = getattr(sparse, f"{storage}_{'array' if is_array else 'matrix'}")
        if isinstance(model, kind):
            kind = type(model)
        with self._place:  # The constructor makes its arrays on the current GPU.
            return kind((result.values, result.indices, result.offsets), shape=result.shape)


def call(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    gpu = _CupyGpu([*arguments, out])
    read = Call.read(definition, arguments, unwanted, gpu.export_any)
    if out is None:
        return read.group(gpu.wrap(result, arguments) for result in gpu.run(read))
    export = gpu.export_any if _is_sparse(out) else gpu.export
    gpu.run(read, export(definition.name, definition.output_names[0], out))
    return (out,)


def _is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def _device_in(values: Sequence[Any]) -> Any:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _device_in(value)
        elif isinstance(value, cupy.ndarray):
            yield value.device
        elif _is_sparse(value):
            yield value.data.device
