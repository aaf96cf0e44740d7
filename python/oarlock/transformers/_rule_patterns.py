"""From a mask's recipe to a pattern, for the layers that need one.

A rule costs time linear in the length. Any other function is evaluated, a few rows at a time.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

from oarlock._prepared.pattern import Pattern, from_runs
from oarlock.transformers._pairs import Pairs, band
from oarlock.transformers._ranges import ranges_of
from oarlock.transformers._rules import Frame, MaskFunction, Rule, is_causal, packed_numbers
from oarlock.transformers._texts import ONE_TEXT, Starts, starts_after_padding, starts_of_packed
from oarlock.transformers._values import has_values, values_of

_CELLS_AT_A_TIME = 1 << 22


@dataclass(frozen=True, eq=False)
class Recipe:
    frame: Frame
    # It has one of these two.
    rule: Rule | None
    function: Any
    use_vmap: bool
    device: Any
    # [B, L], if some keys are padding, and the length of the mask that the caller gave.
    is_real: torch.Tensor | None
    tokens: int | None

    def from_row(self, first: int) -> Recipe:
        frame = self.frame
        rest = replace(frame, queries=frame.queries - first, first_query=frame.first_query + first)
        return replace(self, frame=rest)


def pairs_of(recipe: Recipe) -> Pairs:
    """Without a static cache's empty places, so that the last query lines up with the last key."""
    frame = recipe.frame
    frame = replace(frame, first_query=int(frame.first_query), first_key=int(frame.first_key))
    tokens = frame.first_query + frame.queries
    reached = max(tokens - frame.first_key, 0)
    ends_early = is_causal(recipe.function) if recipe.rule is None else recipe.rule.right == 0
    if reached < frame.keys and (ends_early or (reached > 0 and tokens == recipe.tokens)):
        frame = replace(frame, keys=reached)
    if recipe.rule is None:
        pattern = _evaluate(recipe.function, frame, recipe.use_vmap, recipe.device)
        if reached < frame.keys and (pattern.used_keys() < reached).all():
            pattern = pattern.select(np.arange(frame.queries), np.arange(reached))
    else:
        pattern = _pattern_of(recipe.rule, frame, recipe.device)
    keys = pattern.shape[-1]
    pairs = Pairs(pattern, first_key=frame.first_key, lines_up=reached == keys)
    is_real = None if recipe.is_real is None else recipe.is_real[:, : frame.first_key + keys]
    if is_real is not None and has_values(is_real) and is_real.all():
        is_real = None
    if is_real is not None:
        pairs.key_mask = is_real[:, frame.first_key :]
    pairs.find_starts = functools.cache(
        functools.partial(_find_starts, recipe.rule, recipe.function, is_real)
    )
    return pairs


def _find_starts(rule: Rule | None, function: Any, is_real: torch.Tensor | None) -> Starts:
    """transformers looks for packed sequences only where it is given no mask."""
    if is_real is not None:
        return starts_after_padding(values_of("attention_mask", is_real))
    numbers = packed_numbers(function) if rule is None else rule.texts
    return ONE_TEXT if numbers is None else starts_of_packed(values_of("position_ids", numbers))


def _pattern_of(rule: Rule, frame: Frame, device: Any) -> Pattern:
    """A band is the same from step to step, and so keeps its plan."""
    last_key_ahead = (frame.first_key + frame.keys) - (frame.first_query + frame.queries)
    left, right = rule.left + last_key_ahead, rule.right - last_key_ahead
    if rule.texts is None and rule.chunks is None and min(left, right) >= 0:
        return band(frame.queries, frame.keys, left, right)
    ranges = values_of("attention_mask or position_ids", ranges_of(rule, frame, device))
    bounds = ranges.clip(0, frame.keys).astype(np.int32)
    shape = (len(bounds), 1) if bounds.ndim == 3 else ()
    return _of_ranges(bounds.tobytes(), (*shape, frame.queries, frame.keys))


@functools.lru_cache(maxsize=4)
def _of_ranges(packed: bytes, shape: tuple[int, ...]) -> Pattern:
    start, stop = np.frombuffer(packed, np.int32).reshape(-1, 2).T
    has_keys: NDArray[np.bool_] = start < stop
    runs = np.stack([start, stop - start, np.ones_like(start)], -1)[has_keys]
    return from_runs(np.concatenate([[0], has_keys.cumsum()]), runs, shape)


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
