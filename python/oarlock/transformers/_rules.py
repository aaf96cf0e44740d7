"""Reading one of transformers' mask functions as data, which torch.compile can trace too.

Its own functions are known by their names and by what they were given. Nothing else here relies
on its private code, and a function that is not recognised is still right, only slower.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import masking_utils

from oarlock.transformers._pairs import FAR
from oarlock.transformers._values import has_values

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Frame:
    """The queries and keys of one pass, and the position of the first of each."""

    batch: int
    queries: int
    keys: int
    # While a program is traced, a static cache's is a tensor.
    first_query: Any
    first_key: int


@dataclass(frozen=True, eq=False)
class Rule:
    """A mask in which each query sees one stretch of keys."""

    # How far a query sees on each side.
    left: int = FAR
    right: int = FAR
    # [B, L], a rising number for each packed text, and each token's position in its text.
    texts: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    # The size of the chunks that attention stays within, and [B], where the first one starts.
    chunks: tuple[int, torch.Tensor] | None = None


def read_rule(function: MaskFunction) -> Rule | None:
    """None unless it is made of causal masks, windows, chunks and packed texts."""
    rule = _narrowed(Rule(), function)
    # Only within a text are the positions all moved alike.
    return None if rule is None or (rule.positions is not None and rule.texts is None) else rule


def packed_numbers(function: MaskFunction) -> torch.Tensor | None:
    """[B, L], which tells each token's text, if the function keeps packed sequences apart."""
    name, given = _read(function)
    for part in given["mask_functions"] if name in ("and_masks", "or_masks") else ():
        if (numbers := packed_numbers(part)) is not None:
            return numbers
    return given.get("packed_sequence_mask")


def is_causal(function: MaskFunction) -> bool:
    name, given = _read(function)
    if name == "and_masks":
        return any(map(is_causal, given["mask_functions"]))
    return name == "causal_mask_function"


def _read(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of what made the function, if that is transformers' own, and what it was given."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return "", {}
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    given = dict(zip(function.__code__.co_freevars, values, strict=True))
    return function.__qualname__.partition(".")[0], given


def _narrowed(rule: Rule, function: MaskFunction) -> Rule | None:
    name, given = _read(function)
    size = given.get("sliding_window")
    if name == "bidirectional_mask_function":
        return rule
    if name == "causal_mask_function":
        return replace(rule, right=0)
    if name == "sliding_window_overlay" and isinstance(size, int):
        return replace(rule, left=min(rule.left, size - 1))
    if name == "sliding_window_bidirectional_overlay" and isinstance(size, int):
        return replace(rule, left=min(rule.left, size), right=min(rule.right, size))
    if name == "chunked_overlay" and rule.chunks is None:
        return replace(rule, chunks=(given["chunk_size"], given["left_padding"]))
    if name == "packed_sequence_mask_function" and rule.texts is None:
        texts = given["packed_sequence_mask"]
        return replace(rule, texts=texts) if _may_rise(texts) else None
    if name == "remap_positions_for_packed_sequence":
        return _narrowed(replace(rule, positions=given["position_ids"]), given["mask_function"])
    if name != "and_masks":
        return None
    whole: Rule | None = rule
    for part in given["mask_functions"]:
        whole = None if whole is None else _narrowed(whole, part)
    return whole


def _may_rise(texts: torch.Tensor) -> bool:
    """transformers' own numbers do. Where their values can be seen, that is checked."""
    return not has_values(texts) or bool((texts.diff() >= 0).all())


def rule_of_window(sliding_window: int | None, is_causal: bool) -> Rule:
    """As FlashAttention reads a layer's arguments."""
    reach = FAR if sliding_window is None else sliding_window - 1
    return Rule(left=reach, right=0 if is_causal else reach)
