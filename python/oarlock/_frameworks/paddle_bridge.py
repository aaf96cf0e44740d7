"""Paddle, in its dynamic mode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.jit.marker import force_dynamic
from paddle.utils.dlpack import from_dlpack, to_dlpack

from oarlock import _core
from oarlock._any_arrays import evaluate
from oarlock._definitions import find
from oarlock._frameworks.calls import Call, read_constant
from oarlock._frameworks.gpus import Gpu
from oarlock._frameworks.gradients import Derivative
from oarlock._frameworks.outlines import Outline, check_outline, without_numbers
from oarlock._sparse import is_sparse


@force_dynamic  # type: ignore[untyped-decorator]
def call(key: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    definition = find(key)
    place = next((x.place for x in arguments if isinstance(x, paddle.Tensor)), None)

    def read_array(who: str, name: str, value: Any) -> Any:
        if isinstance(value, np.generic) and place is not None and place.is_gpu_place():
            return PaddleGpu(place).scalar(value)
        _refuse_all_but_dense(who, name, value)
        if not isinstance(value, paddle.Tensor):
            _refuse_variables(who, name, value, "in a list")
            value = _constant(read_constant(who, name, value, "paddle"))
        check_outline(who, name, _outline_of(value))
        return value

    read = Call.read(definition, arguments, read_array)
    read.require_one_device(lambda x: str(x.place) if isinstance(x, paddle.Tensor) else None)
    read = without_numbers(read, _outline_of, lambda x, dtype: paddle.to_tensor(x, dtype, place))
    return read.group(_apply(read))


@force_dynamic  # type: ignore[untyped-decorator]
def combine(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if out is not None:
        raise TypeError(f"{key}: out is given, but must be None, as Paddle's tensors are only read")
    if not any(map(is_sparse, operands)):
        outputs: tuple[Any, ...] = call(key, operands)
        return outputs
    for name, value in zip(("a", "b", "grad"), operands, strict=False):
        _refuse_variables(key, name, value, "beside a sparse operand")
    return evaluate(key, [x.detach() if paddle.is_tensor(x) else x for x in operands], None)


def _refuse_variables(who: str, name: str, value: Any, where: str) -> None:
    """NumPy reads a list of Paddle's tensors without a word about their gradients."""
    for item in value if isinstance(value, list | tuple) else ():
        _refuse_variables(who, name, item, where)
    if isinstance(value, paddle.Tensor) and not value.stop_gradient and paddle.is_grad_enabled():
        raise TypeError(f"{who}: {name} needs a gradient, but a tensor {where} gets none")


def _constant(array: Any) -> paddle.Tensor:
    # `to_tensor` takes uint16 for bfloat16, and refuses the wider ones.
    is_unsigned = array.dtype.kind == "u"
    return from_dlpack(array.copy()) if is_unsigned else paddle.to_tensor(array, place="cpu")


def _refuse_all_but_dense(who: str, name: str, value: Any) -> None:
    if isinstance(value, paddle.pir.Value):
        raise TypeError(f"{who}: {name} is of a static graph, but must be a dynamic one's tensor")
    if isinstance(value, paddle.Tensor) and not value.is_dense():
        raise TypeError(f"{who}: {name} is sparse, but a tensor of Paddle's must be dense")


def _outline_of(tensor: paddle.Tensor) -> Outline:
    return Outline(str(tensor.dtype).removeprefix("paddle."), tuple(tensor.shape))


def _apply(call: Call) -> Sequence[paddle.Tensor]:
    outputs = _run(call)
    is_constant = not paddle.is_grad_enabled() or all(x.stop_gradient for x in call.arrays())
    return outputs if is_constant else _record(call, outputs)


