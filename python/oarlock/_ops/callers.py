"""An operator as a Python function, whose parameters are those of its definition."""

import keyword
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock._arrays.scalars import NUMBERS
from oarlock._calls.definitions import Definition, find
from oarlock._frameworks.routing import route


def builtin(name: str) -> Callable[..., Any]:
    """With several outputs, it also takes `wanted`, the names of those to give."""
    definition = find(name)
    return make_caller(definition, "oarlock", takes_wanted=len(definition.outputs) > 1)


def make_caller(
    definition: Definition, module: str, takes_wanted: bool = False
) -> Callable[..., Any]:
    """Compiled from text, so that Python binds the names to their places. The loader let only ASCII
    identifiers through, none with an underscore first, and defaults never become text."""
    names = parameter_names(definition)
    defaults = dict.fromkeys(
        name for name, x in zip(names, definition.inputs, strict=False) if x.optional
    )
    for name, slot in zip(names[len(definition.inputs) :], definition.attributes, strict=True):
        if not slot.required:
            defaults[name] = tuple(slot.default) if isinstance(slot.default, list) else slot.default
    heads = [f"{each}=_defaults[{each!r}]" if each in defaults else each for each in names]
    for place in range(1, len(names)):
        if names[place - 1] in defaults and names[place] not in defaults:
            heads.insert(place, "*")
            break

    # The extension takes plain NumPy arrays and numbers as they are, and declines anything else.
    conditions = [f"_type({name}) is _ndarray" for name in names[:1]]
    if len(definition.inputs) > 1 and definition.inputs[0].may_be_number:
        after_number = f"_type({names[0]}) in _numbers and _type({names[1]}) is _ndarray"
        conditions = [f"({conditions[0]} or {after_number})"]
    out = _spelled(definition.output_names[0], names) if definition.outputs[0].in_place else "None"
    wanted = "wanted" if takes_wanted else "None"
    for extra in (name for name in (out, wanted) if name != "None"):
        heads.append(f"{extra}=None")
        conditions.append(f"{extra} is None")
    values = f"({''.join(f'{each}, ' for each in names)})"
    direct = " and ".join([*conditions, f"_call({values})"])
    results = f"({direct} or _route(_key, {values}, {out}, {wanted}))"
    first = "[0]" if len(definition.outputs) == 1 else ""
    name = _spelled(definition.name, [])
    # With no __name__, which torch.compile would try to import.
    namespace: dict[str, Any] = {
        "_defaults": defaults,
        "_call": definition.operator.call,
        "_route": route,
        "_key": definition.key,
        "_type": type,
        "_ndarray": np.ndarray,
        "_numbers": NUMBERS,
    }
    source = f"def {name}({', '.join(heads)}): return {results}{first}"
    exec(compile(source, f"<{module}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    function.__module__ = module
    return function


def parameter_names(definition: Definition) -> list[str]:
    return [_spelled(name, definition.names) for name in definition.names]


def _spelled(name: str, taken: list[str]) -> str:
    """`lambda` becomes `lambda_`."""
    if keyword.iskeyword(name):
        name += "_"
        while name in taken:
            name += "_"
    return name
