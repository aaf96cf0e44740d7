"""Reading a `score_mod`'s term as a relative bias, where it depends on the distance alone."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch.fx.node import map_aggregate

from oarlock._prepared.pattern import Pattern, runs_of
from oarlock.compat.flex._traces import BATCH, HEAD, KEY, QUERY, Node, Trace, broadcast_call

_OF_THE_DIFFERENCE = "sub", "eq", "ne", "lt", "le", "gt", "ge"
_HOLD_INDICES = torch.int32, torch.int64, torch.float32, torch.float64
_INDICES = frozenset((QUERY, KEY))
_known_distances: WeakKeyDictionary[Pattern, NDArray[np.int64]] = WeakKeyDictionary()


def suits_table(trace: Trace, pattern: Pattern) -> bool:
    """Whether the two indices, but for constant offsets, are only subtracted or compared."""
    # A head's term may be infinite at a distance that only other heads have.
    if BATCH in trace.uses or (HEAD in trace.uses and len(pattern.shape) > 2):
        return False
    # For each node that is an index but for an offset, which one it is.
    sides: dict[Node, frozenset[str]] = {}
    for node in trace.nodes:
        operands: list[Any] = []
        map_aggregate(node.args, operands.append)
        used = [own for own in operands if isinstance(own, Node) and own in sides]
        if (node.op is None and node.uses & _INDICES) or (used and _shifts(node, used)):
            sides[node] = node.uses & _INDICES
        elif used and not _takes_difference(node, {sides[own] for own in used}):
            return False
    return pattern.nnz > 0


def _takes_difference(node: Node, sides: set[frozenset[str]]) -> bool:
    is_plain = len(sides) == len(node.args) == 2 and not node.kwargs
    return is_plain and node.name in _OF_THE_DIFFERENCE


def _shifts(node: Node, indices: list[Node]) -> bool:
    if len(indices) > 1 or node.example.dtype not in _HOLD_INDICES or "alpha" in node.kwargs:
        return False
    others = [own for own in node.args if isinstance(own, Node) and own is not indices[0]]
    if len(node.args) > 2 or any(own.uses for own in others):
        return False
    return node.name == "add" or (node.name in ("sub", "_to_copy") and node.args[0] is indices[0])


def table_of(trace: Trace, pattern: Pattern, heads: int) -> dict[str, Any]:
    """As options of `sparse_attention`. A form's term is its value at a score of 0."""
    zero = torch.zeros_like(trace.nodes[0].example).view(1, 1)
    if pattern not in _known_distances:
        _known_distances[pattern] = _distances_in(pattern)
    distances = torch.from_numpy(_known_distances[pattern]).to(zero.device)[None]
    numbers = torch.arange(heads if HEAD in trace.uses else 1, device=zero.device)[:, None]
    pairs = (-distances).clamp(min=0), distances.clamp(min=0)
    terms = broadcast_call(trace.function, zero, distances.new_zeros(1, 1), numbers, *pairs)
    middle = int(distances.abs().max())
    table = zero.new_zeros(len(numbers), 2 * middle + 1)
    options = {"relative_bias": table.index_copy(1, distances[0] + middle, terms.to(zero.dtype))}
    if pattern.shape[-2] == pattern.shape[-1]:
        return options
    positions = tuple(torch.arange(size, device=zero.device) for size in pattern.shape[-2:])
    return options | {"positions": positions}


def _distances_in(pattern: Pattern) -> NDArray[np.int64]:
    """Each key's index less its query's, once. The term may not be defined for others."""
    queries, keys = pattern.shape[-2:]
    offsets, runs = runs_of(pattern)
    starts, counts, steps = runs.astype(np.int64).T
    firsts = starts + queries - np.arange(len(offsets) - 1).repeat(np.diff(offsets)) % queries
    is_there = np.zeros(queries + keys, bool)
    kinds, kind_of_run = np.unique(steps, return_inverse=True)
    is_common = np.bincount(kind_of_run, counts) > len(is_there)
    # The runs of a step that has few keys are listed, and the others counted by their ends.
    rare = np.flatnonzero(~is_common[kind_of_run])
    run = rare.repeat(counts[rare])
    within = np.arange(len(run)) - (counts[rare].cumsum() - counts[rare]).repeat(counts[rare])
    is_there[firsts[run] + within * steps[run]] = True
    for step in kinds[is_common]:
        own = steps == step
        size = (len(is_there) // step + 2) * step
        ends = firsts[own] + counts[own] * step
        changes = np.bincount(firsts[own], minlength=size) - np.bincount(ends, minlength=size)
        is_there |= changes.reshape(-1, step).cumsum(0).ravel()[: len(is_there)] > 0
    distances: NDArray[np.int64] = np.flatnonzero(is_there) - queries
    return distances
