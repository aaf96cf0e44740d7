"""Masks as `key_range`, in PyTorch's own operators, so that they compile and export."""

import itertools
from typing import Any

import torch

from oarlock._libraries import torch_private as private
from oarlock.transformers._pairs import FAR, WHO
from oarlock.transformers._rules import Frame, Rule
from oarlock.transformers._values import has_values, is_traced

_UNSOUND = (
    "oarlock.transformers: cu_seq_lens_q and cu_seq_lens_k must rise from 0 to the number of "
    "tokens in the batch, and a text must start with each row"
)


def ranges_of(rule: Rule, frame: Frame, device: Any) -> torch.Tensor | None:
    """[Lq, 2] or [B, Lq, 2], or None if every query sees every key."""
    if min(rule.left, rule.right) == FAR and rule.texts is None and rule.chunks is None:
        return None
    places = torch.arange(frame.queries, device=device) + frame.first_query
    start, stop = places - rule.left, places + (rule.right + 1)
    if rule.texts is not None:
        texts = rule.texts.contiguous()
        own = texts.index_select(1, places)
        start = start.maximum(torch.searchsorted(texts, own))
        stop = stop.minimum(torch.searchsorted(texts, own, right=True))
    if rule.chunks is not None:
        size, first = rule.chunks
        counted = places if rule.positions is None else rule.positions.index_select(1, places)
        chunk = places - (counted - first[:, None]) % size
        start, stop = start.maximum(chunk), stop.minimum(chunk + size)
    return torch.stack([start, stop], -1) - frame.first_key


def sight_of(rule: Rule, frame: Frame, is_real: torch.Tensor | None, device: Any) -> torch.Tensor:
    """[Lq, 2] or [B, Lq, 2]: among the keys, each query's place and its text's first."""
    places = torch.arange(frame.queries, device=device) + frame.first_query
    starts = torch.zeros_like(places)
    if rule.texts is not None:
        texts = rule.texts.contiguous()
        starts = torch.searchsorted(texts, texts.index_select(1, places))
    if is_real is not None:
        starts = starts.maximum(is_real.int().argmax(1, keepdim=True))
    return torch.stack([places.expand_as(starts), starts], -1) - frame.first_key


def hides_none(rule: Rule, frame: Frame) -> bool:
    """As in a step of causal decoding, which is then spared the ranges."""
    is_plain = rule.left == FAR and rule.texts is None and rule.chunks is None
    return is_plain and frame.first_query + rule.right >= frame.first_key + frame.keys - 1


def up_to(places: torch.Tensor) -> torch.Tensor:
    """For queries that see the keys up to these places."""
    return torch.stack([torch.zeros_like(places), places + 1], -1)


def within_both(one: torch.Tensor | None, other: torch.Tensor | None) -> torch.Tensor | None:
    if one is None or other is None:
        return other if one is None else one
    return torch.stack([one[..., 0].maximum(other[..., 0]), one[..., 1].minimum(other[..., 1])], -1)


def ranges_of_texts(
    ends: tuple[Any, Any], shape: tuple[int, int, int], rule: Rule, device: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """With their sight, from `cu_seq_lens_q` and `_k`, which count through a batch of (B, Lq, Lk).

    For the rule's window, each text's last query lines up with its last key.
    """
    batch, queries, keys = shape
    _check_ends(ends, shape)
    query_ends, key_ends = (own.to(device, torch.int64) for own in ends)
    places = torch.arange(batch * queries, device=device)
    text = torch.searchsorted(query_ends[1:-1].contiguous(), places, right=True)
    start, stop = key_ends[text], key_ends[text + 1]
    own = places + (stop - query_ends[text + 1])
    ranges = torch.stack([start.maximum(own - rule.left), stop.minimum(own + rule.right + 1)], -1)
    sight, rows = torch.stack([own, start], -1), (places // queries * keys)[:, None]
    return (ranges - rows).view(batch, queries, 2), (sight - rows).view(batch, queries, 2)


def _check_ends(ends: tuple[Any, Any], shape: tuple[int, int, int]) -> None:
    batch, *lengths = shape
    names = "cu_seq_lens_q", "cu_seq_lens_k"
    for name, own in zip(names, ends, strict=True):
        if not isinstance(own, torch.Tensor) or own.dtype not in (torch.int32, torch.int64):
            came = own.dtype if isinstance(own, torch.Tensor) else type(own).__name__
            raise TypeError(f"{WHO}: {name} is {came}, but must be a tensor of int32 or int64")
        if own.ndim != 1 or len(own) < 2 or own.shape != ends[0].shape:
            raise ValueError(
                f"{WHO}: {name} is {list(own.shape)}, but it and its partner must be [texts + 1]"
            )
    if not all(map(has_values, ends)):
        if is_traced() and ends[0].is_cpu:
            private.assert_in_program(_are_sound(ends, shape), _UNSOUND)
        return
    values = [own.tolist() for own in ends]
    for name, own, length in zip(names, values, lengths, strict=True):
        if own[0] != 0 or own[-1] != batch * length or own != sorted(own):
            raise ValueError(
                f"{WHO}: {name} is {_abridged(own)}, but must rise from 0 to {batch * length}, as "
                f"the batch has {batch} rows of {length} tokens"
            )
    cuts = set(zip(*values, strict=True))
    for row in range(1, batch):
        if (row * lengths[0], row * lengths[1]) not in cuts:
            raise ValueError(
                f"{WHO}: cu_seq_lens_q is {_abridged(values[0])}, but a text must start with each "
                f"row of the batch, as at {row * lengths[0]}"
            )


def _are_sound(ends: tuple[Any, Any], shape: tuple[int, int, int]) -> torch.Tensor:
    """The same checks, for a program that is being recorded."""
    batch, queries, keys = shape
    rows = torch.arange(batch + 1)[:, None]
    holds = ((ends[0] == rows * queries) & (ends[1] == rows * keys)).any(1).all()
    for own, length in zip(ends, (queries, keys), strict=True):
        holds = holds & (own[0] == 0) & (own[-1] == batch * length) & (own.diff() >= 0).all()
    return holds


def _abridged(values: list[int]) -> str:
    shown = values if len(values) <= 8 else itertools.chain(values[:4], ["..."], values[-3:])
    return f"[{', '.join(map(str, shown))}]"
