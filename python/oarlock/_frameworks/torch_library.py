"""Each definition as one of PyTorch's custom operators, torch.ops.oarlock.<key>."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock._definitions import Definition
from oarlock._frameworks.batching import Mapper, map_call
from oarlock._frameworks.calls import Call, Claim
from oarlock._frameworks.gradients import Derivative
from oarlock._frameworks.outlines import Outline, output_outlines
from oarlock._frameworks.torch_kernels import (
    PLAIN_TYPES,
    autocast_device,
    has_memory,
    is_transformed,
    is_unobserved,
    run_kernel,
)
from oarlock._frameworks.torch_schema import (
    as_returned,
    as_sequence,
    from_schema,
    schema,
    to_schema,
)

# The contract's checks get this for a size that depends on data.
_UNKNOWN_SIZE = 1024

LIBRARY = torch.library.Library("oarlock", "FRAGMENT")
_registering = threading.Lock()
_operators: dict[str, Any] = {}


def apply(call: Call) -> Sequence[torch.Tensor]:
    """Run it where autograd, and whatever else is watching, can see."""
    tensors = call.arrays()
    if is_transformed() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        outputs: Sequence[torch.Tensor] = Operator.apply(Derivative(call), *tensors)
        return outputs
    return _run(call)


def outline_of(tensor: torch.Tensor) -> Outline:
    return Outline(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))


def guess_size(size: Any) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return _UNKNOWN_SIZE if hint is None else int(hint)


def _run(call: Call) -> Sequence[torch.Tensor]:
    if is_unobserved() and all(map(has_memory, call.arrays())):
        return run_kernel(call)
    return _dispatch(call)


def _prepare_backward(
    ctx: Any, derivative: Derivative, tensors: Sequence[Any], outputs: Sequence[Any]
) -> None:
    ctx.derivative = derivative
    ctx.outputs = [(x.shape, x.dtype, x.device) for x in outputs]
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*itertools.compress(outputs, derivative.constant_outputs()))
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        # A hook may save a copy of a token, which would not keep its pattern or weight alive.
        ctx.claims = [x for x in derivative.call.with_arrays(tensors).inputs if type(x) is Claim]
    ctx.save_for_backward(*derivative.to_save(tensors, outputs))


def _gradients(ctx: Any, grads: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    if device := autocast_device(grads):
        # It would lower the products in a second derivative's formula.
        with torch.autocast(device, enabled=False):
            return _gradients(ctx, grads, wanted)

    def zeros(place: int) -> torch.Tensor:
        shape, dtype, device = ctx.outputs[place]
        return torch.zeros(shape, dtype=dtype, device=device)

    # An embedding, say, sends a dense output a sparse gradient.
    grads = [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]
    gradients: list[Any] = ctx.derivative.gradients(ctx.saved_tensors, grads, wanted, zeros, apply)
    return gradients


class Operator(torch.autograd.Function):  # type: ignore[misc]
    """Unlike a custom operator's own autograd, this works under torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Derivative, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run(derivative.call.with_arrays(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        _prepare_backward(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            f"{ctx.derivative.call}: forward-mode derivatives are not defined, but only gradients"
        )


def operator_for(definition: Definition) -> Any:
    with _registering:
        if definition.key not in _operators:
            _register(definition)
            _operators[definition.key] = getattr(torch.ops.oarlock, definition.key).default
        return _operators[definition.key]


def _register(definition: Definition) -> None:
    def of_call(function: Callable[[Call], Any]) -> Callable[..., Any]:
        return lambda *values: as_returned(definition, function(from_schema(definition, values)))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        call = from_schema(definition, inputs)
        ctx.wanted = [tensor.requires_grad for tensor in call.arrays()]
        _prepare_backward(ctx, Derivative(call), call.arrays(), as_sequence(output))

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        gradients = _gradients(ctx, grads[0] if definition.has_lists_or_gaps else grads, ctx.wanted)
        values = to_schema(ctx.derivative.call.with_arrays(gradients))
        count = len(definition.inputs)
        # The dispatcher leaves out the last arguments, where they have their defaults.
        return (*values[:count], *[None] * (len(values) - count))[: len(ctx.needs_input_grad)]

    name = f"oarlock::{definition.key}"
    # A kernel may wait for its stream, and a replayed graph would not see a new pattern's token.
    LIBRARY.define(
        schema(definition), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
    )
    LIBRARY.impl(definition.key, of_call(run_kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(name, of_call(_fake_outputs), lib=LIBRARY)
    torch.library.register_autograd(name, backward, setup_context=setup_context, lib=LIBRARY)
    torch.library.register_vmap(name, functools.partial(_map, definition), lib=LIBRARY)


def _fake_outputs(call: Call) -> list[torch.Tensor]:
    model = next(
        x
        for value in call.inputs
        if type(value) is not Claim
        for x in as_sequence(value)
        if x is not None
    )
    outputs = []
    for dtype, shape, is_open in output_outlines(call.map(outline_of), guess_size):
        if is_open and (not shape or type(model) in PLAIN_TYPES):
            raise TypeError(f"{call}: an output's shape depends on the data, and there is none")
        if is_open:
            context = torch.library.get_ctx()
            shape = tuple(context.new_dynamic_size() if guess_size(x) < 0 else x for x in shape)
        outputs.append(model.new_empty(shape, dtype=getattr(torch, dtype)))
    return outputs


def _map(
    definition: Definition, info: Any, in_dims: Sequence[Any], *values: Any
) -> tuple[Any, int]:
    def with_axis(value: Any, axis: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(with_axis, value, axis))
        return (value, axis) if isinstance(value, torch.Tensor) else value

    paired = from_schema(definition, with_axis(values, in_dims))
    mapped = [axis is not None for _, axis in paired.arrays()]
    call = paired.map(lambda pair: pair[0] if pair[1] is None else pair[0].movedim(pair[1], 0))
    device = call.arrays()[mapped.index(True)].device

    def empty(shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

    mapper = Mapper(_dispatch, outline_of, guess_size, torch.broadcast_to, empty, _loop)
    outputs = map_call(call, mapped, info.batch_size, mapper)
    return as_returned(definition, outputs), 0


def _dispatch(call: Call) -> Sequence[torch.Tensor]:
    return as_sequence(operator_for(call.definition)(*to_schema(call)))


def _loop(run: Callable[..., Sequence[Any]], arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.stack, zip(*map(run, zip(*arrays, strict=True)), strict=True)))
