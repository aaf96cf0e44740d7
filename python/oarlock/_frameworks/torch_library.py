"""Each definition as one of PyTorch's custom operators, torch.ops.oarlock.<key>."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from oarlock._definitions import Definition
from oarlock._frameworks.batching import Mapper, map_call
from oarlock._frameworks.calls import Call, Claim, flatten
from oarlock._frameworks.gradients import Derivative
from oarlock._frameworks.outlines import Outline, output_outlines
from oarlock._frameworks.torch_flops import register_flops
from oarlock._frameworks.torch_guards import refuse_unless_zero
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
from oarlock._torch_values import has_tangent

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


def _gradients(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    if device := autocast_device(grads):
        # It would lower the products in a second derivative's formula.
        with torch.autocast(device, enabled=False):
            return _gradients(ctx, grads)

    def zeros(place: int) -> torch.Tensor:
        shape, dtype, device = ctx.outputs[place]
        return torch.zeros(shape, dtype=dtype, device=device)

    # An embedding, say, sends a dense output a sparse gradient.
    grads = [x if x is None or x.layout is torch.strided else x.to_dense() for x in grads]
    wanted, checks = ctx.needs_input_grad[1:], []
    for place, message in ctx.derivative.refusals().items():
        if grads[place] is not None and not grads[place].requires_grad:
            checks.append(refuse_unless_zero(grads[place], message))
            grads[place] = None
    gradients: list[Any] = ctx.derivative.gradients(ctx.saved_tensors, grads, wanted, zeros, apply)
    for check in checks:
        gradients = [None if x is None else x + check for x in gradients]
    return gradients


class Operator(torch.autograd.Function):  # type: ignore[misc]
    """Unlike a custom operator's own autograd, this works under torch.func."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Derivative, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run(derivative.call.with_arrays(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        derivative, *tensors = inputs
        ctx.derivative = derivative
        ctx.outputs = [(x.shape, x.dtype, x.device) for x in output]
        ctx.set_materialize_grads(False)
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            # A hook may save a copy of a token, which would not keep its pattern or weight alive.
            claims = derivative.call.with_arrays(tensors).inputs
            ctx.claims = [x for x in claims if type(x) is Claim]
        ctx.save_for_backward(*derivative.to_save(tensors, output))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        _refuse_tangents(ctx.derivative.call.definition)


def _refuse_tangents(definition: Definition) -> NoReturn:
    raise NotImplementedError(
        f"{definition.name}: forward-mode derivatives are not defined, but only gradients"
    )


def operator_for(definition: Definition) -> Any:
    with _registering:
        if definition.key not in _operators:
            _operators[definition.key] = _register(definition)
        return _operators[definition.key]


def _register(definition: Definition) -> Any:
    def of_call(function: Callable[[Call], Any]) -> Callable[..., Any]:
        return lambda *values: as_returned(definition, function(from_schema(definition, values)))

    def differentiate(keys: Any, *values: Any) -> Any:
        """The kernel that `register_autograd` makes would drop tangents."""
        if is_transformed() and any(map(has_tangent, flatten(values))):
            _refuse_tangents(definition)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*values):
            return of_call(apply)(*values)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *values)

    name = f"oarlock::{definition.key}"
    # A kernel may wait for its stream, and a replayed graph would not see a new pattern's token.
    LIBRARY.define(
        schema(definition), tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
    )
    LIBRARY.impl(definition.key, of_call(run_kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(name, of_call(_fake_outputs), lib=LIBRARY)
    LIBRARY.impl(definition.key, differentiate, "Autograd", with_keyset=True)
    torch.library.register_vmap(name, functools.partial(_map, definition), lib=LIBRARY)
    operator = getattr(torch.ops.oarlock, definition.key).default
    register_flops(definition, operator, LIBRARY)
    return operator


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
