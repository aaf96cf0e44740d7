"""What a model carries to its layers as their mask."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from transformers import masking_utils

from oarlock._libraries import torch_private as private
from oarlock.transformers._pairs import WHO, Pairs
from oarlock.transformers._ranges import hides_none, ranges_of, sight_of
from oarlock.transformers._rule_patterns import Recipe, pairs_of
from oarlock.transformers._rules import Frame, MaskFunction, read_rule
from oarlock.transformers._values import has_values, is_traced
from oarlock.transformers._window import WINDOW

_aten = torch.ops.aten
_COPIES = _aten.alias, _aten.clone, _aten.detach, private.COPY_OPERATOR
_PARTS = "key_range", "key_mask", "sight", "number"


@dataclass(eq=False)
class Mask:
    """A [B, 1, Lq, Lk] mask that is never built. A traced program carries it as it is."""

    shape: tuple[int, ...]
    device: Any
    # Whether the next two say all, so that a layer needs no pattern.
    is_ranges: bool
    key_range: torch.Tensor | None
    key_mask: torch.Tensor | None
    # What a window needs, if the model has one.
    sight: torch.Tensor | None = None
    # A compiler takes a stand-in apart into tensors. The copy that it puts together has no recipe,
    # but finds that of the original by this number.
    number: torch.Tensor | None = None
    recipe: Recipe | None = None
    made_pairs: Pairs | None = None

    ndim = 4
    dtype = torch.bool

    @property
    def pairs(self) -> Pairs:
        if self.made_pairs is None:
            self.made_pairs = self._find_pairs()
        return self.made_pairs

    def _find_pairs(self) -> Pairs:
        if self.recipe is not None:
            return pairs_of(self.recipe)
        original = None if self.number is None else _ORIGINALS.get(int(self.number))
        if original is None:
            raise NotImplementedError(
                f"{WHO}: this layer needs a pattern, but has only a compiled program's copy of a "
                "mask that is gone"
            )
        return original.sliced(2, slice(original.shape[2] - self.shape[2], None)).pairs

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Mask:
        """Its layers take it to their own device."""
        types = [own for own in (*args, *kwargs.values()) if isinstance(own, torch.dtype)]
        return self if all(own is torch.bool for own in types) else _refuse("to")

    def contiguous(self) -> Mask:
        return self

    def __getitem__(self, index: Any) -> Mask:
        parts = index if isinstance(index, tuple) else (index,)
        if parts[0] is Ellipsis:
            parts = (slice(None),) * (5 - len(parts)) + parts[1:]
        mask = self
        for axis, part in enumerate(parts):
            mask = mask.sliced(axis, part) if isinstance(part, slice) else _refuse("indexing")
        return mask

    def sliced(self, axis: int, taken: slice) -> Mask:
        """A model may take all of it, or its last rows."""
        length = self.shape[axis]
        is_to_end = taken.step in (None, 1) and (taken.stop is None or taken.stop >= length)
        first = taken.start or 0
        first = max(first + length, 0) if first < 0 else first
        if is_to_end and first == 0:
            return self
        if not is_to_end or axis != 2 or first >= length:
            _refuse("slicing")
        return replace(
            self,
            shape=(*self.shape[:2], length - first, self.shape[3]),
            key_range=None if self.key_range is None else self.key_range[..., first:, :],
            sight=None if self.sight is None else self.sight[..., first:, :],
            recipe=None if self.recipe is None else self.recipe.from_row(first),
            made_pairs=None,
        )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(getattr(function, "__name__", function))


_ORIGINALS: weakref.WeakValueDictionary[int, Mask] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class MaskStandIn(torch.Tensor):  # type: ignore[misc]
    """A Mask as the tensor that models expect. It can be an input of a compiled program."""

    __torch_function__ = private.NO_TORCH_FUNCTION

    def __new__(cls, mask: Mask) -> Any:
        return private.make_wrapper(cls, mask.shape, dtype=torch.bool, device=mask.device)

    def __init__(self, mask: Mask) -> None:
        self.mask = mask
        self.is_ranges, self.number = mask.is_ranges, mask.number
        self.key_range, self.key_mask, self.sight = mask.key_range, mask.key_mask, mask.sight

    @property
    def pairs(self) -> Pairs:
        return self.mask.pairs

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return [name for name in _PARTS if getattr(self, name) is not None], self.is_ranges

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], is_ranges: bool, shape: Any, _: Any) -> Any:
        device = next((own.device for own in parts.values()), "cpu")
        tensors: Any = (parts.get(name) for name in _PARTS)
        return MaskStandIn(Mask(tuple(shape), device, is_ranges, *tensors))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, options = args[0], kwargs or {}
        if op.overloadpacket in _COPIES and options.get("dtype") in (None, torch.bool):
            device = options.get("device", own.device)
            return cls(own.mask if device == own.device else replace(own.mask, device=device))
        if op is _aten.slice.Tensor:
            bounds = [*args[2:], None, None]
            return cls(own.mask.sliced(args[1] % 4, slice(*bounds[:3])))
        _refuse(op)

    def __repr__(self) -> str:
        return f"MaskStandIn({list(self.shape)})"


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    config: Any = None,
    **_: Any,
) -> Any:
    if isinstance(attention_mask, Mask):  # An outer model has made it.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"{WHO}: attention_mask is {list(attention_mask.shape)}, but must be [B, Lk] or "
            "[B, H, Lq, Lk]"
        )
    traced = is_traced()
    # A static cache goes on to change its offset in place.
    first_query = q_offset + 0 if traced else int(q_offset)
    frame = Frame(
        batch_size, q_length, kv_length, first_query, kv_offset if traced else int(kv_offset)
    )
    rule = read_rule(mask_function)
    is_real = _real_tokens(attention_mask, frame)
    tokens = None if attention_mask is None else attention_mask.shape[1]
    function = mask_function if rule is None else None
    recipe = Recipe(frame, rule, function, use_vmap, device, is_real, tokens)
    # The steps of a static cache must all look alike to a compiler.
    is_free = not traced and not isinstance(q_offset, torch.Tensor)
    mask = mask_of(recipe, getattr(config, WINDOW, None) is not None, is_free)
    if traced:
        return mask
    number = next(_NUMBERS)
    mask.number = torch.full((), number, device=device)
    _ORIGINALS[number] = mask
    return MaskStandIn(mask)


def mask_of(recipe: Recipe, with_sight: bool, may_skip_ranges: bool = False) -> Mask:
    frame, rule, is_real, device = recipe.frame, recipe.rule, recipe.is_real, recipe.device
    sees_all = may_skip_ranges and rule is not None and hides_none(rule, frame)
    return Mask(
        (frame.batch, 1, frame.queries, frame.keys),
        device,
        rule is not None,
        None if rule is None or sees_all else ranges_of(rule, frame, device),
        None if is_real is None else is_real.narrow(1, frame.first_key, frame.keys),
        sight_of(rule, frame, is_real, device) if with_sight and rule is not None else None,
        recipe=recipe,
    )


def _real_tokens(padding_mask: torch.Tensor | None, frame: Frame) -> torch.Tensor | None:
    """[B, L], up to the last key, or None if no key is padding."""
    if padding_mask is None:
        return None
    missing = frame.first_key + frame.keys - padding_mask.shape[1]
    if has_values(padding_mask) and missing <= 0 and padding_mask.all():
        return None
    # It is a copy too, since the caller may refill its mask before the backward pass.
    return torch.nn.functional.pad(padding_mask, (0, missing))


def _refuse(operation: Any) -> NoReturn:
    raise NotImplementedError(
        f"{WHO}: this model works on attention_mask itself ({operation}), but no such mask is built"
    )
