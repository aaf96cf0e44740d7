"""The real tokens of a padded batch, laid end to end in one row."""

from typing import Any

import torch

from oarlock._libraries import torch_private as private
from oarlock.transformers._masks import mask_of
from oarlock.transformers._rule_patterns import Recipe
from oarlock.transformers._rules import Frame, rule_of_window
from oarlock.transformers._values import is_traced

# The argument by which the layers get the Packing.
PACKING = "oarlock_packing"


class Packing:
    """Between the batch's [B, L] places and the [1, T] real tokens.

    With `keeps_first`, each row's first place is among those. If it is padding, it is no key.
    """

    def __init__(self, is_real: torch.Tensor, keeps_first: bool) -> None:
        self.is_real = is_real
        batch, length = is_real.shape
        is_kept = (with_first(is_real) if keeps_first else is_real).flatten()
        self.places = is_kept.nonzero()[:, 0]
        if is_traced():
            private.check_in_program(self.places.shape[0] > 0)
        # For each place, and the end, the number of tokens before it.
        self.before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        items = self.places // length
        self.rows, self.first_keys = (items * length)[:, None], (~is_real[items, :1]).long()
        self.frame = Frame(batch, length, length, 0, 0)
        self.texts = self._packed_keys(torch.arange(2, device=is_real.device) * length)
        self._masks: dict[tuple[int | None, bool], Any] = {}

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        whole = padded.expand(*self.is_real.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        padded = packed.new_zeros(self.is_real.numel(), *packed.shape[2:])
        return padded.index_copy_(0, self.places, packed[0]).unflatten(0, self.is_real.shape)

    def mask(self, sliding_window: int | None, with_sight: bool) -> Any:
        """The padded batch's."""
        if (key := (sliding_window, with_sight)) not in self._masks:
            rule, is_real = rule_of_window(sliding_window, is_causal=False), self.is_real
            recipe = Recipe(self.frame, rule, None, False, is_real.device, is_real, self.frame.keys)
            self._masks[key] = mask_of(recipe, with_sight)
        return self._masks[key]

    def ranges(self, padded: torch.Tensor | None) -> torch.Tensor:
        """The same keys as the padded batch's `key_range` and padding leave."""
        if padded is None:
            return self.texts
        return self._packed_keys(self.pack(padded if padded.ndim == 3 else padded[None])[0])

    def _packed_keys(self, ranges: torch.Tensor) -> torch.Tensor:
        return self.before[self.rows + ranges.clamp(max=self.frame.keys).maximum(self.first_keys)]


def with_first(is_real: torch.Tensor) -> torch.Tensor:
    return is_real | (torch.arange(is_real.shape[1], device=is_real.device) == 0)
