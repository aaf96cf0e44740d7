"""Choosing the bridge for a call. Each is imported when its framework's tensors first come.

A bridge is a module with `call(key, arguments)` and, for element-wise calls that have a sparse
operand or `out`, `combine(key, operands, out)`.
"""

import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from oarlock._definitions import find
from oarlock._versions import OLDEST, loaded_torch, require_version

# A child of this process has none of a framework's threads.
FIRST_PROCESS = os.getpid()

_TITLES = {"torch": "PyTorch", "jax": "JAX", "paddle": "Paddle", "cupy": "CuPy"}
_COMPANIONS = {"jaxlib": "jax", "cupyx": "cupy"}
_FRAMEWORK_OF_TYPE: dict[type, str] = {}
_BRIDGES: dict[str, ModuleType] = {}


def bridge_for(key: str, arguments: Sequence[Any], out: Any = None) -> ModuleType | None:
    torch = loaded_torch()
    is_compiling = torch is not None and torch.compiler.is_dynamo_compiling()
    if is_compiling and _compile_bridge().has_tensor([*arguments, out]):
        return _compile_bridge()
    found = "" if out is None else _framework_of(out)
    for value in arguments:
        own = _FRAMEWORK_OF_TYPE.get(type(value))
        if own is None:
            own = _framework_of(value)
        if own and own != found:
            if found:
                _refuse_mixture(key, arguments, out)
            found = own
    if found and found not in _BRIDGES:
        _BRIDGES[found] = _import_bridge(found)
    return _BRIDGES.get(found)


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


def _framework_of(value: Any) -> str:
    """Its package's name, or "". A list goes by the first item that has one."""
    if isinstance(value, list | tuple):
        # A list of numbers, or of lists, may be long, and is read as one array.
        if value and isinstance(value[0], list | tuple):
            return _framework_of(value[0])
        holds_arrays = value and hasattr(value[0], "shape")
        return next(filter(None, map(_framework_of, value)), "") if holds_arrays else ""
    kind = type(value)
    if kind not in _FRAMEWORK_OF_TYPE:
        packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
        owners = [_COMPANIONS.get(name, name) for name in packages if hasattr(kind, "shape")]
        # No generator, since Paddle's to_static rewrites this source, and would lose its closure.
        _FRAMEWORK_OF_TYPE[kind] = next(filter(owners.__contains__, _TITLES), "")
    return _FRAMEWORK_OF_TYPE[kind]


def functions_for(tensor: Any) -> ModuleType:
    """The module in which its framework has NumPy's functions."""
    framework = _framework_of(tensor)
    return sys.modules["jax.numpy" if framework == "jax" else framework]


def refuse_other_framework(who: str, name: str, value: Any, framework: str) -> None:
    if (own := _framework_of(value)) not in ("", framework):
        raise TypeError(
            f"{who}: {name} is {_TITLES[own]}'s, but must be {_TITLES[framework]}'s too"
        )


def _refuse_mixture(key: str, arguments: Sequence[Any], out: Any) -> None:
    definition = find(key)
    names = [*definition.input_places, *(slot.name for slot in definition.attributes)]
    first_names: dict[str, str] = {}
    for name, value in [*zip(names, arguments, strict=True), ("out", out)]:
        first_names.setdefault(_framework_of(value), name)
    first, second, *_ = [f"{name} is {_TITLES[own]}'s" for own, name in first_names.items() if own]
    raise TypeError(f"{definition.name}: {second}, but {first}, and a call takes one framework's")
