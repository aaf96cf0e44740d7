"""`use_oarlock`'s window as ranges of keys, so that it needs no pattern, and compiles."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from oarlock.transformers._pairs import FAR, Pairs

# The attribute of a layer that holds its Window, and of a configuration that describes it.
WINDOW = "oarlock_window"

Results = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Window:
    """It has two sides, of which a causal layer's own mask hides one. Pickled models name it."""

    neighbours: int
    first_tokens: int

    def attend(
        self, attend_within: Callable[[torch.Tensor], Results], sight: torch.Tensor
    ) -> Results:
        """`sight` is [..., Lq, 2]: among the keys, each query's place and its text's first.

        The first tokens are a second range, whose result is merged in by log-sum-exp.
        """
        places, starts = sight.unbind(-1)
        reach, count = min(self.neighbours, FAR), min(self.first_tokens, FAR)
        if count == 0:
            return attend_within(torch.stack([places - reach, places + (reach + 1)], -1))
        later, left, right = starts + count, places - reach, places + (reach + 1)
        # Where the two touch they are one range, so a window that hides nothing changes no bit.
        touches = left <= later
        near = torch.stack([starts.where(touches, left), right.maximum(later)], -1)
        first = torch.stack([starts, starts.where(touches, later)], -1)
        return _merged(attend_within(near), attend_within(first))


def sight_in(pairs: Pairs, device: torch.device) -> torch.Tensor:
    """For a mask that has been read, whose last query stands at its last key."""
    queries, keys = pairs.pattern.shape[-2:]
    places = np.arange(keys - queries, keys)
    starts = [np.array(own) - pairs.first_key for own in pairs.find_starts()]
    firsts = [own[np.maximum(np.searchsorted(own, places, "right") - 1, 0)] for own in starts]
    sight = np.stack(np.broadcast_arrays(places, np.array(firsts)), -1)
    return torch.from_numpy(sight).to(device)


def _merged(one: Results, other: Results) -> Results:
    # A row with no keys has zeros and an lse of -inf, from which no difference can be taken.
    lowest = torch.finfo(one[1].dtype).min
    lse, other_lse = one[1].clamp(min=lowest), other[1].clamp(min=lowest)
    share = torch.sigmoid(other_lse - lse)[..., None]
    out = torch.lerp(one[0].to(share.dtype), other[0].to(share.dtype), share)
    return out.to(one[0].dtype), torch.logaddexp(lse, other_lse)
