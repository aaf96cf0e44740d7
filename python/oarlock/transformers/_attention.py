"""The function that transformers' layers call."""

from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

from oarlock._ops.attention import sparse_attention
from oarlock._ops.selected import selected_attention
from oarlock.transformers._by_pattern import attend_by_pattern, read_sight
from oarlock.transformers._chosen import TOKEN_COUNTS, block_size_of, kept_by_mask, real_keys
from oarlock.transformers._guards import CHOICE, window_of
from oarlock.transformers._masks import Mask, MaskStandIn
from oarlock.transformers._packing import PACKING, Packing
from oarlock.transformers._pairs import CALL_PATTERN, WHO
from oarlock.transformers._ranges import ranges_of_texts, up_to, within_both
from oarlock.transformers._rules import Rule, rule_of_window
from oarlock.transformers._window import Results

_REFUSED = {
    "output_attentions": "no weights are stored",
    "head_mask": "heads are not scaled one by one",
    "read_index": "caches are not paged",
    "block_table": "caches are not paged",
}
_COMPUTES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """[B, H, Lq, D] and [B, Hkv, Lk, D] -> [B, Lq, H, D]. A layer's window comes in its mask."""
    refuse_arguments(others)
    window, given = window_of(module), others.get(CALL_PATTERN)
    # With getattr, a compiled program notices a pattern that comes later.
    has_pattern = getattr(module, CHOICE, None) is not None or given is not None
    needs_pattern = has_pattern or position_bias is not None
    packing: Packing | None = others.get(PACKING)
    if packing is not None:
        attention_mask = packing.mask(others.get("sliding_window"), window is not None)
        if needs_pattern:  # Its positions are those of the padded batch.
            query, key, value = (
                packing.unpack(own.transpose(1, 2)).transpose(1, 2) for own in (query, key, value)
            )
    (batch, _, queries, _), (key_batch, _, keys, _) = query.shape, key.shape
    if batch == 1 != key_batch:  # Learned queries serve the whole batch.
        query = query.expand(key_batch, -1, -1, -1)
    mask, tensors = attention_mask, (query, key, value)
    is_ranges = mask is None or packing is not None or _check_mask(mask, queries, keys)
    if is_causal is None:
        # As in eager attention, a layer with no mask and no such flag sees every key.
        is_causal = mask is None and getattr(module, "is_causal", False)
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "dropout": dropout,
        "compute": compute_for(query),
    }
    sight = getattr(mask, "sight", None)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        rule = _rule_within_texts(mask, is_causal, others.get("sliding_window"))
        ends, shape = (cu_seq_lens_q, cu_seq_lens_k), (key_batch, queries, keys)
        options["key_range"], sight = ranges_of_texts(ends, shape, rule, query.device)
        is_causal = False

    def attend_within(key_range: torch.Tensor | None) -> Results:
        own = {**options, "key_range": within_both(key_range, options.get("key_range"))}
        if is_ranges and not needs_pattern:
            return _attend_by_ranges(tensors, mask, is_causal, packing, own)
        results: Results = attend_by_pattern(
            module, tensors, mask, is_causal, position_bias, cu_seq_lens_k, given, own
        )
        return results

    if indices is not None or block_indices is not None:
        if needs_pattern or window is not None:
            raise NotImplementedError(
                f"{WHO}: {type(module).__name__} chooses its own keys, so it takes neither a "
                "pattern, a window nor a position bias"
            )
        if is_ranges and mask is not None:
            _add_ranges(options, mask, query.device)
        if block_indices is None:
            out, lse = _attend_to_keys(tensors, indices, mask, is_ranges, is_causal, options)
        else:
            out, lse = _attend_to_blocks(module, tensors, block_indices, mask, others, options)
    elif window is None:
        out, lse = attend_within(None)
    else:
        if sight is None and mask is None and queries == keys:
            sight = torch.arange(queries)[:, None] * torch.tensor([1, 0])
        elif sight is None or (packing is None and sight.shape[-2] != queries):
            sight = read_sight(module, query, key, mask, is_causal)
        out, lse = window.attend(attend_within, sight.to(query.device))

    if (sinks := sinks if s_aux is None else s_aux.flatten()) is not None:
        # A sink, which broadcasts to [B, H, Lq, 1], is one more score whose value is zero.
        sinks = sinks.reshape(-1, 1, 1) if sinks.ndim == 1 else sinks
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    out = out.transpose(1, 2)
    return packing.pack(out) if packing is not None and needs_pattern else out.contiguous(), None


