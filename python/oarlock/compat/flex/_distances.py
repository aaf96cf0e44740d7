"""Reading a `score_mod`'s term as a relative bias, where it depends on the distance alone."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.node import map_aggregate

from oarlock._prepared.pattern import Pattern, runs_of
from oarlock.compat.flex._traces import BATCH, HEAD, KEY, QUERY, Node, Trace, broadcast_call

_OF_THE_DIFFERENCE = "sub", "eq", "ne", "lt", "le", "gt", "ge"


def suits_table(trace: Trace, pattern: Pattern) -> bool:
    """Whether the two indices are only ever subtracted from each other, or compared."""
    # A head's term may be infinite at a distance that only other heads have.
    if BATCH in trace.uses or (HEAD in trace.uses and len(pattern.shape) > 2):
        return False
    indices = {node for node in trace.nodes if node.op is None and node.uses & {QUERY, KEY}}
    for node in trace.nodes:
        operands: list[Any] = []
        map_aggregate((node.args, node.kwargs), operands.append)
        used = {own for own in operands if isinstance(own, Node)} & indices
        if used and not (len(used) == len(operands) == 2 and node.name in _OF_THE_DIFFERENCE):
            return False
    return pattern.nnz > 0


def table_of(trace: Trace, pattern: Pattern, heads: int) -> dict[str, Any]:
    """As options of `sparse_attention`. A form's term is its value at a score of 0."""
    zero = torch.zeros_like(trace.nodes[0].example).view(1, 1)
    distances = torch.from_numpy(_distances_in(pattern)).to(zero.device)[None]
    numbers = torch.arange(heads if HEAD in trace.uses else 1, device=zero.device)[:, None]
    pairs = (-distances).clamp(min=0), distances.clamp(min=0)
    terms = broadcast_call(trace.function, zero, distances.new_zeros(1, 1), numbers, *pairs)
    middle = int(distances.abs().max())
    table = zero.new_zeros(len(numbers), 2 * middle + 1)
    return {
        "relative_bias": table.index_copy(1, distances[0] + middle, terms.to(zero.dtype)),
        "positions": tuple(torch.arange(size, device=zero.device) for size in pattern.shape[-2:]),
    }


def _distances_in(pattern: Pattern) -> NDArray[np.int64]:
    """Each key's index less its query's, once. The term may not be defined for others."""
    queries, keys = pattern.shape[-2:]
    offsets, runs = runs_of(pattern)
    starts, counts, steps = runs.astype(np.int64).T
    firsts = starts + queries - np.arange(len(offsets) - 1).repeat(np.diff(offsets)) % queries
    is_there = np.zeros(queries + keys, bool)
    is_there[firsts] = is_there[firsts + (counts - 1) * steps] = True
    # Any two keys make a run, so only longer ones have few steps among them.
    for step in np.unique(steps[counts > 2]):
        own = (steps == step) & (counts > 2)
        size = (len(is_there) // step + 2) * step
        ends = firsts[own] + counts[own] * step
        changes = np.bincount(firsts[own], minlength=size) - np.bincount(ends, minlength=size)
        is_there |= changes.reshape(-1, step).cumsum(0).ravel()[: len(is_there)] > 0
    distances: NDArray[np.int64] = np.flatnonzero(is_there) - queries
    return distances
