"""Choosing the bridge for a call. Each is imported when its framework's tensors first come."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from oarlock._calls import on_host
from oarlock._calls.definitions import find
from oarlock._frameworks.owners import FRAMEWORK_OF_TYPE, TITLES, framework_of
from oarlock._libraries.loaded import loaded_torch
from oarlock._libraries.versions import OLDEST, require_version

_BRIDGES: dict[str, ModuleType] = {"": on_host}


def route(key: str, arguments: Sequence[Any], out: Any, wanted: Any) -> Any:
    """A value for each output, from the inputs and then the attributes. None is one left out."""
    definition = find(key)
    unwanted = () if wanted is None else definition.unwanted(wanted)
    return _bridge_for(key, arguments, out).call(definition, arguments, out, unwanted)


def _bridge_for(key: str, arguments: Sequence[Any], out: Any) -> ModuleType:
    torch = loaded_torch()
    is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
    if is_compiling and _compile_bridge().has_tensor([*arguments, out]):
        return _compile_bridge()
    found = "" if out is None else framework_of(out)
    for value in arguments:
        own = FRAMEWORK_OF_TYPE.get(type(value))
        if own is None:
            own = framework_of(value)
        if own and own != found:
            if found:
                _refuse_mixture(key, arguments, out)
            found = own
    if found not in _BRIDGES:
        _BRIDGES[found] = _import_bridge(found)
    return _BRIDGES[found]


# These two import by statements, which the frameworks' tracers run and do not look inside.


def _import_bridge(framework: str) -> ModuleType:
    if framework in OLDEST:
        require_version(framework)
    if framework == "torch":
        from oarlock._frameworks import torch_bridge

        return torch_bridge
    if framework == "jax":
        from oarlock._frameworks import jax_bridge

        return jax_bridge
    if framework == "cupy":
        from oarlock._frameworks import cupy_bridge

        return cupy_bridge
    from oarlock._frameworks import paddle_bridge

    return paddle_bridge


def _compile_bridge() -> ModuleType:
    from oarlock._frameworks import torch_compile

    return torch_compile


def _refuse_mixture(key: str, arguments: Sequence[Any], out: Any) -> None:
    definition = find(key)
    names = [*definition.names, definition.output_names[0]]
    first_names: dict[str, str] = {}
    for name, value in zip(names, [*arguments, out], strict=True):
        first_names.setdefault(framework_of(value), name)
    first, second, *_ = [f"{name} is {TITLES[own]}'s" for own, name in first_names.items() if own]
    raise TypeError(f"{definition.name}: {second}, but {first}, and a call takes one framework's")
