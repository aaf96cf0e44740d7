"""A loaded operator as a Python function, with annotations and a docstring."""

import textwrap
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any

from oarlock._calls.definitions import Definition
from oarlock._ops.callers import make_caller, parameter_names

_TYPES = {"bool": bool, "float": float, "int": int, "str": str}


def make_function(definition: Definition, module: str) -> Callable[..., Any]:
    function = make_caller(definition, module)
    names = parameter_names(definition)
    function.__annotations__ = {
        name: GenericAlias(Sequence, _TYPES[slot.kind]) if slot.is_list else _TYPES[slot.kind]
        for name, slot in zip(names[len(definition.inputs) :], definition.attributes, strict=True)
    }
    function.__doc__ = _docstring(definition, names)
    return function


def _docstring(definition: Definition, names: list[str]) -> str:
    descriptions = [
        *(f"{x.description}, or None" if x.optional else x.description for x in definition.inputs),
        *(f"a list of {x.kind}" if x.is_list else x.kind for x in definition.attributes),
    ]
    kernels: dict[str, list[str]] = {}
    for device, dtype in definition.operator.kernels():
        kernels.setdefault(device, []).append(dtype)
    sections = {
        "Args": [f"{name}: {text}" for name, text in zip(names, descriptions, strict=True)],
        "Returns": [f"{each.name}: {each.description}" for each in definition.outputs],
        "Kernels": [f"{device}: {', '.join(dtypes)}" for device, dtypes in kernels.items()],
    }
    backward = definition.backward.operator
    paragraphs = [
        textwrap.dedent(definition.operator.doc().decode(errors="replace")).strip(),
        *("\n    ".join([f"{title}:", *rows]) for title, rows in sections.items() if rows),
        f"`{backward.name}` gives its gradients." if backward else "",
    ]
    return "\n\n".join(filter(None, paragraphs))
