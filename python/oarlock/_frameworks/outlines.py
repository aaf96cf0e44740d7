"""What a call's outputs will be, from its inputs' types and shapes, whose sizes may be symbols."""

from collections.abc import Callable
from typing import Any, NamedTuple

from oarlock import _core
from oarlock._arrays.scalars import NUMBERS
from oarlock._frameworks.calls import Call, Claim

_DTYPES = (
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


class Outline(NamedTuple):
    dtype: str
    shape: tuple[Any, ...]
    # Whether the data settles its sizes of -1 or, if it has no sizes at all, its rank too.
    is_open: bool = False


def outline_of(array: Any) -> Outline:
    """PyTorch and Paddle write their own names before a type's."""
    return Outline(str(array.dtype).rpartition(".")[2], tuple(array.shape))


def check_outline(who: str, name: str, array: Any) -> None:
    outline = outline_of(array)
    if outline.dtype not in _DTYPES:
        raise TypeError(
            f"{who}: {name} is {outline.dtype}, but must be an array of numbers up to 64 bits"
        )
    if len(outline.shape) > _core.MAX_RANK:
        raise ValueError(
            f"{who}: {name} has {len(outline.shape)} dimensions, above {_core.MAX_RANK}"
        )


def trace(call: Call, guess: Callable[[Any], int] = int) -> _core.Trace:
    """A call of Outlines, held to its contract.

    `guess` gives a likely value for a symbol, without pinning it down as `int` would.
    """
    return _core.Trace(call.definition.operator, plain_values(call), call.unwanted, guess)


def output_outlines(traced: _core.Trace) -> list[Outline]:
    return [Outline(*row) for row in traced.outputs()]


def without_numbers(
    call: Call, make: Callable[[Any, str], Any], guess: Callable[[Any], int] = int
) -> Call:
    """With each number made an array of the type that the arithmetic is done in."""
    if not any(type(value) in NUMBERS for value in call.inputs):
        return call
    outlined = call.map(lambda x: x if type(x) in NUMBERS else outline_of(x))
    inputs = list(call.inputs)
    for place, dtype in enumerate(trace(outlined, guess).number_types()):
        if type(number := inputs[place]) in NUMBERS:
            is_rounded = type(number) is int and "int" not in dtype
            inputs[place] = make(float(number) if is_rounded else number, dtype)
    return call.with_inputs(inputs)


def plain_values(call: Call) -> tuple[Any, ...]:
    """A call of Outlines, as the extension takes it."""
    return (*(_claimed(x) if type(x) is Claim else x for x in call.inputs), *call.attributes)


def _claimed(claim: Claim) -> Any:
    """A pattern's token has its rank, and a packed weight's empty tensor has its shape."""
    return Outline(claim[1].dtype, claim[1].shape[1:]) if len(claim) > 1 else claim[0]
