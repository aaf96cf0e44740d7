"""Keeping torch.compile out of code that is not about its tensors."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """It would rewrite NumPy's calls as PyTorch's, and lose track of which memory is shared."""
    shielded: list[Callable[Parameters, Result]] = []

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not shielded:
            shielded.append(sys.modules["torch"].compiler.disable(function))
        return shielded[0](*args, **kwargs)

    return run
