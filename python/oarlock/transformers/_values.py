"""The values of masks, which are constants even inside the transforms of `torch.func`."""

from typing import Any

import torch
from numpy.typing import NDArray

from oarlock._libraries import torch_private as private


def is_mapped(tensor: torch.Tensor) -> bool:
    """Whether `vmap` gives it other values for each sample."""
    while private.is_functorch_wrapper(tensor):
        if private.is_vmap_wrapper(tensor):
            return True
        tensor = private.unwrap_functorch(tensor)
    return False


def is_traced() -> bool:
    """Whether a program is being recorded, which must not depend on any tensor's values."""
    return bool(torch.compiler.is_compiling() or private.is_tracing())


def has_values(tensor: torch.Tensor) -> bool:
    return not (is_traced() or is_mapped(tensor) or tensor.is_meta)


def values_of(name: str, tensor: torch.Tensor) -> NDArray[Any]:
    """A view where that is possible. NumPy has no bfloat16, so that is widened."""
    if is_mapped(tensor):
        raise NotImplementedError(
            f"oarlock.transformers: vmap maps over {name}, but a pattern is made from it, so it "
            "must be the same for all samples"
        )
    if private.is_exporting() and type(tensor) is not torch.Tensor:
        raise NotImplementedError(
            f"oarlock.transformers: a pattern is made from the values of {name}, so this model "
            "cannot be exported with that input. A window from use_oarlock can"
        )
    with private.without_functorch():
        plain = torch.func.debug_unwrap(tensor).detach().cpu()
        values: NDArray[Any] = (plain.float() if plain.dtype is torch.bfloat16 else plain).numpy()
    return values
