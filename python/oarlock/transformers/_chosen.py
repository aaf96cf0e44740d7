"""Layers whose own indexer chooses their keys, and passes `indices` or `block_indices`."""

from typing import Any

import torch

from oarlock.transformers._dense import HIDING_ADDEND
from oarlock.transformers._pairs import NAME, WHO
from oarlock.transformers._values import has_values

# The argument by which the hook below hands on a layer's padding.
TOKEN_COUNTS = "oarlock_token_counts"
# As in _guards.py.
_HOOK = -103


def kept_by_mask(indices: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The [B, G, Lq, n] indices of keys, with padding for those that a dense mask hides."""
    values = mask.take_along_dim(indices.clamp(0, mask.shape[3] - 1).long(), -1)
    keeps = values
    if mask.dtype is not torch.bool:
        is_readable = has_values(mask) and mask.is_cpu
        if is_readable and not mask.requires_grad and not values.any():
            return indices  # As where the mask was made from them.
        keeps = values > HIDING_ADDEND
        if mask.requires_grad or (is_readable and values.where(keeps, 0).any()):
            raise NotImplementedError(
                f"{WHO}: attention_mask adds to the scores of a layer's indices"
            )
    # An index past the keys is left for the operator to refuse.
    return indices.where(keeps | (indices >= mask.shape[3]), -1)


def block_size_of(layer: torch.nn.Module) -> int:
    size = _block_size_if_any(layer)
    if size is None:
        raise NotImplementedError(
            f"{WHO}: {type(layer).__name__} passes block_indices, but has no indexer.block_size"
        )
    return size


def real_keys(layer: torch.nn.Module, counts: Any, keys: int) -> torch.Tensor:
    """[B, Lk], from the mask that a layer takes and then keeps from its attention.

    For each position, that has the number of real tokens before it. Negative numbers come first, in
    place of a static cache's empty places.
    """
    if not isinstance(counts, torch.Tensor) or counts.ndim != 2 or counts.dtype is torch.bool:
        raise NotImplementedError(
            f"{WHO}: {type(layer).__name__} passes block_indices and no mask, so its padding is "
            f'not known: load the model with attn_implementation="{NAME}" after importing '
            "oarlock.transformers, or call its set_attn_implementation"
        )
    places = (torch.arange(keys, device=counts.device) - counts[:, :1]).clamp(
        max=counts.shape[1] - 2
    )
    return counts.gather(1, places + 1) > counts.gather(1, places)


def watch_padding(model: torch.nn.Module) -> None:
    """Hooks the layers that run on Oarlock and choose blocks, and unhooks those that have left."""
    for layer in model.modules():
        if "indexer" not in layer._modules or _block_size_if_any(layer) is None:
            continue
        if getattr(getattr(layer, "config", None), "_attn_implementation", None) == NAME:
            layer._forward_pre_hooks[_HOOK] = hand_on_padding
            layer._forward_pre_hooks_with_kwargs[_HOOK] = True
        else:
            layer._forward_pre_hooks.pop(_HOOK, None)


def hand_on_padding(_: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Pickled models name it."""
    return args, {**kwargs, TOKEN_COUNTS: kwargs.get("attention_mask")}


def _block_size_if_any(layer: torch.nn.Module) -> int | None:
    return getattr(getattr(layer, "indexer", None), "block_size", None)