def _record(call: Call, outputs: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
    """The same outputs, with a place in the graph."""
    gradients: dict[int, paddle.Tensor] = {}
    links = [
        Tap.apply(x, at, gradients) for at, x in enumerate(call.arrays()) if not x.stop_gradient
    ]
    # In a function, or PyLayer would take the outputs for inputs.
    results = Operator.apply(sum(links[1:], links[0]), call, lambda: outputs, gradients)
    return results if isinstance(results, list | tuple) else [results]


def _run(call: Call) -> list[paddle.Tensor]:
    values = (*call.map(to_dlpack).inputs, *call.attributes)
    place = call.arrays()[0].place
    if place.is_gpu_place():
        outputs = PaddleGpu(place).exchange(call.definition, values)
    else:
        capsules = _core.exchange(call.definition.operator, values, None)
        outputs = None if capsules is None else list(map(from_dlpack, capsules))
    if outputs is None:
        raise TypeError(f"{call}: a tensor is misaligned, but must start on a whole element")
    return outputs


class PaddleGpu(Gpu):
    def __init__(self, place: Any) -> None:
        self._name = f"gpu:{place.gpu_device_id()}"
        stream = paddle.device.current_stream(self._name).stream_base.raw_stream
        super().__init__(f"cuda:{place.gpu_device_id()}", stream)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> paddle.Tensor:
        return paddle.empty(shape, dtype, device=self._name)

    def scalar(self, value: Any) -> paddle.Tensor:
        return paddle.full([], value.item(), value.dtype.name, device=self._name)

    def address_of(self, array: Any) -> int:
        return int(array.data_ptr())

    def reshaped(self, array: Any, shape: tuple[int, ...]) -> paddle.Tensor:
        return array.reshape(shape)


class Tap(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Hands one input the gradient that Operator left for it.

    A PyLayer of several inputs fails when `paddle.grad` asks for only some of them. So each input
    has its own, and Paddle's addition, which copes, joins them.
    """

    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, place: int, gradients: Any) -> paddle.Tensor:
        ctx.place, ctx.gradients = place, gradients
        return paddle.zeros([], "float32")

    @staticmethod
    def backward(ctx: Any, _: paddle.Tensor) -> paddle.Tensor:
        return ctx.gradients.pop(ctx.place)


class Operator(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, link: Any, call: Call, outputs: Any, gradients: Any) -> list[Any]:
        # What is saved is not what is returned, or a graph that never ran back would hold itself.
        row, results = [*call.arrays(), *outputs()], [output.detach() for output in outputs()]
        ctx.save_for_backward(*row)
        ctx.versions = [(tensor.data_ptr(), tensor.inplace_version) for tensor in row]
        ctx.wanted = [not tensor.stop_gradient for tensor in call.arrays()]
        ctx.derivative, ctx.gradients = Derivative(call), gradients
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x in results if not (x.is_floating_point() or x.is_complex()))
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> paddle.Tensor:
        derivative: Derivative = ctx.derivative
        row = ctx.saved_tensor()
        inputs, outputs = row[: len(ctx.wanted)], row[len(ctx.wanted) :]
        # For a second derivative, every input's place in the graph counts.
        needed = row if paddle.is_grad_enabled() else derivative.to_save(inputs, outputs)
        names = derivative.saved_names()
        for name, x, (address, version) in zip(names, needed, ctx.versions, strict=True):
            # A hook on saved tensors may hand back a copy, which has a count of its own.
            if x is not None and x.data_ptr() == address and x.inplace_version != version:
                raise RuntimeError(
                    f"{derivative.call}: {name} was modified in place after the forward pass, "
                    "but the gradient needs it as it was"
                )
        if paddle.is_grad_enabled():
            outputs = _record(derivative.call.with_arrays(inputs), outputs)
        gradients = derivative.gradients(
            [*inputs, *outputs],
            grads,
            ctx.wanted,
            lambda at: paddle.zeros_like(outputs[at]),
            _apply,
        )
        ctx.gradients.update(enumerate(gradients))
        return paddle.zeros([], "float32")
