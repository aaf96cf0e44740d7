"""A call whose arrays are a framework's, in a form that lets a bridge swap them for others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from oarlock import _core
from oarlock._arrays.dense import as_array
from oarlock._calls.arguments import OBJECTS, Reader, read_attributes, read_inputs
from oarlock._calls.definitions import Definition, Operand
from oarlock._frameworks.owners import TITLES, framework_of
from oarlock._prepared.pattern import Pattern


class Claim(list[Any]):
    """In a traced call, a Pattern as [token], or a PackedWeight as [token, empty [0, K, N]]."""


_HELD = (*OBJECTS, Claim)


class Call:
    """Each input is None, an array, a list of arrays, a Claim, a Pattern or a PackedWeight."""

    __slots__ = ("attributes", "definition", "inputs", "unwanted")

    def __init__(
        self,
        definition: Definition,
        inputs: Sequence[Any],
        attributes: Sequence[Any],
        unwanted: tuple[str, ...] = (),
    ) -> None:
        self.definition = definition
        self.inputs = inputs
        self.attributes = attributes
        self.unwanted = unwanted

    @staticmethod
    def read(
        definition: Definition,
        arguments: Sequence[Any],
        unwanted: tuple[str, ...],
        read_array: Reader,
    ) -> Call:
        who = definition.name
        inputs = read_inputs(definition, [None if is_held(x) else x for x in arguments], read_array)
        for place, (operand, value) in enumerate(zip(definition.inputs, arguments, strict=False)):
            if is_held(value):
                is_pattern = isinstance(value, Pattern) or (
                    type(value) is Claim and len(value) == 1
                )
                if not (operand.is_pattern if is_pattern else operand.is_packable):
                    came = "Pattern" if is_pattern else "PackedWeight"
                    raise TypeError(
                        f"{who}: {operand.name} is a {came}, but must be {_kind(operand)}"
                    )
                inputs[place] = value
            elif value is None and not operand.optional:
                raise TypeError(f"{who}: {operand.name} is missing, but must be {_kind(operand)}")
        return Call(definition, inputs, read_attributes(definition, arguments), unwanted)

    def run(self, threads: _core.HostThreads | None, form: int, out: Any = None) -> list[Any]:
        """From arrays that the extension reads, all the outputs' arrays in a row."""
        values = (*self.inputs, *self.attributes)
        outputs = self.definition.operator.run(values, self.unwanted, out, threads, form)
        if outputs is None:
            raise TypeError(f"{self}: an array is misaligned, or its type or rank is unknown")
        return flatten(outputs)

    def settled_attributes(self) -> list[Any]:
        """With the default for each that was left out."""
        slots = zip(self.definition.attributes, self.attributes, strict=True)
        return [slot.default if value is None else value for slot, value in slots]

    def with_inputs(self, inputs: Sequence[Any]) -> Call:
        return Call(self.definition, inputs, self.attributes, self.unwanted)

    def arrays(self) -> list[Any]:
        return flatten(self.inputs)

    def names(self) -> list[str]:
        """That of each array's input."""
        pairs = zip(self.definition.inputs, self.inputs, strict=True)
        return [operand.name for operand, value in pairs for _ in flatten([value])]

    def with_arrays(self, arrays: Iterable[Any]) -> Call:
        items = iter(arrays)
        return self.map(lambda _: next(items))

    def map(self, change: Callable[[Any], Any]) -> Call:
        return self.with_inputs([map_value(change, value) for value in self.inputs])

    def group(self, outputs: Iterable[Any]) -> tuple[Any, ...]:
        """From all the outputs' arrays in a row, a value for each output."""
        items = iter(outputs)
        return tuple(
            None
            if output.name in self.unwanted
            else next(items)
            if output.like < 0
            else map_value(lambda _: next(items), self.inputs[output.like])
            for output in self.definition.outputs
        )

    def require_one_device(self, device_of: Callable[[Any], Any]) -> None:
        """An array whose device is None has no say."""
        first: dict[Any, str] = {}
        for operand, value in zip(self.definition.inputs, self.inputs, strict=True):
            for array in () if is_held(value) else flatten([value]):
                first.setdefault(device_of(array), operand.name)
        first.pop(None, None)
        if len(first) > 1:
            one, other, *_ = [f"{name} is on {device}" for device, name in first.items()]
            raise _core.DeviceError(f"{self.definition.name}: {other}, but {one}")

    def __repr__(self) -> str:
        return self.definition.name


# A bridge's way to run a call. It gives all the outputs' arrays in a row.
Apply = Callable[[Call], Sequence[Any]]


def _kind(operand: Operand) -> str:
    return "a Pattern" if operand.is_pattern else "an array"


def read_constant(who: str, name: str, value: Any, framework: str) -> NDArray[Any]:
    """What comes beside a framework's tensors, such as a list or NumPy's array."""
    if (own := framework_of(value)) not in ("", framework):
        raise TypeError(f"{who}: {name} is {TITLES[own]}'s, but must be {TITLES[framework]}'s too")
    return as_array(who, name, value)


def is_held(value: Any) -> bool:
    return isinstance(value, _HELD)


def flatten(values: Iterable[Any]) -> list[Any]:
    arrays = []
    for value in values:
        if isinstance(value, list):
            arrays += value
        elif value is not None and not isinstance(value, OBJECTS):
            arrays.append(value)
    return arrays


def map_value(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return type(value)(map(change, value))
    return value if value is None or isinstance(value, OBJECTS) else change(value)
