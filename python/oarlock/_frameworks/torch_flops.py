"""What FlopCounterMode counts: the matrix products, as it does for PyTorch's own operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from oarlock._definitions import Definition
from oarlock._frameworks.torch_schema import from_schema
from oarlock._tickets import redeem

Inputs = dict[str, Any]


def _linear(inputs: Inputs) -> int:
    w = inputs["w"][-1] if isinstance(inputs["w"], list) else inputs["w"]
    return 2 * math.prod([*inputs["x"].shape, w.shape[-1]])


def _attention(score_products: int, value_products: int) -> Callable[[Inputs], int]:
    def count(inputs: Inputs) -> int:
        q, k, v = (inputs[name].shape for name in "qkv")
        # A fake token keeps its value only if that is a constant of the program.
        token = getattr(inputs["pattern"][0], "constant", inputs["pattern"][0])
        if token is None:
            pairs = math.prod(q[:-1]) * k[-2]
        else:
            pattern = redeem("sparse_attention", "pattern", token.item())._core
            pairs = pattern.nnz() * math.prod(q[:-2]) // max(math.prod(pattern.shape()[:-2]), 1)
        return int(2 * pairs * (score_products * q[-1] + value_products * v[-1]))

    return count


_COUNTS: dict[str, Callable[[Inputs], int]] = {
    "linear": _linear,
    "linear_backward": lambda inputs: 2 * _linear(inputs),
    "sparse_attention": _attention(1, 1),
    "sparse_attention_backward": _attention(3, 2),
}


def register_flops(definition: Definition, operator: Any, library: torch.library.Library) -> None:
    if (count := _COUNTS.get(definition.key)) is None:
        return

    def formula(*values: Any, **_: Any) -> int:
        inputs = from_schema(definition, values).inputs
        return count(dict(zip(definition.input_places, inputs, strict=True)))

    def run(mode: Any, function: Any, types: Any, values: Sequence[Any], options: Any) -> Any:
        # A counter copies the formulas when it is made, which may be before our first call.
        mode.counter.flop_registry.setdefault(operator.overloadpacket, formula)
        return mode.__torch_dispatch__(function, types, values, options)

    flop_counter.register_flop_formula(operator.overloadpacket, get_raw=True)(formula)
    torch.library.register_torch_dispatch(operator, flop_counter._FlopCounterMode, run, lib=library)
