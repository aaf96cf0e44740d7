"""The one way from Python to any operator."""

from typing import Any

from oarlock import _core
from oarlock._arrays import as_array, like
from oarlock._packed_weight import PackedWeight
from oarlock._pattern import Pattern
from oarlock._scalars import real

_OUR_TYPES = (Pattern, PackedWeight)


def call(operator: str, inputs: dict[str, Any], attributes: dict[str, Any]) -> list[Any]:
    """Run an operator. None stands for an argument left out. The first input sets the type."""
    outputs = _core.call(
        operator,
        {
            name: value._core if isinstance(value, _OUR_TYPES) else as_array(operator, name, value)
            for name, value in inputs.items()
            if value is not None
        },
        {
            name: value if isinstance(value, str) else real(operator, name, value)
            for name, value in attributes.items()
            if value is not None
        },
    )
    first = next(iter(inputs.values()))
    return [like(first, output) for output in outputs]
