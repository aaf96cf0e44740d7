"""Moving keys and values to the ranks that need them, and their gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.distributed._team import Team


@dataclass(frozen=True)
class Route:
    rank: int
    # The keys of its own that this rank sends, rank after rank, and how many go to each.
    sent: NDArray[np.int64]
    sent_counts: list[int]
    fetched_counts: list[int]

    @property
    def fetched_before(self) -> int:
        """How many of the keys that it fetches come before its own."""
        return sum(self.fetched_counts[: self.rank])


class _Transfer:
    """Rows of one or two tensors of [..., keys, size], side by side, and room for the reply."""

    def __init__(
        self, parts: Sequence[torch.Tensor], sent_counts: list[int], counts: list[int]
    ) -> None:
        self._sizes = [part.shape[-1] for part in parts]
        self._sent_counts, self._counts = sent_counts, counts
        *leading, keys, _ = parts[0].shape
        dtype = torch.promote_types(parts[0].dtype, parts[-1].dtype)
        # Made anew, since a subclass of Tensor might not survive the exchange.
        self._sent, self._received = (
            torch.empty((rows, *leading, sum(self._sizes)), dtype=dtype, device=parts[0].device)
            for rows in (keys, sum(counts))
        )
        for target, part in zip(self._split(self._sent), parts, strict=True):
            target.copy_(part.detach())

    def run(self, team: Team) -> None:
        team.exchange(self._sent, self._sent_counts, self._received, self._counts)

    def _split(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        parts: Sequence[torch.Tensor] = rows.movedim(0, -2).split(self._sizes, -1)
        return parts


class Fetch(_Transfer):
    def __init__(self, route: Route, *own: torch.Tensor) -> None:
        self._route, self._own = route, own
        sent = torch.from_numpy(route.sent).to(own[0].device)
        parts = [x.index_select(-2, sent) for x in own]
        super().__init__(parts, route.sent_counts, route.fetched_counts)

    def results(self) -> list[torch.Tensor]:
        """Each with all the keys that this rank now has, in the order of the sequence."""
        results = []
        for own, fetched in zip(self._own, self._split(self._received), strict=True):
            before, after = fetched.to(own.dtype).tensor_split([self._route.fetched_before], -2)
            results.append(torch.cat([before, own, after], -2))
        return results


class GiveBack(_Transfer):
    """From the gradients of a Fetch's results, those of what it was given."""

    def __init__(self, route: Route, *grads: torch.Tensor) -> None:
        self._sent_keys = torch.from_numpy(route.sent).to(grads[0].device)
        start = route.fetched_before
        end = start + grads[0].shape[-2] - sum(route.fetched_counts)
        thirds = [grad.tensor_split([start, end], -2) for grad in grads]
        self._own = [own.clone() for _, own, _ in thirds]
        parts = [torch.cat([before, after], -2) for before, _, after in thirds]
        super().__init__(parts, route.fetched_counts, route.sent_counts)

    def results(self) -> list[torch.Tensor]:
        pairs = zip(self._own, self._split(self._received), strict=True)
        return [own.index_add_(-2, self._sent_keys, rest.to(own.dtype)) for own, rest in pairs]
