"""A pattern from a function of NumPy's index arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock import _core

# A rule's steps then mostly stay in the cache.
_CELLS_IN_STRIP = 1 << 18


def pattern_of_rule(
    who: str, rule: Callable[[Any, Any], Any], shape: tuple[int, int]
) -> _core.Pattern:
    if not callable(rule):
        raise TypeError(f"{who}: rule is of type {type(rule).__name__}, but must be a function")
    if not all(0 <= size <= _core.MAX_LENGTH for size in shape):
        raise ValueError(
            f"{who}: the shape is {list(shape)}, but each size must be from 0 to {_core.MAX_LENGTH}"
        )
    keys = _read_only(np.arange(shape[1])[None])
    height = max(_CELLS_IN_STRIP // max(shape[1], 1), 1)
    counts, runs = [np.zeros(1, np.int64)], [np.zeros((0, 3), np.int32)]
    for first in range(0, shape[0], height):
        queries = _read_only(np.arange(first, min(first + height, shape[0]))[:, None])
        mask = _as_mask(who, rule(queries, keys), (len(queries), shape[1]))
        offsets, own = _core.Pattern.from_mask(mask).to_runs()
        counts.append(np.diff(offsets))
        runs.append(own)
    return _core.Pattern.from_runs(np.concatenate(counts).cumsum(), np.concatenate(runs), [*shape])


def _read_only(indices: Any) -> Any:
    indices.flags.writeable = False
    return indices


def _as_mask(who: str, result: Any, shape: tuple[int, int]) -> Any:
    mask = np.asarray(result)
    if mask.dtype != np.bool_:
        kind = type(result).__name__ if mask.dtype == object else mask.dtype
        raise TypeError(f"{who}: rule returned {kind}, but must return booleans")
    fits = all(own in (1, size) for own, size in zip(mask.shape, shape, strict=False))
    if mask.ndim not in (0, 2) or not fits:
        raise ValueError(
            f"{who}: rule returned the shape {list(mask.shape)} for queries {[shape[0], 1]} and "
            f"keys {[1, shape[1]]}, but must return {list(shape)}, where either size may be 1"
        )
    return np.broadcast_to(mask, shape)
