"""The libraries that Oarlock plugs into, and how old each may be."""

import importlib
import re

# By module: the library's name, and its oldest version that works.
OLDEST = {
    "jax": ("JAX", "0.10"),
    "paddle": ("Paddle", "3.3"),
    "torch": ("PyTorch", "2.10"),
    "transformers": ("transformers", "5.17"),
}


def require_version(module: str) -> None:
    """Call it before anything else of the library is used, which might fail less clearly."""
    title, needed = OLDEST[module]
    found = str(importlib.import_module(module).__version__)
    # Paddle's builds from source are all numbered 0.0.0.
    if (0, 0) < _release(found) < _release(needed):
        raise ImportError(f"oarlock: {title} is version {found}, but must be {needed} or later")


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
