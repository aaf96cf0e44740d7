"""The one way from Python to any operator."""

from collections.abc import Callable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any

from oarlock import _core
from oarlock._arrays import as_operand, like
from oarlock._packed_weight import PackedWeight
from oarlock._pattern import Pattern
from oarlock._scalars import boolean, integer, real, text

_READERS: dict[str, Callable[[str, str, Any], Any]] = {
    "bool": boolean,
    "float": real,
    "int": integer,
    "str": text,
}


def call(operator: str, *arguments: Any) -> tuple[Any, ...]:
    """Run a built-in operator on its inputs and then its attributes, in its definition's order.

    None stands for an argument left out.
    """
    # The extension takes plain NumPy arrays and numbers as they are, and declines anything else.
    return _core.call(operator, arguments) or convert_and_call(_core.builtin(operator), arguments)


def convert_and_call(operator: _core.Operator, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first input that is given sets the results' array type."""
    who = operator.name()
    values = iter(arguments)
    models: list[Any] = []

    def read_array(who: str, name: str, value: Any) -> Any:
        if value is None:
            raise TypeError(f"{who}: {name} is None, but must be an array")
        models.append(value)
        return as_operand(who, name, value)

    plain = []
    for (name, _, is_list, _), value in zip(operator.inputs(), values, strict=False):
        if isinstance(value, Pattern | PackedWeight):
            plain.append(value)
        elif is_list and not isinstance(value, list | tuple | None):
            raise TypeError(
                f"{who}: {name} is a {type(value).__name__}, but must be a list of arrays"
            )
        else:
            plain.append(_read(read_array, who, name, value, is_list))
    for (name, kind, is_list, _, _), value in zip(operator.attributes(), values, strict=True):
        plain.append(_read(_READERS[kind], who, name, value, is_list))
    outputs = operator.call(tuple(plain))
    if outputs is None:
        raise TypeError(f"{who}: an argument is a Pattern or PackedWeight that was never made")
    return tuple(_like(models[0], output) for output in outputs) if models else outputs


def _read(
    read_one: Callable[[str, str, Any], Any], who: str, name: str, value: Any, is_list: bool
) -> Any:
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


def _like(model: Any, output: Any) -> Any:
    if isinstance(output, list):
        return [like(model, item) for item in output]
    return None if output is None else like(model, output)
