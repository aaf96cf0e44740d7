"""Each definition as one of PyTorch's custom operators, torch.ops.oarlock.<key>."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oarlock import _core
from oarlock._calls.definitions import Definition
from oarlock._calls.on_host import is_eager
from oarlock._frameworks.batching import Mapper, map_call
from oarlock._frameworks.calls import Call, Claim, flatten
from oarlock._frameworks.derivatives import Derivative
from oarlock._frameworks.outlines import outline_of, output_outlines, trace
from oarlock._frameworks.torch_flops import register_flops
from oarlock._frameworks.torch_guards import refuse_unless_zero
from oarlock._frameworks.torch_kernels import (
    PLAIN_TYPES,
    autocast_device,
    has_memory,
    is_unobserved,
    run_kernel,
    try_directly,
)
from oarlock._frameworks.torch_schema import (
    LIBRARY,
    as_returned,
    define,
    from_returned,
    from_schema,
    places_of_tokens,
    schema,
    to_schema,
)
from oarlock._frameworks.torch_tokens import held_by
from oarlock._libraries import torch_private as private
from oarlock._libraries.loaded import has_tangent

# The contract's checks get this for a size that depends on data.
_UNKNOWN_SIZE = 1024

_registering = threading.Lock()
_operators: dict[str, Any] = {}


class _Type(NamedTuple):
    shape: Any
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def apply(call: Call) -> Sequence[torch.Tensor]:
    """Run it where autograd, and whatever else is watching, can see."""
    tensors = call.arrays()
    is_transformed = private.is_transformed()
    if not is_transformed and not (
        torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    ):
        return _run(call)
    function = TransformedOperator if is_transformed else Operator
    outputs: Sequence[torch.Tensor] = function.apply(
        Derivative(call, call.definition.backward), *tensors
    )
    return outputs


def guess_size(size: Any, unknown: int = _UNKNOWN_SIZE) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return unknown if hint is None else int(hint)


def _run(call: Call) -> Sequence[torch.Tensor]:
    is_direct = is_unobserved() and all(map(has_memory, call.arrays()))
    return (
        run_kernel(call)
        if is_direct or is_eager(call.definition, call.inputs, None)
        else _dispatch(call)
    )


def _derive(
    derivative: Derivative,
    saved: Sequence[Any],
    seeds: Sequence[Any],
    wanted: Sequence[bool],
    types: Sequence[Any],
) -> list[Any]:
    if device := autocast_device(seeds):
        # It would lower the products in a formula.
        with torch.autocast(device, enabled=False):
            return _derive(derivative, saved, seeds, wanted, types)

    seeds, checks = list(seeds), []
    for place, message in derivative.refusals().items():
        if seeds[place] is not None and not seeds[place].requires_grad:
            checks.append(refuse_unless_zero(seeds[place], message))
            seeds[place] = None
    results: list[Any] = derivative.results(saved, seeds, wanted, types, _Type.zeros, apply)
    for check in checks:
        results = [None if x is None else x + check for x in results]
    return results


def _prepare(
    ctx: Any, derivative: Derivative, tensors: Sequence[Any], outputs: Sequence[Any]
) -> None:
    ctx.derivative = derivative
    ctx.types = [_Type(x.shape, x.dtype, x.device) for x in (*tensors, *outputs)]
    ctx.is_dense = all(x.layout is torch.strided for x in tensors)
    ctx.set_materialize_grads(False)
    if private.saved_tensor_hooks(True):
        # A hook may save a copy of a token, which would not keep its pattern or weight alive.
        ctx.claims = [x for x in derivative.call.with_arrays(tensors).inputs if type(x) is Claim]


class Operator(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, *tensors: torch.Tensor) -> tuple[Any, ...]:
        outputs = _run(derivative.call.with_arrays(tensors))
        _prepare(ctx, derivative, tensors, outputs)
        ctx.save_for_backward(*derivative.to_save(tensors, outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if ctx.is_dense:
            # An embedding, say, sends a dense output a sparse gradient.
            grads = tuple(
                x if x is None or x.layout is torch.strided else x.to_dense() for x in grads
            )
        return None, *_derive(
            ctx.derivative, ctx.saved_tensors, grads, ctx.needs_input_grad[1:], ctx.types
        )


class TransformedOperator(Operator):
    """It costs more for each call, but works under torch.func and in forward mode."""

    generate_vmap_rule = True

    @staticmethod
    def forward(derivative: Derivative, *tensors: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(_run(derivative.call.with_arrays(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
        backward, *tensors = inputs
        _prepare(ctx, backward, tensors, output)
        ctx.forward = Derivative(backward.call, backward.call.definition.forward_mode)
        # vmap's rule takes both passes to save the same.
        used = backward.used | ctx.forward.used
        saved = [x if at in used else None for at, x in enumerate([*tensors, *output])]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        wanted = [
            x.dtype.is_floating_point or x.dtype.is_complex for x in ctx.types[len(tangents) :]
        ]
        # PyTorch turns tangents off here, so that an outer level's would be lost.
        with private.set_forward_grad(True):
            saved = [None if x is None else private.without_tangent(x) for x in ctx.saved_tensors]
            return tuple(_derive(ctx.forward, saved, tangents, wanted, ctx.types))


def operator_for(definition: Definition) -> Any:
    with _registering:
        if definition.key not in _operators:
            _operators[definition.key] = _register(definition)
        return _operators[definition.key]


def _register(definition: Definition) -> Any:
    def of_call(function: Callable[[Call], Any]) -> Callable[..., Any]:
        def run(*values: Any) -> Any:
            call = from_schema(definition, values)
            return as_returned(call, function(call), lambda: call.arrays()[0].new_empty(0))

        return run

    count, tokens = len(definition.names), places_of_tokens(definition)
    most_values = count + sum(operand.is_packable for operand in definition.inputs)

    def try_at_once(values: Sequence[Any]) -> Any:
        """As an eager call would, since the general way costs more than a small kernel."""
        if len(values) > most_values or not is_unobserved():
            return None
        arguments = [*values, *[None] * (most_values - len(values))]
        for place, own in tokens:
            if (token := arguments[own]) is not None:
                if not has_memory(token):
                    return None
                arguments[place] = held_by(definition.name, definition.names[place], token)
        outputs = try_directly(definition, arguments[:count])
        return outputs[0] if outputs is not None and len(outputs) == 1 else outputs

    def run_below_autograd(*values: Any) -> Any:
        outputs = try_at_once(values)
        return of_call(run_kernel)(*values) if outputs is None else outputs

    def differentiate(keys: Any, *values: Any) -> Any:
        """The kernel that `register_autograd` makes would drop tangents."""
        if private.is_transformed() and any(map(has_tangent, flatten(values))):
            raise NotImplementedError(
                f"{definition.name}: forward-mode derivatives are not defined for torch.ops.oarlock"
            )
        if torch.is_grad_enabled() and private.any_requires_grad(*values):
            return of_call(apply)(*values)
        if (outputs := try_at_once(values)) is not None:
            return outputs
        with private.below_autograd():
            return operator.redispatch(keys & private.KEYS_AFTER_AUTOGRAD, *values)

    def count_flops(*values: Any, **_: Any) -> int:
        return _trace(from_schema(definition, values)).flops()

    # A kernel may wait for its stream, and a replayed graph would not see a new pattern's token.
    operator = define(
        schema(definition), run_below_autograd, of_call(_fake_outputs), torch.Tag.cudagraph_unsafe
    )
    LIBRARY.impl(definition.key, differentiate, "Autograd", with_keyset=True)
    torch.library.register_vmap(operator, functools.partial(_map, definition), lib=LIBRARY)
    if definition.operator.counts_flops():
        register_flops(operator, count_flops)
    return operator


def _trace(call: Call, outlined: Call | None = None) -> _core.Trace:
    """With each pattern that is known. A fake token has a value only if that is a constant."""
    inputs = list((outlined or call.map(outline_of)).inputs)
    for place, operand in enumerate(call.definition.inputs):
        if operand.is_pattern and inputs[place] is not None:
            (token,) = call.inputs[place]
            if (known := getattr(token, "constant", token)) is not None and has_memory(known):
                with private.without_dispatch_modes():
                    inputs[place] = held_by(str(call), operand.name, known)
    outlined = call.with_inputs(inputs)
    sizes = {guess_size(size, -1) for x in outlined.arrays() for size in getattr(x, "shape", ())}
    # A size that depends on data may have to equal another. The kernel's call will check that.
    for size in sorted(sizes - {-1, 0, 1}) if -1 in sizes else ():
        with contextlib.suppress(ValueError):
            return trace(outlined, functools.partial(guess_size, unknown=size))
    return trace(outlined, guess_size)


def _fake_outputs(call: Call) -> list[torch.Tensor]:
    model = flatten(x for x in call.inputs if type(x) is not Claim)[0]
    outputs = []
    for dtype, shape, is_open in output_outlines(_trace(call)):
        if is_open and (not shape or type(model) in PLAIN_TYPES):
            raise TypeError(f"{call}: an output's shape depends on the data, and there is none")
        if is_open:
            context = torch.library.get_ctx()
            shape = tuple(context.new_dynamic_size() if guess_size(x) < 0 else x for x in shape)
        outputs.append(model.new_empty(shape, dtype=getattr(torch, dtype)))
    return outputs


def _map(
    definition: Definition, info: Any, in_dims: Sequence[Any], *values: Any
) -> tuple[Any, Any]:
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

    mapper = Mapper(_dispatch, functools.partial(_trace, call), empty, _loop)
    outputs = map_call(call, mapped, info.batch_size, mapper)
    return as_returned(call, outputs, lambda: empty((info.batch_size, 0), "float32")), 0


def _dispatch(call: Call) -> Sequence[torch.Tensor]:
    return from_returned(call, operator_for(call.definition)(*to_schema(call)))


def _loop(run: Callable[..., Sequence[Any]], arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(torch.stack, zip(*map(run, zip(*arrays, strict=True)), strict=True)))
