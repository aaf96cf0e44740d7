"""From a call to its derivatives in one mode, as its definition wires them.

A seed is an output's gradient or an input's tangent. Complex gradients follow PyTorch's convention.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from oarlock._calls.definitions import Mode
from oarlock._frameworks.calls import Call, flatten, map_value
from oarlock._frameworks.formulas import FUNCTIONS


class Derivative:
    """It holds no array, but only places in a row: inputs, outputs and seeds."""

    def __init__(self, call: Call, mode: Mode) -> None:
        places = itertools.count()
        self.call, self._mode = call.with_arrays(places), mode
        outputs = self.call.group(places)
        seeded, self._derived = (outputs, self.call.inputs)[:: 1 if mode.is_backward else -1]
        seeds = [map_value(lambda _: next(places), value) for value in seeded]
        # By the definition's places.
        self._slots = [*self.call.inputs, *outputs, *seeds]
        self._seeds = flatten(seeds)
        sources = itertools.chain(mode.sources, *(own for _, own, _ in mode.formulas))
        self.used = set(flatten(self._slots[source] for source in sources))

    def to_save(self, arrays: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Both, with None for each that the derivatives do not read."""
        return [x if at in self.used else None for at, x in enumerate([*arrays, *outputs])]

    def saved_names(self) -> list[str]:
        definition = self.call.definition
        operands = zip([*definition.inputs, *definition.outputs], self._slots, strict=False)
        return [operand.name for operand, slot in operands for _ in flatten([slot])]

    def refusals(self) -> dict[int, str]:
        """By seed, why it cannot pass: no operator or formula takes it."""
        unused = [at for at, place in enumerate(self._seeds) if place not in self.used]
        if not unused or not self.used:
            return {}
        names = self.saved_names()[-len(self._seeds) if self._mode.is_backward else 0 :]
        reason = (
            "the loss depends on {}, which has no gradient; "
            "detach it or stop its gradient to use it as a constant"
            if self._mode.is_backward
            else "{} has a tangent, but its forward-mode derivative is not defined"
        )
        return {at: f"{self.call}: {reason.format(names[at])}" for at in unused}

    def results(
        self,
        saved: Sequence[Any],
        seeds: Sequence[Any],
        wanted: Sequence[bool],
        zeros: Callable[[int], Any],
        apply: Callable[[Call], Sequence[Any]],
    ) -> list[Any]:
        """Each input array's gradient or each output array's tangent, or None if it is not wanted.

        Args:
            saved: what `to_save` gave.
            seeds: one for each output array or input array, or None for zeros.
            zeros: makes them for the seed at this place.
            apply: runs a call, so that it can be differentiated in turn.
        """
        derived = flatten(self._derived)
        needed = set(itertools.compress(derived, wanted))
        self._refuse_missing(needed)
        for at, message in self.refusals().items():
            if seeds[at] is not None:
                raise NotImplementedError(message)
        row = [*saved, *seeds]

        def array_at(place: int) -> Any:
            return zeros(place - len(saved)) if row[place] is None else row[place]

        def is_idle(formula: tuple[int, list[int], Any]) -> bool:
            places = flatten(self._slots[source] for source in formula[1])
            return all(row[place] is None for place in places if place >= len(saved))

        def call_by_name(name: str, is_operator: bool, terms: list[Any]) -> Any:
            return (
                apply(self._sibling_call(name, terms))[0]
                if is_operator
                else FUNCTIONS[name](*terms)
            )

        found = self._from_operator(row, array_at, needed, apply)
        for formula in sorted(self._mode.formulas, key=is_idle):
            target, sources, term = formula
            place, slots = self._slots[target], [self._slots[source] for source in sources]
            if place in needed and None not in slots and not (place in found and is_idle(formula)):
                value = term.evaluate([map_value(array_at, slot) for slot in slots], call_by_name)
                found[place] = found[place] + value if place in found else value
        return [found.get(place) if place in needed else None for place in derived]

    def _from_operator(
        self,
        row: Sequence[Any],
        array_at: Callable[[int], Any],
        needed: set[int],
        apply: Callable[[Call], Sequence[Any]],
    ) -> dict[int, Any]:
        _, operator, sources, attributes, targets, _ = self._mode
        places = [flatten([self._slots[target]]) for target in targets]
        if operator is None or all(map(needed.isdisjoint, places)):
            return {}
        slots = zip(operator.inputs, (self._slots[source] for source in sources), strict=True)
        inputs = [
            row[at] if operand.optional and type(at) is int else map_value(array_at, at)
            for operand, at in slots
        ]
        # This call's defaults, as the other operator's own might differ.
        values = self.call.settled_attributes()
        unwanted = itertools.compress(operator.output_names, map(needed.isdisjoint, places))
        call = Call(operator, inputs, [values[place] for place in attributes], tuple(unwanted))
        results = zip(places, call.group(apply(call)), strict=True)
        return {
            at: x for own, result in results for at, x in zip(own, flatten([result]), strict=False)
        }

    def _sibling_call(self, name: str, inputs: list[Any]) -> Call:
        """It gets this call's attributes of the same names."""
        definition = self.call.definition
        other = definition.sibling(name)
        values = dict(
            zip(
                definition.names[len(definition.inputs) :],
                self.call.settled_attributes(),
                strict=True,
            )
        )
        return Call(other, inputs, [values.get(slot.name) for slot in other.attributes])

    def _refuse_missing(self, needed: set[int]) -> None:
        targets = [*self._mode.targets, *(target for target, _, _ in self._mode.formulas)]
        missing = needed.difference(flatten(self._slots[target] for target in targets))
        if not missing:
            return
        who, name = self.call.definition.name, self.saved_names()[min(missing)]
        if not self._mode.is_backward:
            scope = f" for {name}" if targets else ", but only gradients"
            raise NotImplementedError(f"{who}: forward-mode derivatives are not defined{scope}")
        if self._mode.operator is not None:
            cause = f"{self._mode.operator.name} has no output d{name}"
        else:
            forward = who.removesuffix("_backward")
            cause = "there is no backward operator"
            cause += "" if forward == who else f", so {forward} has no second derivative"
        raise NotImplementedError(f"{who}: {name} needs a gradient, but {cause}")
