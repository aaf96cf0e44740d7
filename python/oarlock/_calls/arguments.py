"""Bringing a call's arguments into the forms that its definition names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, TypeAlias

from oarlock._arrays.scalars import NUMBERS, boolean, integer, real, text
from oarlock._calls.definitions import Definition
from oarlock._prepared.packed_weight import PackedWeight
from oarlock._prepared.pattern import Pattern, require_pattern

OBJECTS = (Pattern, PackedWeight)
# It takes the names of the operator and of the argument, and the value.
Reader: TypeAlias = Callable[[str, str, Any], Any]

_READERS: dict[str, Reader] = {"bool": boolean, "float": real, "int": integer, "str": text}


def read_inputs(definition: Definition, arguments: Sequence[Any], read_array: Reader) -> list[Any]:
    who = definition.name
    inputs = list(arguments[: len(definition.inputs)])
    for place, operand in enumerate(definition.inputs):
        value = inputs[place]
        is_number = operand.may_be_number and type(value) in NUMBERS
        if is_number or value is None or isinstance(value, OBJECTS):
            continue
        if operand.is_pattern:
            require_pattern(who, operand.name, value)
        read = functools.partial(_read_arrays, read_array) if operand.is_list else read_array
        inputs[place] = read(who, operand.name, value)
    return inputs


def _read_arrays(read_array: Reader, who: str, name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{who}: {name} is a {type(value).__name__}, but must be a list of arrays")
    for place, item in enumerate(value):
        if item is None:
            raise TypeError(f"{who}: {name}[{place}] is None, but must be an array")
    return [read_array(who, f"{name}[{place}]", item) for place, item in enumerate(value)]


def read_attributes(definition: Definition, arguments: Sequence[Any]) -> list[Any]:
    if not definition.attributes:
        return []
    values = arguments[len(definition.inputs) :]
    return [
        _read(_READERS[kind], definition.name, name, value, is_list)
        for (name, kind, is_list, _, _), value in zip(definition.attributes, values, strict=True)
    ]


def _read(read_one: Reader, who: str, name: str, value: Any, is_list: bool) -> Any:
    if value is None:
        return None
    if not is_list:
        return read_one(who, name, value)
    try:
        items = None if isinstance(value, str | bytes | AbstractSet | Mapping) else list(value)
    except TypeError:
        items = None
    if items is None:
        raise TypeError(f"{who}: {name} is {value!r}, but must be a list")
    return [read_one(who, f"{name}[{place}]", item) for place, item in enumerate(items)]
