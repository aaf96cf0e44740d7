"""The bridge as torch.compile's front end sees it: one function that it does not look inside.

The back end then traces through that, down to the custom operators.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from oarlock._frameworks import torch_any_arrays, torch_bridge
from oarlock._frameworks.calls import OBJECTS, Claim
from oarlock._sparse import is_sparse
from oarlock._tickets import give_tickets_tensors


def _token_tensor(token: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_dlpack(token)


give_tickets_tensors(_token_tensor)


def has_tensor(values: Sequence[Any]) -> bool:
    return any(
        has_tensor(x) if isinstance(x, (list, tuple)) else isinstance(x, torch.Tensor)
        for x in values
    )


def call(key: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
    outputs: tuple[Any, ...] = _enter(key, *[_passable(value) for value in arguments])
    return outputs


def combine(key: str, operands: Sequence[Any], out: Any) -> tuple[Any, ...]:
    if out is None and not any(is_sparse(x) for x in operands):
        return call(key, operands)
    return torch_any_arrays.combine(key, operands, out)


def _passable(value: Any) -> Any:
    if isinstance(value, OBJECTS):
        return {"claim": torch_bridge.claim_parts(value._ticket, value._ticket.tensor)}
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(key: str, *values: Any) -> tuple[Any, ...]:
    return torch_bridge.call(key, [Claim(x["claim"]) if isinstance(x, dict) else x for x in values])
