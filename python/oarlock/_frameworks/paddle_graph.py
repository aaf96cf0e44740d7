"""A call's place in Paddle's graph of gradients.

It is no PyLayer, as one of those crashes the process when any pass follows a `backward()` through
it. Paddle's own operators make the edges instead, on single numbers, and hooks carry the gradients:

    input -> handle -> tap -> link -> source -> output
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.jit.sot.utils import no_eval_frame

from oarlock._frameworks.calls import Apply, Call
from oarlock._frameworks.derivatives import Derivative


def needs_gradient(tensor: paddle.Tensor) -> bool:
    """Paddle leaves `stop_gradient` off in integers that were cast from a trainable tensor."""
    return not tensor.stop_gradient and paddle.is_grad_enabled() and _is_inexact(tensor)


def record(call: Call, outputs: Sequence[paddle.Tensor], apply: Apply) -> list[paddle.Tensor]:
    """The same outputs, with a place in the graph. `apply` will run the backward call."""
    with _without_autocast():
        handles = [_hollow(x) if needs_gradient(x) else None for x in call.arrays()]
        types = [_Type(x.shape, x.dtype) for x in call.arrays()]
        node = _Node(Derivative(call, call.definition.backward), handles, types, apply)
        return node.connect(call.arrays(), outputs)


def _without_autocast() -> Any:
    # Paddle's guard costs more than a small call, even with nothing to turn off.
    is_cast = paddle.is_autocast_enabled()
    return paddle.amp.auto_cast(enable=False) if is_cast else contextlib.nullcontext()


def _is_inexact(tensor: paddle.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _view(tensor: paddle.Tensor) -> paddle.Tensor:
    """A step of its own in the graph, which copies nothing in either direction."""
    return paddle.transpose(tensor, list(range(tensor.ndim)))


def _hollow(tensor: paddle.Tensor) -> paddle.Tensor:
    """A view that leads back to `tensor` in the graph, but holds one zero in place of its data."""
    view = _view(tensor)
    view.data = paddle.zeros([], tensor.dtype)
    return view


def _filled(hollow: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
    """`values`, whose gradient goes to `hollow`."""
    zero = hollow.detach()
    hollow.data = values
    view = _view(hollow)
    hollow.data = zero
    return view


class _Saver(paddle.autograd.PyLayer):  # type: ignore[misc]
    """It is in no graph. Its context is the only way to the user's hooks on saved tensors."""

    @staticmethod
    def forward(ctx: Any, give_tensors: Callable[[], Sequence[Any]]) -> tuple[Any, Any]:
        ctx.save_for_backward(*give_tensors())
        return paddle.zeros([]), ctx


class _Saved(NamedTuple):
    context: Any
    # By place among the inputs and outputs, each tensor's address and its count of writes.
    versions: dict[int, tuple[int, int]]


class _Type(NamedTuple):
    shape: Any
    dtype: Any


class _Node:
    def __init__(
        self, derivative: Derivative, handles: Sequence[Any], types: list[_Type], apply: Apply
    ) -> None:
        self._derivative, self._handles, self._apply = derivative, handles, apply
        self._saved: _Saved | None = None
        self._input_types = types
        self._output_types: list[_Type] = []
        # On their way from one hook to the next, by place.
        self._output_grads: dict[int, paddle.Tensor] = {}
        self._input_grads: dict[int, paddle.Tensor] = {}

    def connect(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        taps = [self._tap(at, x) for at, x in enumerate(self._handles) if x is not None]
        # Paddle saves a factor until a pass that does not retain the graph, and so tells us when.
        factor = np.ones(len(outputs), np.float32)
        link = sum(taps[1:], taps[0]) * paddle.Tensor(
            value=factor, place=paddle.CPUPlace(), zero_copy=True
        )
        link.register_hook(
            no_eval_frame(functools.partial(self._run_backward, weakref.ref(factor)))
        )
        results = [
            self._lead_to(link, at, x) if _is_inexact(x) else x for at, x in enumerate(outputs)
        ]
        self._output_types = [_Type(x.shape, x.dtype) for x in outputs]
        row = enumerate(self._derivative.to_save(inputs, results))
        # Detached, or a graph that never ran back would hold itself.
        needed = {at: x.detach() for at, x in row if x is not None}
        versions = {at: (x.data_ptr(), x.inplace_version) for at, x in needed.items()}
        self._saved = _Saved(_Saver.apply(needed.values)[1], versions)
        return results

    def _tap(self, place: int, handle: paddle.Tensor) -> paddle.Tensor:
        tap = handle.clone()
        tap.register_hook(no_eval_frame(lambda _: self._input_grads.pop(place)))
        return paddle.cast(tap, "float32")

    def _lead_to(self, link: paddle.Tensor, place: int, output: paddle.Tensor) -> paddle.Tensor:
        def take(grad: paddle.Tensor) -> paddle.Tensor:
            self._output_grads[place] = grad
            mark = paddle.ones([], grad.dtype)
            mark.stop_gradient = False
            return mark

        source = paddle.cast(link[place], output.dtype).clone()
        source.register_hook(no_eval_frame(take))
        return _filled(source, output)

    def _run_backward(self, factor: weakref.ref[Any], marks: paddle.Tensor) -> paddle.Tensor:
        """`marks` has a 1 for each output that a gradient came for."""
        grads = [self._output_grads.pop(at, None) for at in range(len(self._output_types))]
        if sum(grad is not None for grad in grads) > 1:
            # A pass that failed halfway may have left some behind.
            grads = [x if mark else None for x, mark in zip(grads, marks.tolist(), strict=True)]
        # The marks are still in a graph only if this pass is creating one.
        creates_graph = not marks.is_leaf
        row = self._read_saved()
        if (array := factor()) is not None:
            weakref.finalize(array, _release, weakref.ref(self))
        with paddle.set_grad_enabled(creates_graph), _without_autocast():
            gradients = self._derivative.results(
                self._reconnect(row) if creates_graph else row,
                grads,
                [handle is not None for handle in self._handles],
                [*self._input_types, *self._output_types],
                lambda own: paddle.zeros(*own),
                self._apply,
            )
        self._input_grads = dict(enumerate(gradients))
        return marks

    def _read_saved(self) -> list[Any]:
        call, names = self._derivative.call, self._derivative.saved_names()
        if self._saved is None:
            raise RuntimeError(
                f"{call}: an earlier backward pass freed the graph, but needed retain_graph=True"
            )
        context, versions = self._saved
        row: list[Any] = [None] * len(names)
        for (at, (address, version)), x in zip(
            versions.items(), context.saved_tensor(), strict=True
        ):
            # A hook on saved tensors may hand back a copy, which has a count of its own.
            if x.data_ptr() == address and x.inplace_version != version:
                raise RuntimeError(
                    f"{call}: {names[at]} was modified in place after the forward pass, "
                    "but the gradient needs it as it was"
                )
            row[at] = x
        return row

    def _reconnect(self, row: Sequence[Any]) -> list[Any]:
        """The saved tensors, with their places in the graph, for a second derivative."""
        pairs = zip(self._handles, row, strict=False)
        inputs = [x if x is None or own is None else _filled(own, x) for own, x in pairs]
        pairs = zip(row[len(inputs) :], self._output_types, strict=True)
        outputs = [paddle.empty(*own) if x is None else x for x, own in pairs]
        again = _Node(self._derivative, self._handles, self._input_types, self._apply)
        return [*inputs, *again.connect(inputs, outputs)]


def _release(reference: weakref.ref[_Node]) -> None:
    if (node := reference()) is not None:
        node._saved = None
