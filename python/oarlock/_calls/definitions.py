"""Operators' definitions, built in or loaded, each under a key of its own."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from oarlock import _core


class Operand(NamedTuple):
    """An input or an output in a definition."""

    name: str
    description: str
    # The place of the input that it is like, or -1.
    like: int
    # What autocast makes of its floats: "call", "float32" or "none".
    autocast: str
    optional: bool
    is_list: bool
    is_pattern: bool
    is_packable: bool
    may_be_sparse: bool
    may_be_number: bool
    in_place: bool


class Slot(NamedTuple):
    """An attribute in a definition."""

    name: str
    kind: str
    is_list: bool
    required: bool
    default: Any


class Mode(NamedTuple):
    """A mode of differentiation, in places of a row: the inputs, the outputs, and the seeds."""

    is_backward: bool
    operator: Definition | None
    # For each of its inputs, attributes and outputs.
    sources: list[int]
    attributes: list[int]
    targets: list[int]
    # Each has a target, its sources, and a term to add.
    formulas: list[tuple[int, list[int], _core.Formula]]


class Definition:
    """What the extension says of an operator, read once."""

    def __init__(self, operator: _core.Operator, library: str = "") -> None:
        self.operator = operator
        self.name = operator.name()
        # Two libraries, or two builds of one, may use the same name.
        self._suffix = f"_{library}" if library else ""
        self.key = self.name + self._suffix
        self.inputs = [Operand(*row) for row in operator.inputs()]
        self.outputs = [Operand(*row) for row in operator.outputs()]
        self.attributes = [Slot(*row) for row in operator.attributes()]
        self.names = [*(x.name for x in self.inputs), *(x.name for x in self.attributes)]
        self.output_names = [output.name for output in self.outputs]
        self.dtypes = operator.dtypes()
        self.takes_sparse = any(operand.may_be_sparse for operand in self.inputs)
        self.takes_numbers = any(operand.may_be_number for operand in self.inputs)
        models = [self.inputs[output.like] for output in self.outputs if output.like >= 0]
        # Whether an output may be a list, or be absent.
        self.has_lists_or_gaps = any(model.is_list or model.optional for model in models)

    def sibling(self, name: str) -> Definition:
        return find(name + self._suffix)

    @functools.cached_property
    def backward(self) -> Mode:
        name, *places = self.operator.backward()
        return Mode(True, self.sibling(name) if name else None, *places)

    @functools.cached_property
    def forward_mode(self) -> Mode:
        name, *places = self.operator.forward_mode()
        return Mode(False, self.sibling(name) if name else None, *places)

    def unwanted(self, wanted: Any) -> tuple[str, ...]:
        """The outputs that a user's `wanted` leaves out."""
        is_names = isinstance(wanted, Collection) and not isinstance(wanted, str)
        if not is_names or any(name not in self.output_names for name in wanted):
            raise (ValueError if is_names else TypeError)(
                f"{self.name}: wanted is {wanted!r}, but must list some of {self.output_names}"
            )
        return tuple(name for name in self.output_names if name not in wanted)


BUILTINS = [Definition(operator) for operator in _core.builtins()]
_BY_KEY = {definition.key: definition for definition in BUILTINS}


def find(key: str) -> Definition:
    return _BY_KEY[key]


def define(operator: _core.Operator, library: str) -> Definition:
    definition = Definition(operator, library)
    return _BY_KEY.setdefault(definition.key, definition)
