"""The one way from Python to any operator."""

from typing import Any

from oarlock import _core
from oarlock._arrays import as_array, like
from oarlock._packed_weight import PackedWeight
from oarlock._pattern import Pattern
from oarlock._scalars import real


def call(operator: str, *arguments: Any) -> tuple[Any, ...]:
    """Run an operator on its inputs and then its attributes, in the order of its definition.

    None stands for an argument left out. The first input sets the results' array type.
    """
    # The extension takes plain NumPy arrays and floats as they are, and declines anything else.
    return _core.call(operator, arguments) or _convert_and_call(operator, arguments)


def _convert_and_call(operator: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    inputs, attributes = _core.argument_names(operator)
    plain = list(arguments)
    for place, (name, value) in enumerate(zip(inputs + attributes, arguments, strict=True)):
        if value is None:
            continue
        if place >= len(inputs):
            plain[place] = (
                _printable(value) if isinstance(value, str) else real(operator, name, value)
            )
        elif not isinstance(value, Pattern | PackedWeight):
            plain[place] = as_array(operator, name, value)
    outputs = _core.call(operator, tuple(plain))
    if outputs is None:
        raise TypeError(f"{operator}: an argument is a Pattern or PackedWeight that was never made")
    return tuple(like(arguments[0], output) for output in outputs)


def _printable(text: str) -> str:
    """UTF-8 cannot carry a lone surrogate to the error that would name it."""
    return text.encode(errors="backslashreplace").decode()
