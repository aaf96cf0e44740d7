"""A definition as the schema of a PyTorch operator, and a call as that operator's arguments."""

import itertools
import keyword
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oarlock._calls.definitions import Definition
from oarlock._frameworks.calls import Call, Claim

LIBRARY = torch.library.Library("oarlock", "FRAGMENT")


def define(schema: str, kernel: Any, fake: Any, *tags: torch.Tag) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"oarlock::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.oarlock, name).default


def schema(definition: Definition) -> str:
    """The inputs, the attributes, a token for each input that may be packed, and what to skip."""
    arguments = [
        ("Tensor[]" if each.is_list else "Tensor?" if each.optional else "Tensor", each.name)
        for each in definition.inputs
    ]
    for name, kind, is_list, _, _ in definition.attributes:
        arguments.append((f"{kind}[]?" if is_list else f"{kind}?", name))
    arguments += [("Tensor?", f"packed_{x.name}") for x in definition.inputs if x.is_packable]
    arguments += [("str?", "_unwanted")] * (len(definition.outputs) > 1)
    required = max((at for at, (kind, _) in enumerate(arguments) if kind[-1] != "?"), default=-1)
    spelled = [
        f"{kind} {'_' * keyword.iskeyword(name)}{name}{'=None' if place > required else ''}"
        for place, (kind, name) in enumerate(arguments)
    ]
    outputs = (
        "Tensor[]"
        if definition.has_lists_or_gaps
        else ", ".join(["Tensor"] * len(definition.outputs))
    )
    return f"{definition.key}({', '.join(spelled)}) -> ({outputs})"


def places_of_tokens(definition: Definition) -> list[tuple[int, int]]:
    """For each input that may be a pattern or packed, its place in the schema and its token's."""
    later = itertools.count(len(definition.names))
    return [
        (place, place if operand.is_pattern else next(later))
        for place, operand in enumerate(definition.inputs)
        if operand.is_pattern or operand.is_packable
    ]


def to_schema(call: Call) -> list[Any]:
    inputs, tokens = [], []
    for operand, value in zip(call.definition.inputs, call.inputs, strict=True):
        is_claim = isinstance(value, Claim)
        inputs.append(value[-1] if is_claim else (value or []) if operand.is_list else value)
        if operand.is_packable:
            tokens.append(value[0] if is_claim else None)
    unwanted = [" ".join(call.unwanted)] if call.unwanted else []
    return [*inputs, *call.attributes, *tokens, *unwanted]


def from_schema(definition: Definition, values: Sequence[Any]) -> Call:
    rest = itertools.chain(values, itertools.repeat(None))
    inputs: list[Any] = [next(rest) for _ in definition.inputs]
    attributes = [next(rest) for _ in definition.attributes]
    for place, operand in enumerate(definition.inputs):
        if operand.is_list:
            inputs[place] = list(inputs[place])
        elif operand.is_pattern and inputs[place] is not None:
            inputs[place] = Claim([inputs[place]])
        elif operand.is_packable and (token := next(rest)) is not None:
            inputs[place] = Claim([token, inputs[place]])
    attributes = [list(x) if isinstance(x, list) else x for x in attributes]
    return Call(definition, inputs, attributes, tuple((next(rest) or "").split()))


def as_returned(call: Call, outputs: Sequence[Any], filler: Callable[[], Any]) -> Any:
    """Where the schema has a place for each output, one that is unwanted holds a filler."""
    if call.definition.has_lists_or_gaps:
        return list(outputs)
    values = tuple(filler() if x is None else x for x in call.group(outputs))
    return values[0] if len(values) == 1 else values


def from_returned(call: Call, returned: Any) -> Sequence[Any]:
    if call.definition.has_lists_or_gaps or not call.unwanted:
        return returned if isinstance(returned, list | tuple) else (returned,)
    pairs = zip(call.definition.output_names, returned, strict=True)
    return [x for name, x in pairs if name not in call.unwanted]
