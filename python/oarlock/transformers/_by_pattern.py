"""Attention for a layer that has a pattern, a bias or a dense mask."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from oarlock._ops.attention import sparse_attention
from oarlock.transformers._dense import read_dense
from oarlock.transformers._guards import pattern_for, sight_for
from oarlock.transformers._masks import Mask, MaskStandIn
from oarlock.transformers._pairs import CALL_PATTERN, FAR, WHO, CallPattern, Pairs, band
from oarlock.transformers._texts import Starts, starts_of_ends
from oarlock.transformers._values import values_of


@dataclass(frozen=True)
class _GivenStarts:
    """Equal ones are one key, so the layers of a pass share what is made from them."""

    starts: Starts

    def __call__(self) -> Starts:
        return self.starts


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_by_pattern(
    layer: torch.nn.Module,
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    mask: Any,
    is_causal: bool,
    position_bias: torch.Tensor | None,
    key_ends: torch.Tensor | None,
    given: Any,
    options: dict[str, Any],
) -> tuple[torch.Tensor, torch.Tensor]:
    """`key_ends` is `cu_seq_lens_k`, whose ranges are among the options."""
    if not isinstance(given, CallPattern | None):
        raise NotImplementedError(
            f"{WHO}: {CALL_PATTERN} must be given to a model that is on Oarlock, not to one of "
            "its layers: call use_oarlock on the model"
        )
    query, key, value = tensors
    pairs = _read_mask(mask, query.shape[-2], key.shape[-2], is_causal)
    if key_ends is not None:
        starts = starts_of_ends(values_of("cu_seq_lens_k", key_ends), key.shape[0], key.shape[-2])
        pairs = replace(pairs, find_starts=_GivenStarts(starts))
    pattern = pattern_for(layer, pairs, given)
    if (keys := pattern.shape[-1]) != key.shape[-2]:
        key, value = key[..., :keys, :], value[..., :keys, :]
    key_mask = pairs.key_mask
    if key_mask is not None:
        key_mask = torch.as_tensor(key_mask, device=query.device).squeeze(0)
    addends = position_bias, _as_addend(mask, query) if pairs.adds else None
    biases = [
        pairs.gather(pattern, dense).to(query.dtype) for dense in addends if dense is not None
    ]
    bias = sum(biases[1:], biases[0]) if biases else None
    results: tuple[torch.Tensor, torch.Tensor] = sparse_attention(
        query, key, value, pattern, key_mask=key_mask, bias=bias, return_lse=True, **options
    )
    return results


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read_sight(
    layer: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, mask: Any, is_causal: bool
) -> torch.Tensor:
    pairs = _read_mask(mask, query.shape[-2], key.shape[-2], is_causal)
    return sight_for(layer, pairs, query.device)


def _read_mask(mask: Any, queries: int, keys: int, is_causal: bool) -> Pairs:
    """As PyTorch's scaled_dot_product_attention would, with `is_causal` only for a missing mask."""
    if mask is None:
        if is_causal and queries > 1:
            return Pairs(band(queries, min(queries, keys), FAR, max(queries - keys, 0)))
        return Pairs(band(queries, keys, FAR, FAR))
    if not isinstance(mask, Mask | MaskStandIn):
        return read_dense(mask, queries)
    if mask.shape[2] == queries:
        return mask.pairs
    if mask.pairs.pattern.shape != (1, keys) or mask.pairs.pattern.nnz != keys:
        raise NotImplementedError(f"{WHO}: attention_mask was made for one query, not {queries}")
    return replace(mask.pairs, pattern=band(queries, keys, FAR, FAR), lines_up=False)


def _as_addend(mask: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    return mask if mask.is_floating_point() else query.new_zeros(()).where(mask, -torch.inf)
