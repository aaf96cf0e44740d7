"""The attention layers of Longformer and LED, which do not use transformers' interface.

Pickled models name these classes.
"""

import functools
from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache
from transformers.models.led import modeling_led
from transformers.models.longformer import modeling_longformer

from oarlock._libraries.torch_modules import is_just
from oarlock._ops.attention import sparse_attention
from oarlock._prepared.pattern import Pattern
from oarlock.transformers._attention import attend, compute_for, refuse_arguments
from oarlock.transformers._pairs import band
from oarlock.transformers._values import values_of


class _WindowAndGlobalTokens(torch.nn.Module):  # type: ignore[misc]
    """A token sees its window and the global tokens. Those see all, by projections of their own."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: Any = None,
        is_index_masked: Any = None,
        is_index_global_attn: Any = None,
        is_global_attn: Any = None,
        output_attentions: bool = False,
    ) -> tuple[torch.Tensor]:
        refuse_arguments({"output_attentions": output_attentions})
        is_real, is_global = ~is_index_masked, is_index_global_attn
        pattern = _pattern_for(is_global, self.one_sided_attn_window_size)
        # Padding and global tokens get an empty range, and so cost nothing here.
        stops = (is_real & ~is_global) * hidden_states.shape[1]
        ranges = torch.stack([torch.zeros_like(stops), stops], -1)
        projections = self.query, self.key, self.value
        tensors = [self._heads(own(hidden_states)) for own in projections]
        out = self._attend(tensors, pattern, key_mask=is_real, key_range=ranges)
        out = out.transpose(1, 2).flatten(2)
        if is_global_attn:
            # Each row's global tokens come first. Rows with fewer are filled up with other tokens.
            places = is_global.argsort(dim=1, descending=True, stable=True)
            places = places[:, : int(is_global.sum(1).max()), None]
            chosen = hidden_states.take_along_dim(places, 1)
            seen = self._attend_globally(chosen, hidden_states, is_real).to(out.dtype)
            out[is_global] = seen[is_global.gather(1, places[..., 0])]
        return (out,)

    def _heads(self, states: torch.Tensor) -> torch.Tensor:
        return states.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _attend(self, tensors: Any, pattern: Pattern | None, **options: Any) -> Any:
        dropout = self.dropout if self.training else 0.0
        q, k, v = tensors
        options |= {"dropout": dropout, "compute": compute_for(q)}
        return sparse_attention(q, k, v, pattern, **options)

    def _attend_globally(
        self, chosen: torch.Tensor, states: torch.Tensor, is_real: torch.Tensor
    ) -> torch.Tensor:
        q = self._heads(self.query_global(chosen))
        is_few = self.num_heads * chosen.shape[1] < self.embed_dim // 2
        projections = self.key_global, self.value_global
        # With dropout, the weights would not add up to 1, so the values' bias could not wait.
        if (
            not is_few
            or (self.training and self.dropout > 0)
            or not all(map(_is_plain, projections))
        ):
            k, v = (self._heads(own(states)) for own in projections)
            return self._attend((q, k, v), None, key_mask=is_real).transpose(1, 2).flatten(2)
        # A few queries attend to the states themselves, which spares two projections of them all.
        to_keys, to_values = (own.weight.unflatten(0, (self.num_heads, -1)) for own in projections)
        # The keys' bias moves all of a query's scores alike. It is added so that it has a gradient.
        wide = torch.einsum("bhgd,hde->bhge", q, to_keys) + 0 * self.key_global.bias.sum()
        states = states[:, None].to(wide.dtype)
        mixed = self._attend(
            (wide, states, states), None, key_mask=is_real, scale=self.head_dim**-0.5
        )
        out = torch.einsum("bhge,hde->bghd", mixed, to_values).flatten(2)
        return out + self.value_global.bias


class LongformerSelfAttention(_WindowAndGlobalTokens, modeling_longformer.LongformerSelfAttention):  # type: ignore[misc]
    pass


class LEDEncoderSelfAttention(_WindowAndGlobalTokens, modeling_led.LEDEncoderSelfAttention):  # type: ignore[misc]
    pass


class LEDDecoderAttention(modeling_led.LEDDecoderAttention):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: torch.Tensor,
        key_value_states: torch.Tensor | None = None,
        cache: Any = None,
        attention_mask: Any = None,
        output_attentions: bool = False,
        past_key_values: Any = None,
    ) -> tuple[torch.Tensor, None, Any]:
        """transformers has had both names for the cache."""
        cache = past_key_values if cache is None else cache
        if key_value_states is None:
            k, v = self._keys(hidden_states, getattr(cache, "self_attention_cache", cache))
        elif not isinstance(cache, EncoderDecoderCache):
            k, v = self._keys(key_value_states, cache)
        elif cache.is_updated.get(self.layer_idx):
            stored = cache.cross_attention_cache.layers[self.layer_idx]
            k, v = stored.keys, stored.values
        else:
            k, v = self._keys(key_value_states, cache.cross_attention_cache)
            cache.is_updated[self.layer_idx] = True
        q = self._heads(self.q_proj(hidden_states))
        options = {"is_causal": False, "output_attentions": output_attentions}
        dropout = self.dropout if self.training else 0.0
        out, _ = attend(self, q, k, v, attention_mask, dropout, self.scaling, **options)
        return self.out_proj(out.flatten(2)), None, cache

    def _heads(self, states: torch.Tensor) -> torch.Tensor:
        return states.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _keys(self, states: torch.Tensor, cache: Any) -> Any:
        k, v = self._heads(self.k_proj(states)), self._heads(self.v_proj(states))
        return (k, v) if cache is None else cache.update(k, v, self.layer_idx)


_OURS = LongformerSelfAttention, LEDEncoderSelfAttention, LEDDecoderAttention
# From each of transformers' classes, and from each of ours.
COUNTERPARTS: dict[type, type] = {kind: own for own in _OURS for kind in (own, own.__bases__[-1])}


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether its weight and bias say all that it does."""
    is_linear = is_just(torch.nn.Linear, layer) and type(layer.weight) is torch.nn.Parameter
    return is_linear and layer.bias is not None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pattern_for(is_global: torch.Tensor, reach: int) -> Pattern:
    flags = values_of("global_attention_mask", is_global)
    return _pattern_of(flags.tobytes(), flags.shape[1], reach)


@functools.lru_cache(maxsize=8)
def _pattern_of(packed_flags: bytes, length: int, reach: int) -> Pattern:
    """The layers of a pass share it, and its plan."""
    flags = np.frombuffer(packed_flags, bool).reshape(-1, length)
    window = band(length, length, reach, reach)
    if (flags == flags[0]).all():
        return window | Pattern.global_tokens(length, np.flatnonzero(flags[0]))
    items = [window | Pattern.global_tokens(length, np.flatnonzero(row)) for row in flags]
    return Pattern.stack([Pattern.stack([own]) for own in items])
