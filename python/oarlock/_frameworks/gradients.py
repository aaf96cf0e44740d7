"""From a call to the call of its backward operator, which names tie to it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oarlock._frameworks import formulas
from oarlock._frameworks.calls import Call, flatten, map_value


class Derivative:
    """It holds no array, but only places in a row: inputs, outputs and the outputs' gradients."""

    def __init__(self, call: Call) -> None:
        definition = call.definition
        places = itertools.count()
        self.call = call.with_arrays(places)
        outputs, grads = self.call.group(places), self.call.group(places)
        self._input_count = len(self.call.arrays())
        self._output_places, self._grad_places = flatten(outputs), flatten(grads)

        names = [output.name for output in definition.outputs]
        sources = {"grad": grads[0]}
        sources.update(zip((f"grad_{name}" for name in names), grads, strict=True))
        sources.update(zip(names, outputs, strict=True))
        sources.update(zip(definition.input_places, self.call.inputs, strict=True))

        self._backward = definition.backward
        self._formula = formulas.BACKWARD.get(definition.key)
        if self._backward is not None:
            self._sources = [sources[operand.name] for operand in self._backward.inputs]
        else:
            self._sources = (
                [sources[name] for name in self._formula.inputs] if self._formula else []
            )
        self._side = formulas.SIDE_OUTPUTS.get(definition.key)
        self._side_sources = [sources[name] for name in self._side.inputs] if self._side else []
        self._used = set(flatten([*self._sources, *self._side_sources]))

    def to_save(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Both, with None for each that the backward pass does not read."""
        return [x if at in self._used else None for at, x in enumerate([*arrays, *outputs])]

    def saved_names(self) -> list[str]:
        outputs = zip(self.call.definition.outputs, self.call.group(itertools.count()), strict=True)
        return self.call.names() + [each.name for each, x in outputs for _ in flatten([x])]

    def refusals(self) -> dict[int, str]:
        """By output array, why a gradient cannot pass: the backward operator does not take it."""
        names = self.saved_names()[self._input_count :]
        return {
            at: f"{self.call}: the loss depends on {names[at]}, which has no gradient; "
            "detach it or stop its gradient to use it as a constant"
            for at, place in enumerate(self._grad_places)
            if self._sources and place not in self._used
        }

    def gradients(
        self,
        saved: Sequence[Any],
        grads: Sequence[Any],
        wanted: Sequence[bool],
        zeros: Callable[[int], Any],
        apply: Callable[[Call], Sequence[Any]],
    ) -> list[Any]:
        """One for each input array that is `wanted`, and None for the others.

        Args:
            saved: what `to_save` gave.
            grads: one for each output array, or None for zeros.
            zeros: makes them for the output array at this place.
            apply: runs a call, so that it can be differentiated in turn.
        """
        self._refuse_missing(wanted)
        for at, message in self.refusals().items():
            if grads[at] is not None:
                raise NotImplementedError(message)
        row = [*saved, *grads]

        def array_at(place: int) -> Any:
            return zeros(place - len(saved)) if row[place] is None else row[place]

        side_term = None
        if self._side is not None and row[self._side_sources[0]] is not None:
            side_term, through_output = self._side.compute(*map(array_at, self._side_sources))
            row[len(saved)] = array_at(len(saved)) + through_output
        if self._formula is not None:
            results = self._formula.compute(*map(array_at, self._sources))
        else:
            call = self._backward_call(row, array_at)
            results = call.group(apply(call))
        gradients: list[Any] = [None] * self._input_count
        for name, result in zip(self._gradient_names(), results, strict=True):
            places = flatten([self.call.inputs[self.call.definition.input_places[name[1:]]]])
            for place, gradient in zip(places, flatten([result]), strict=False):
                gradients[place] = gradient if wanted[place] else None
        if side_term is not None and wanted[0]:
            gradients[0] = gradients[0] + side_term
        return gradients

    def _backward_call(self, row: Sequence[Any], array_at: Callable[[int], Any]) -> Call:
        backward = self._backward
        assert backward is not None
        inputs = [
            row[source] if operand.optional and type(source) is int else map_value(array_at, source)
            for operand, source in zip(backward.inputs, self._sources, strict=True)
        ]
        # The forward default, as the backward operator's own might differ.
        values = self.call.settled_attributes()
        return Call(backward, inputs, [values[slot.name] for slot in backward.attributes])

    def _gradient_names(self) -> Sequence[str]:
        if self._backward is not None:
            return [output.name for output in self._backward.outputs]
        return self._formula.outputs if self._formula else ()

    def _refuse_missing(self, wanted: Sequence[bool]) -> None:
        given = self._gradient_names()
        for name in itertools.compress(self.call.names(), wanted):
            if f"d{name}" in given:
                continue
            if self._backward is None:
                refuse_gradient(self.call.definition.name, name)
            raise NotImplementedError(
                f"{self.call.definition.name}: {name} needs a gradient, "
                f"but {self._backward.name} has no output d{name}"
            )


def refuse_gradient(who: str, name: str) -> NoReturn:
    forward = who.removesuffix("_backward")
    raise NotImplementedError(
        f"{who}: {name} needs a gradient, but there is no backward operator"
        + ("" if forward == who else f", so {forward} has no second derivative")
    )
