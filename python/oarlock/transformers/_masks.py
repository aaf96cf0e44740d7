"""What a model carries to its layers as their mask, and how a layer reads whatever comes."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch
from transformers import masking_utils

from oarlock._libraries import torch_private as private
from oarlock.transformers._dense import read_dense
from oarlock.transformers._pairs import FAR, WHO, Pairs, band
from oarlock.transformers._rules import Frame, MaskFunction, packed_numbers, pattern_of
from oarlock.transformers._texts import ONE_TEXT, Starts, starts_after_padding, starts_of_packed
from oarlock.transformers._values import is_mapped, values_of

_aten = torch.ops.aten
_COPIES = _aten.alias, _aten.clone, _aten.detach, private.COPY_OPERATOR


class MaskStandIn(torch.Tensor):  # type: ignore[misc]
    """It has the shape of the [B, 1, Lq, Lk] mask that models expect, but no memory."""

    pairs: Pairs
    __torch_function__ = private.NO_TORCH_FUNCTION

    def __new__(cls, pairs: Pairs, shape: tuple[int, ...], device: Any) -> Any:
        mask = private.make_wrapper(cls, shape, dtype=torch.bool, device=device)
        mask.pairs = pairs
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask, options = args[0], kwargs or {}
        if op.overloadpacket in _COPIES and options.get("dtype") in (None, torch.bool):
            return cls(mask.pairs, mask.shape, options.get("device", mask.device))
        if op is _aten.slice.Tensor:
            dim, taken = args[1] % 4, slice(*args[2:])
            kept = range(mask.shape[dim])[taken]
            if len(kept) == mask.shape[dim]:
                return cls(mask.pairs, mask.shape, mask.device)
            if dim == 2 and kept == range(mask.shape[2] - len(kept), mask.shape[2]):
                return mask._last_rows(kept)
        raise NotImplementedError(
            f"{WHO}: this model works on attention_mask itself ({op}), but no such mask is built"
        )

    def _last_rows(self, rows: range) -> torch.Tensor:
        whole = self.pairs.pattern
        pairs = replace(self.pairs, pattern=whole.select(rows, range(whole.shape[-1])))
        return MaskStandIn(pairs, (*self.shape[:2], len(rows), self.shape[3]), self.device)

    def __repr__(self) -> str:
        return f"MaskStandIn({self.pairs.pattern})"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **_: Any,
) -> torch.Tensor:
    frame = Frame(batch_size, q_length, kv_length, int(q_offset), int(kv_offset))
    tokens = frame.first_query + q_length
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise ValueError(
                f"{WHO}: attention_mask is {list(attention_mask.shape)}, but must be [B, Lk] or "
                "[B, H, Lq, Lk]"
            )
        if frame.first_key < tokens == attention_mask.shape[1] < frame.first_key + kv_length:
            frame = replace(frame, keys=tokens - frame.first_key)  # The cache's rest is empty.
    pattern = pattern_of(mask_function, frame, use_vmap, device)
    keys = pattern.shape[-1]
    pairs = Pairs(pattern, first_key=frame.first_key, lines_up=tokens == frame.first_key + keys)
    is_real = None
    if attention_mask is not None and not _keeps_all(attention_mask, frame.first_key + keys):
        # A copy, since the caller may refill its mask before the backward pass.
        is_real = masking_utils.prepare_padding_mask(attention_mask, keys, frame.first_key).clone()
        pairs.key_mask = is_real.narrow(1, frame.first_key, keys)
    pairs.find_starts = functools.cache(lambda: _find_starts(mask_function, is_real))
    return MaskStandIn(pairs, (batch_size, 1, q_length, kv_length), device)


def _keeps_all(padding_mask: torch.Tensor, keys: int) -> bool:
    return padding_mask.shape[1] >= keys and not is_mapped(padding_mask) and padding_mask.all()


def _find_starts(function: MaskFunction, is_real: torch.Tensor | None) -> Starts:
    """transformers looks for packed sequences only where it is given no mask."""
    if is_real is not None:
        return starts_after_padding(values_of("attention_mask", is_real))
    numbers = packed_numbers(function)
    return ONE_TEXT if numbers is None else starts_of_packed(numbers)


def read_mask(mask: Any, queries: int, keys: int, is_causal: bool) -> Pairs:
    """As PyTorch's scaled_dot_product_attention would, with `is_causal` only for a missing mask."""
    if mask is None:
        if is_causal and queries > 1:
            return Pairs(band(queries, min(queries, keys), FAR, max(queries - keys, 0)))
        return Pairs(band(queries, keys, FAR, FAR))
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"{WHO}: attention_mask is a {type(mask).__name__}, but must be a tensor")
    if mask.ndim != 4 or mask.shape[2] not in (1, queries) or mask.shape[3] != keys:
        raise ValueError(
            f"{WHO}: attention_mask is {list(mask.shape)}, but must be [B, H, {queries}, {keys}]"
        )
    if not isinstance(mask, MaskStandIn):
        return read_dense(mask, queries)
    if mask.shape[2] == queries:
        return mask.pairs
    if mask.pairs.pattern.shape != (1, keys) or mask.pairs.pattern.nnz != keys:
        raise NotImplementedError(f"{WHO}: attention_mask was made for one query, not {queries}")
    return replace(mask.pairs, pattern=band(queries, keys, FAR, FAR), lines_up=False)
