"""Keeping torch.compile and Paddle's to_static out of code that is not about their tensors."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from oarlock._libraries.loaded import loaded_torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """They would rewrite NumPy's calls as their own, and lose track of which memory is shared."""
    shielded: list[Callable[Parameters, Result]] = []

    @functools.wraps(function)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        target = function
        if "torch._dynamo" in sys.modules and (torch := loaded_torch()) is not None:
            if not shielded:
                shielded.append(torch.compiler.disable(function))
            target = shielded[0]
        if "paddle.jit.marker" in sys.modules:
            from oarlock._libraries import paddle_tracing

            return cast(Result, paddle_tracing.run_dynamically(target, *args, **kwargs))
        return target(*args, **kwargs)

    return run
