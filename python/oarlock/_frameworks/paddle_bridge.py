"""Paddle, in its dynamic mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.utils.dlpack import from_dlpack, to_dlpack

from oarlock import _core
from oarlock._arrays.dense import refuse_static
from oarlock._calls import on_host
from oarlock._calls.definitions import Definition
from oarlock._frameworks.calls import Call, read_constant
from oarlock._frameworks.gpus import Gpu
from oarlock._frameworks.outlines import check_outline, without_numbers
from oarlock._frameworks.paddle_graph import needs_gradient, record
from oarlock._libraries.paddle_tracing import dynamic


@dynamic
def call(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    if out is not None:
        raise TypeError(
            f"{definition.name}: {definition.output_names[0]} is given, but must be None, "
            "as Paddle's tensors are only read"
        )
    if on_host.is_eager(definition, arguments, out):
        for name, value in zip(definition.names, arguments, strict=True):
            _refuse_variables(definition.name, name, value, "beside a sparse operand")
        constants = [x.detach() if paddle.is_tensor(x) else x for x in arguments]
        return on_host.call(definition, constants, out, unwanted)
    place = next((x.place for x in arguments if isinstance(x, paddle.Tensor)), None)

    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, np.generic) and place is not None and place.is_gpu_place():
            return PaddleGpu(place).scalar(value)
        if not isinstance(value, paddle.Tensor):
            _refuse_variables(who, name, value, "in a list")
            value = _constant(read_constant(who, name, value, "paddle"))
        if not value.is_dense():
            raise TypeError(f"{who}: {name} is sparse, but a tensor of Paddle's must be dense")
        check_outline(who, name, value)
        return value

    read = Call.read(definition, arguments, unwanted, read_array)
    read.require_one_device(lambda x: str(x.place) if isinstance(x, paddle.Tensor) else None)
    read = without_numbers(read, lambda x, dtype: paddle.to_tensor(x, dtype, place))
    return read.group(_apply(read))


def _refuse_variables(who: str, name: str, value: Any, where: str) -> None:
    """NumPy reads a list of Paddle's tensors without a word about their gradients."""
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_variables(who, name, item, where)
    refuse_static(who, name, value)
    if not isinstance(value, paddle.Tensor):
        return
    if needs_gradient(value):
        raise TypeError(f"{who}: {name} needs a gradient, but a tensor {where} gets none")
    # NumPy would take its bits for integers.
    if value.dtype == paddle.bfloat16:
        raise TypeError(f"{who}: {name} is bfloat16, but a tensor {where} must be of another type")


def _constant(array: Any) -> paddle.Tensor:
    """A copy, so that the backward pass sees it as it is now."""
    # `to_tensor` takes uint16 for bfloat16, and refuses the wider ones.
    if array.dtype.kind == "u":
        return from_dlpack(array.copy())
    is_bfloat16 = array.dtype.name == "bfloat16"
    return paddle.to_tensor(array.view(np.uint16) if is_bfloat16 else array, place="cpu")


def _apply(call: Call) -> Sequence[paddle.Tensor]:
    outputs = _run(call)
    return record(call, outputs, _apply) if any(map(needs_gradient, call.arrays())) else outputs


def _run(call: Call) -> list[paddle.Tensor]:
    place, exported = call.arrays()[0].place, call.map(to_dlpack)
    if place.is_gpu_place():
        return PaddleGpu(place).run(exported)
    return list(map(from_dlpack, exported.run(None, _core.AS_CAPSULES)))


class PaddleGpu(Gpu):
    def __init__(self, place: Any) -> None:
        self._name = f"gpu:{place.gpu_device_id()}"
        stream = paddle.device.current_stream(self._name).stream_base.raw_stream
        super().__init__(f"cuda:{place.gpu_device_id()}", stream)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> paddle.Tensor:
        return paddle.empty(shape, dtype, device=self._name)

    def scalar(self, value: Any) -> paddle.Tensor:
        return paddle.full([], value.item(), value.dtype.name, device=self._name)
