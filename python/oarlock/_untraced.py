"""Keeping torch.compile out of code that is not about its tensors."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from oarlock._versions import loaded_torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """It would rewrite NumPy's calls as PyTorch's, and lose track of which memory is shared."""
    shielded: list[Callable[Parameters, Result]] = []

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if "torch._dynamo" not in sys.modules or (torch := loaded_torch()) is None:
            return function(*args, **kwargs)
        if not shielded:
            shielded.append(torch.compiler.disable(function))
        return shielded[0](*args, **kwargs)

    return run
