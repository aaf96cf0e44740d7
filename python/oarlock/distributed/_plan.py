"""Which keys each rank needs. It is worked out once for a pattern and a split."""

import weakref
from dataclasses import dataclass

import numpy as np
import torch

from oarlock._prepared.pattern import Pattern
from oarlock.distributed._agreement import Share
from oarlock.distributed._exchange import Route
from oarlock.distributed._team import Stage, Team


@dataclass(frozen=True)
class Plan:
    # The ranks that made it together have the same number.
    number: int
    lengths: list[tuple[int, int]]
    # This rank's rows, over its own keys and those that it fetches.
    pattern: Pattern
    route: Route


_PLANS: weakref.WeakKeyDictionary[Pattern, Plan] = weakref.WeakKeyDictionary()


def earlier_plan(pattern: Pattern, rank: int) -> Plan | None:
    """Hold on to it: it may be filed under an equal pattern, which can go at any time."""
    plan = _PLANS.get(pattern)
    return plan if plan is not None and plan.route.rank == rank else None


def plan_for(pattern: Pattern, plan: Plan | None, shares: list[Share], team: Team) -> Plan:
    """Either all the ranks reuse theirs, or all plan anew."""
    lengths = [(share.queries, share.keys) for share in shares]
    is_shared = plan is not None and all(share.plan == plan.number for share in shares)
    if plan is None or not is_shared or plan.lengths != lengths:
        plan = Plan(team.call_number, lengths, *_find_route(pattern, lengths, team))
        _PLANS[pattern] = plan
    return plan


def _find_route(
    pattern: Pattern, lengths: list[tuple[int, int]], team: Team
) -> tuple[Pattern, Route]:
    rank = team.rank
    with team.step(Stage.FORWARD):
        first_queries, first_keys = np.cumsum([(0, 0), *lengths], axis=0).T
        rows = np.arange(lengths[rank][0])
        if pattern.shape[-2] != len(rows):
            pattern = pattern.select(rows + first_queries[rank], np.arange(first_keys[-1]))
        used = pattern.used_keys()
        wanted = np.split(used, np.searchsorted(used, first_keys[1:-1]))
        wanted[rank] = np.arange(first_keys[rank], first_keys[rank + 1])
        own_pattern = pattern.select(rows, np.concatenate(wanted))
        wanted[rank] = used[:0]
        requests = np.concatenate(wanted)

    one_each = [1] * team.size
    fetched_counts = [len(keys) for keys in wanted]
    sent_counts = team.swap(fetched_counts, torch.int64, one_each, one_each).tolist()
    sent = team.swap(requests, torch.int64, fetched_counts, sent_counts).numpy() - first_keys[rank]
    return own_pattern, Route(rank, sent, sent_counts, fetched_counts)
