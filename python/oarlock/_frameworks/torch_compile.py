"""The bridge as torch.compile's front end sees it: one function that it does not look inside.

The back end then traces through that, down to the custom operators.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from oarlock._calls.arguments import OBJECTS
from oarlock._calls.definitions import Definition, find
from oarlock._calls.on_host import is_eager
from oarlock._frameworks import torch_bridge
from oarlock._frameworks.calls import Claim
from oarlock._frameworks.torch_guards import draw_seeds, snapshot
from oarlock._frameworks.torch_tokens import as_constant, exported_token
from oarlock._libraries.torch_private import is_exporting, is_in_functorch
from oarlock._prepared.tickets import give_tickets_tensors

give_tickets_tensors(as_constant)


def has_tensor(values: Sequence[Any], requiring_grad: bool = False) -> bool:
    return any(
        has_tensor(x, requiring_grad)
        if isinstance(x, (list, tuple))
        else isinstance(x, torch.Tensor) and (not requiring_grad or x.requires_grad)
        for x in values
    )


def call(
    definition: Definition, arguments: Sequence[Any], out: Any, unwanted: tuple[str, ...]
) -> tuple[Any, ...]:
    if is_eager(definition, arguments, out):
        return torch_bridge.call_eagerly(definition, arguments, out, unwanted)
    is_variable = is_in_functorch() or has_tensor(arguments, requiring_grad=True)
    is_saved = torch.is_grad_enabled() and is_variable
    values = [_passable(value, is_saved) for value in arguments]
    outputs: tuple[Any, ...] = _enter(definition.key, unwanted, *values)
    return outputs


def _passable(value: Any, is_saved: bool) -> Any:
    if isinstance(value, OBJECTS):
        token = exported_token(value) if is_exporting() else value._ticket.tensor
        return {"claim": torch_bridge.claim_parts(value._ticket, token)}
    if isinstance(value, (list, tuple)):
        return [_passable(item, is_saved) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    return snapshot(torch.as_tensor(value)) if is_saved else torch.as_tensor(value)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _enter(key: str, unwanted: tuple[str, ...], *values: Any) -> tuple[Any, ...]:
    arguments = [Claim(x["claim"]) if isinstance(x, dict) else x for x in values]
    return torch_bridge.call(find(key), arguments, None, unwanted)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def draw_seed(device: torch.device) -> torch.Tensor:
    """To save memory, a compiler may draw again in the backward pass.

    It puts the generator back first only for a draw that is marked as a checkpoint's are.
    """
    # This keeps two calls apart, and follows vmap's choice of randomness.
    empty = torch.randint(1, (0,), device=device)
    if _is_tracing_both_passes():
        marks = traceback.get_current_meta()
        marks["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        # An earlier checkpoint's result would lose its mark.
        marks["ac_graph_id"] = sys.maxsize
    return draw_seeds(empty)


def _is_tracing_both_passes() -> bool:
    """A program with no backward pass of its own refuses the mark."""
    mode = get_proxy_mode()
    inputs = mode.tracer.graph.find_nodes(op="placeholder") if mode else ()
    return traceback.has_preserved_node_meta() and any("tangents" in x.name for x in inputs)
