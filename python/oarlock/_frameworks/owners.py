"""Which framework a value belongs to."""

import os
import sys
from types import ModuleType
from typing import Any

# A child of this process has none of a framework's threads.
FIRST_PROCESS = os.getpid()

TITLES = {"torch": "PyTorch", "jax": "JAX", "paddle": "Paddle", "cupy": "CuPy"}
FRAMEWORK_OF_TYPE: dict[type, str] = {}
_COMPANIONS = {"jaxlib": "jax", "cupyx": "cupy"}


def framework_of(value: Any) -> str:
    """Its package's name, or "". A list goes by the first item that has one."""
    if isinstance(value, list | tuple):
        # A list of numbers, or of lists, may be long, and is read as one array.
        if value and isinstance(value[0], list | tuple):
            return framework_of(value[0])
        holds_arrays = value and hasattr(value[0], "shape")
        return next(filter(None, map(framework_of, value)), "") if holds_arrays else ""
    kind = type(value)
    if kind not in FRAMEWORK_OF_TYPE:
        packages = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
        owners = [_COMPANIONS.get(name, name) for name in packages if hasattr(kind, "shape")]
        # No generator, since Paddle's to_static rewrites this source, and would lose its closure.
        FRAMEWORK_OF_TYPE[kind] = next(filter(owners.__contains__, TITLES), "")
    return FRAMEWORK_OF_TYPE[kind]


def functions_for(tensor: Any) -> ModuleType:
    """The module in which its framework has NumPy's functions."""
    framework = framework_of(tensor)
    return sys.modules["jax.numpy" if framework == "jax" else framework]
