"""A way out of the two tracers behind Paddle's `to_static`, neither of which can follow Oarlock."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.jit.marker import force_dynamic
from paddle.jit.sot.utils import no_eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])

# For the tracer that rewrites source.
paddle.jit.ignore_module([sys.modules["oarlock"]])


def dynamic(function: Function) -> Function:
    """The tracer that reads bytecode breaks its graph there, and looks at nothing below."""
    marked: Function = force_dynamic(no_eval_frame(function))
    return marked


@dynamic
def run_dynamically(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
