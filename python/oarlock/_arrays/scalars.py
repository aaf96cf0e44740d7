"""Numbers as the extension takes them, with errors that name the argument."""

import numbers
import operator
from typing import Any

from oarlock._libraries.loaded import has_tangent

NUMBERS = (bool, int, float, complex)


def integer(who: str, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{who}: {name} is {value!r}, but must be an integer") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{who}: {name} is {number}, but must fit in 64 bits")
    return number


def integer_pair(who: str, name: str, value: Any) -> tuple[int, int]:
    """Sizes for queries and for keys, where one number stands for both."""
    try:
        sizes = list(value)
    except TypeError:
        sizes = [value, value]
    if len(sizes) != 2:
        raise ValueError(f"{who}: {name} is {value!r}, but must be one size, or (queries, keys)")
    return integer(who, name, sizes[0]), integer(who, name, sizes[1])


def real(who: str, name: str, value: Any) -> float:
    number = _item(who, name, value)
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{who}: {name} is {value!r}, but must be a real number")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{who}: {name} is {value!r}, but must fit in a float") from None


def boolean(who: str, name: str, value: Any) -> bool:
    flag = _item(who, name, value)
    if not isinstance(flag, bool):
        raise TypeError(f"{who}: {name} is {value!r}, but must be True or False")
    return flag


def text(who: str, name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{who}: {name} is {value!r}, but must be a string")
    # UTF-8 cannot carry a lone surrogate, not even to the error that would name it.
    return value.encode(errors="backslashreplace").decode()


def _item(who: str, name: str, value: Any) -> Any:
    """The number in an array of no dimensions."""
    if getattr(value, "ndim", None) != 0:
        return value
    # As PyTorch, Paddle and JAX say it.
    is_variable = getattr(value, "requires_grad", False) or not getattr(
        value, "stop_gradient", True
    )
    if is_variable or type(value).__name__.endswith("Tracer") or has_tangent(value):
        raise TypeError(f"{who}: {name} is traced or needs a gradient, but must be a constant")
    return value.item()
