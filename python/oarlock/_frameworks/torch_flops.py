"""What FlopCounterMode counts: the matrix products, as it does for PyTorch's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from oarlock._frameworks.torch_schema import LIBRARY
from oarlock._libraries.torch_private import flop_counting_mode


def register_flops(operator: Any, formula: Callable[..., int]) -> None:
    def run(mode: Any, function: Any, types: Any, values: Sequence[Any], options: Any) -> Any:
        # A counter copies the formulas when it is made, which may be before our first call.
        mode.counter.flop_registry.setdefault(operator.overloadpacket, formula)
        return mode.__torch_dispatch__(function, types, values, options)

    flop_counter.register_flop_formula(operator.overloadpacket, get_raw=True)(formula)
    torch.library.register_torch_dispatch(operator, flop_counting_mode(), run, lib=LIBRARY)
