"""Reading the options of a neighbourhood, each of which is one value or one for each axis."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from oarlock._arrays.scalars import integer

# The size, the kernel's size, the dilation, the stride, and whether it is causal.
Axis: TypeAlias = tuple[int, int, int, int, bool]


def flag(who: str, name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{who}: {name} is {value!r}, but must be True or False")
    return bool(value)


def read_axes(
    who: str,
    grid: Any,
    kernel_size: Any,
    dilation: Any,
    stride: Any,
    causal: Any,
    causal_name: str = "causal",
) -> list[Axis]:
    sizes = [integer(who, "grid", size) for size in (grid if _is_list(grid) else [grid])]

    def each(name: str, value: Any, read: Callable[[str, str, Any], Any] = integer) -> list[Any]:
        values = value if _is_list(value) else [value] * len(sizes)
        if len(values) != len(sizes):
            raise ValueError(
                f"{who}: {name} has {len(values)} values, but must be one value, or have one for "
                f"each axis of the grid {sizes}"
            )
        return [read(who, name, own) for own in values]

    options = each("kernel_size", kernel_size), each("dilation", dilation), each("stride", stride)
    return list(zip(sizes, *options, each(causal_name, causal, flag), strict=True))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
