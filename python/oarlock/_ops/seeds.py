"""Dropout's seed, as a number and an array that the kernels add up.

A compiled program holds numbers as constants, so a seed that changes from run to run is an array.
"""

import secrets
import sys
from typing import Any

import numpy as np

from oarlock._arrays.scalars import integer, real
from oarlock._libraries.loaded import loaded_torch


def read_seed(who: str, seed: Any, dropout: Any, model: Any) -> tuple[int | None, Any]:
    """A missing seed is drawn by the library of the array `model`, unless that is None."""
    if (dropout if type(dropout) is float else real(who, "dropout", dropout)) == 0:
        return None, None
    if seed is None:
        return (None, None) if model is None else _draw(who, model)
    # A tuple, as torch.compile cannot trace a union of NumPy's types.
    if isinstance(seed, (np.ndarray, np.generic)) and seed.ndim == 0:
        seed = seed.item()
    if not hasattr(seed, "shape"):
        # Generators hand out unsigned words.
        is_high = isinstance(seed, int) and 2**63 <= seed < 2**64
        return integer(who, "seed", seed - 2**64 if is_high else seed), None
    if _is_of(seed, "jax", "Array") and (seed.shape == (2,) or "key" in str(seed.dtype)):
        seed = sys.modules["jax"].random.bits(seed)
    if tuple(seed.shape) != () or "int" not in str(seed.dtype):
        raise TypeError(
            f"{who}: seed is {seed.dtype} of shape {list(seed.shape)}, but must be one integer"
        )
    return 0, seed


def _draw(who: str, model: Any) -> tuple[int, Any]:
    if (torch := loaded_torch()) is not None and isinstance(model, torch.Tensor):
        if not torch.compiler.is_dynamo_compiling():
            return 0, torch.randint(2**62, (), device=model.device)
        from oarlock._frameworks.torch_compile import draw_seed

        return 0, draw_seed(model.device)
    if _is_of(model, "paddle", "Tensor"):
        return sys.modules["paddle"].randint(2**31 - 1).item(), None
    if _is_of(model, "jax", "Array"):
        raise ValueError(f"{who}: seed is missing, but dropout needs one in JAX, such as a key")
    return secrets.randbits(63), None


def _is_of(value: Any, package: str, name: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and isinstance(value, getattr(module, name))
