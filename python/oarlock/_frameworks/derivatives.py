"""From a call to its derivatives in one mode, as its definition wires them.

A seed is an output's gradient or an input's tangent. Complex gradients follow PyTorch's convention.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oarlock._calls.definitions import Mode
from oarlock._frameworks.calls import Apply, Call, flatten, map_value
from oarlock._frameworks.formulas import FUNCTIONS, broadcast_to, cast, summed_to


def _differ(size: Any, other: Any) -> bool:
    """A tracer's symbol is never 1. It may have no value to compare with any other size."""
    known = [x for x in (size, other) if isinstance(x, int)]
    return bool(size != other) if len(known) == 2 else 1 in known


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
        # By each seed's place, the place of what it is for.
        self._seeded = dict(zip(flatten(seeds), flatten(seeded), strict=True))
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
        unused = [at for at, place in enumerate(self._seeded) if place not in self.used]
        if not unused or not self.used:
            return {}
        names = [self.saved_names()[place] for place in self._seeded.values()]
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
        types: Sequence[Any],
        zeros: Callable[[Any], Any],
        apply: Apply,
    ) -> list[Any]:
        """Each input array's gradient or each output array's tangent, or None if it is not wanted.

        Args:
            saved: what `to_save` gave.
            seeds: one for each output array or input array, or None for zeros.
            types: something with the `shape` and `dtype` of each input array and output array.
            zeros: makes them, from one of those.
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
            return zeros(types[self._seeded[place]]) if row[place] is None else row[place]

        found: dict[int, Any] = {}
        terms = self._from_operator(row, array_at, needed, apply).items()
        for at, term in (*terms, *self._from_formulas(row, array_at, needed, apply)):
            if at in needed:
                value = self._fitted(at, term, types[at])
                found[at] = found[at] + value if at in found else value
        found |= {at: zeros(types[at]) for at in needed - found.keys()}
        return [found.get(at) for at in derived]

    def _from_formulas(
        self, row: Sequence[Any], array_at: Callable[[int], Any], needed: set[int], apply: Apply
    ) -> Iterator[tuple[int, Any]]:
        for target, sources, formula in self._mode.formulas:
            place, used = self._slots[target], flatten(self._slots[source] for source in sources)
            if place in needed and any(row[at] is not None for at in self._seeded.keys() & used):
                terms = [self._term(source, place, array_at) for source in sources]
                value = formula.evaluate(terms, functools.partial(self._call_by_name, apply))
                # A result must not be the caller's own array.
                yield place, value * 1 if any(value is x for x in terms) else value

    def _term(self, source: int, target: int, array_at: Callable[[int], Any]) -> Any:
        """The seed of what was left out is 0."""
        definition = self.call.definition
        if self._slots[source] is not None:
            return map_value(array_at, self._slots[source])
        operands = [*definition.inputs, *definition.outputs]
        if source >= len(operands):
            return 0
        raise NotImplementedError(
            f"{self.call}: the formula for {self.saved_names()[target]}'s derivative uses "
            f"{operands[source].name}, which was left out"
        )

    def _fitted(self, place: int, value: Any, model: Any) -> Any:
        """A gradient is summed where its input was broadcast, and a tangent is broadcast."""
        own, shape = tuple(value.shape), tuple(model.shape)
        if len(own) != len(shape) or any(map(_differ, own, shape)):
            small, large = (shape, own) if self._mode.is_backward else (own, shape)
            pairs = zip(reversed(small), reversed(large), strict=False)
            if len(small) > len(large) or any(_differ(x, y) and _differ(x, 1) for x, y in pairs):
                raise ValueError(
                    f"{self.call}: the derivative for {self.saved_names()[place]} is {list(own)}, "
                    f"but must be {list(shape)}"
                )
            value = (summed_to if self._mode.is_backward else broadcast_to)(value, shape)
        return value if value.dtype == model.dtype else cast(value, model.dtype)

    def _from_operator(
        self,
        row: Sequence[Any],
        array_at: Callable[[int], Any],
        needed: set[int],
        apply: Apply,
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

    def _call_by_name(self, apply: Apply, name: str, is_operator: bool, terms: list[Any]) -> Any:
        """An attribute, a function, or an operator, which gets the attributes of the same names."""
        definition = self.call.definition
        names = definition.names[len(definition.inputs) :]
        values = dict(zip(names, self.call.settled_attributes(), strict=True))
        if is_operator:
            other = definition.sibling(name)
            return apply(Call(other, terms, [values.get(x.name) for x in other.attributes]))[0]
        if not terms and values[name] is None:
            raise NotImplementedError(f"{self.call}: a formula uses {name}, which was left out")
        return FUNCTIONS[name](*terms) if terms else values[name]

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
