"""From one of transformers' mask functions to a pattern.

Its own functions are known by their code, and cost time linear in the length. Any other is
evaluated, a few rows at a time.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

from oarlock._prepared.pattern import Pattern, from_runs
from oarlock.transformers._pairs import FAR, band
from oarlock.transformers._values import values_of

MaskFunction = Callable[..., Any]

_CELLS_AT_A_TIME = 1 << 22


@dataclass(frozen=True)
class Frame:
    """The queries and keys of one pass, and the position of the first of each."""

    batch: int
    queries: int
    keys: int
    first_query: int
    first_key: int


class _UnknownError(Exception):
    pass


def pattern_of(function: MaskFunction, frame: Frame, use_vmap: bool, device: Any) -> Pattern:
    """Without a static cache's empty places, so that the last query lines up with the last key."""
    reached = max(frame.first_query + frame.queries - frame.first_key, 0)
    if reached < frame.keys and _is_causal(function):
        frame = replace(frame, keys=reached)
    try:
        return _translate(function, frame, is_renumbered=False)
    except _UnknownError:
        pattern = _evaluate(function, frame, use_vmap, device)
    if reached < frame.keys and (pattern.used_keys() < reached).all():
        return pattern.select(np.arange(frame.queries), np.arange(reached))
    return pattern


def packed_numbers(function: MaskFunction) -> NDArray[Any] | None:
    """[B, L], which tells each token's text, if the function keeps packed sequences apart."""
    match _read(function):
        case "packed_sequence_mask_function", {"packed_sequence_mask": numbers}:
            return values_of("position_ids", numbers)
        case "and_masks" | "or_masks", {"mask_functions": parts}:
            return next((own for own in map(packed_numbers, parts) if own is not None), None)
    return None


def _read(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of what made the function, if that is transformers' own, and what it was given."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return "", {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    given = dict(zip(function.__code__.co_freevars, values, strict=True))
    return function.__qualname__.partition(".")[0], given


def _is_causal(function: MaskFunction) -> bool:
    name, given = _read(function)
    if name == "and_masks":
        return any(map(_is_causal, given["mask_functions"]))
    return name == "causal_mask_function"


def _translate(function: MaskFunction, frame: Frame, is_renumbered: bool) -> Pattern:
    match _read(function):
        case "causal_mask_function", _:
            return _band(frame, FAR, 0)
        case "bidirectional_mask_function", _:
            return band(frame.queries, frame.keys, FAR, FAR)
        case "sliding_window_overlay", {"sliding_window": int(size)}:
            return _band(frame, size - 1, FAR)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)}:
            return _band(frame, size, size)
        case "and_masks", {"mask_functions": [_, *_] as parts}:
            return _intersection(*(_translate(part, frame, is_renumbered) for part in parts))
        case "packed_sequence_mask_function", {"packed_sequence_mask": numbers}:
            return _groups(frame, values_of("position_ids", numbers))
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            # It comes with the rule above, and within a sequence it moves all positions alike.
            return _translate(inner, frame, is_renumbered=True)
        case "chunked_overlay", {"chunk_size": size, "left_padding": padding} if not is_renumbered:
            positions = np.arange(frame.first_key + frame.keys)
            starts = values_of("attention_mask", padding)[:, None]
            return _groups(frame, (positions - starts) // size)
    raise _UnknownError


@functools.lru_cache(maxsize=4)
def _intersection(*patterns: Pattern) -> Pattern:
    return functools.reduce(operator.and_, patterns)


def _band(frame: Frame, left: int, right: int) -> Pattern:
    last_key_ahead = (frame.first_key + frame.keys) - (frame.first_query + frame.queries)
    left, right = left + last_key_ahead, right - last_key_ahead
    if min(left, right) < 0:
        raise _UnknownError
    return band(frame.queries, frame.keys, left, right)


def _groups(frame: Frame, numbers: NDArray[Any]) -> Pattern:
    """The pairs whose positions have the same number. Those are [B, positions], and rise."""
    ends = frame.first_query + frame.queries, frame.first_key + frame.keys
    if numbers.size == 0 or numbers.shape[1] < max(ends) or (np.diff(numbers) < 0).any():
        raise _UnknownError
    documents = [Pattern.documents(np.unique(row, return_counts=True)[1]) for row in numbers]
    return Pattern.stack(Pattern.stack([item]) for item in documents).select(
        np.arange(frame.first_query, ends[0]), np.arange(frame.first_key, ends[1])
    )


def _evaluate(function: MaskFunction, frame: Frame, use_vmap: bool, device: Any) -> Pattern:
    rows = max(_CELLS_AT_A_TIME // max(frame.batch * frame.keys, 1), 1)
    items: list[list[Pattern]] = [[] for _ in range(frame.batch)]
    for first in range(0, frame.queries, rows):
        mask: torch.Tensor = masking_utils.sdpa_mask(
            batch_size=frame.batch,
            q_length=min(rows, frame.queries - first),
            kv_length=frame.keys,
            q_offset=frame.first_query + first,
            kv_offset=frame.first_key,
            mask_function=function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        for blocks, own in zip(
            items, values_of("the model's rule for its mask", mask), strict=True
        ):
            blocks.append(Pattern.from_mask(own))
    counts, runs = [np.zeros(1, np.int64)], [np.zeros((0, 3), np.int32)]
    for block in (block for blocks in items for block in blocks):
        offsets, own_runs = block._core.to_runs()
        counts.append(np.diff(offsets))
        runs.append(own_runs)
    shape = frame.batch, 1, frame.queries, frame.keys
    return from_runs(np.concatenate(counts).cumsum(), np.concatenate(runs), shape)