def refuse_arguments(others: dict[str, Any]) -> None:
    # Some models keep this argument from their layers, and collect the weights by hooks.
    if "attentions" in (_active_collector.get() or ()):
        others["output_attentions"] = True
    for name, reason in _REFUSED.items():
        if name in others and others[name] is not None and others[name] is not False:
            raise NotImplementedError(f"{WHO}: {name} is not supported, as {reason}")


def _check_mask(mask: Any, queries: int, keys: int) -> bool:
    """Gives whether it is all in a `key_range` and a `key_mask`."""
    is_ours = isinstance(mask, (MaskStandIn, Mask))
    if not is_ours and not isinstance(mask, torch.Tensor):
        raise TypeError(f"{WHO}: attention_mask is a {type(mask).__name__}, but must be a tensor")
    shape = mask.shape
    if len(shape) != 4 or (shape[2] != queries and shape[2] != 1) or shape[3] != keys:
        raise ValueError(
            f"{WHO}: attention_mask is {list(shape)}, but must be [B, H, {queries}, {keys}]"
        )
    return bool(is_ours and mask.is_ranges and (shape[2] == queries or mask.key_range is None))


def _attend_by_ranges(
    tensors: Tensors, mask: Any, is_causal: bool, packing: Packing | None, options: dict[str, Any]
) -> Results:
    queries, device = tensors[0].shape[2], tensors[0].device
    if packing is not None:
        ranges = packing.ranges(within_both(mask.key_range, options["key_range"]))
        options["key_range"] = ranges.to(device)
    elif mask is not None:
        _add_ranges(options, mask, device)
    elif is_causal and queries > 1:
        causal = up_to(torch.arange(queries, device=device))
        options["key_range"] = within_both(causal, options["key_range"])
    results: Results = sparse_attention(*tensors, None, return_lse=True, **options)
    return results


def _add_ranges(options: dict[str, Any], mask: Any, device: torch.device) -> None:
    key_range, key_mask = mask.key_range, mask.key_mask
    if device.type != "cpu" or (key_range is not None and not key_range.is_cpu):
        key_range = None if key_range is None else key_range.to(device)
    if key_mask is not None:
        options["key_mask"] = key_mask.to(device)
    options["key_range"] = within_both(key_range, options.get("key_range"))


def _rule_within_texts(mask: Any, is_causal: bool, window: int | None) -> Rule:
    """What a missing mask would have said, as FlashAttention reads the other arguments."""
    if mask is None:
        return rule_of_window(window, is_causal)
    recipe = getattr(mask.mask if isinstance(mask, MaskStandIn) else mask, "recipe", None)
    rule = None if recipe is None else recipe.rule
    if rule is not None and rule.chunks is not None and rule.texts is None:
        raise NotImplementedError(
            f"{WHO}: this model's chunks would not start with the texts of cu_seq_lens_q: pass "
            "position_ids and use_cache=False too, and no attention_mask"
        )
    return Rule()


def _attend_to_keys(
    tensors: Tensors,
    indices: Any,
    mask: Any,
    is_ranges: bool,
    is_causal: bool,
    options: dict[str, Any],
) -> Results:
    lists = indices[:, None] if indices.ndim == 3 else indices
    if not is_ranges:
        lists = kept_by_mask(lists, mask)
    causal = is_causal and mask is None
    results: Results = selected_attention(
        *tensors, lists, causal=causal, return_lse=True, **options
    )
    return results


def _attend_to_blocks(
    layer: torch.nn.Module,
    tensors: Tensors,
    blocks: torch.Tensor,
    mask: Any,
    others: dict[str, Any],
    options: dict[str, Any],
) -> Results:
    if mask is None:
        if "key_range" in options:
            raise NotImplementedError(
                f"{WHO}: {type(layer).__name__} would choose its blocks across the texts of "
                "cu_seq_lens_q: pass a padded batch"
            )
        options["key_mask"] = real_keys(layer, others.get(TOKEN_COUNTS), tensors[1].shape[2])
        if others.get("cache_position") is not None:
            options["key_range"] = up_to(others["cache_position"])
    elif "key_range" not in options or not getattr(mask, "is_ranges", False):
        raise NotImplementedError(
            f"{WHO}: {type(layer).__name__} passes block_indices with a mask of [B, H, Lq, Lk]"
        )
    results: Results = selected_attention(
        *tensors,
        blocks,
        block_size=block_size_of(layer),
        causal=mask is None,
        return_lse=True,
        **options,
    )
    return results


def compute_for(query: torch.Tensor) -> str | None:
    """As in `sdpa`, a 16-bit model's products take its own type, or else autocast's."""
    if query.dtype not in _COMPUTES:
        return None
    device = query.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return _COMPUTES.get(torch.get_autocast_dtype(device) if is_cast else query.dtype)
