"""Patterns and packed weights by number, since only tensors pass through a traced program."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

_HELD: dict[int, "_Held"] = {}
_tensor_makers: list[Callable[[Any], Any]] = []


class _Held:
    """The extension takes it for the object that it came from."""

    def __init__(self, core: Any, ticket: "Ticket") -> None:
        self._core = core
        self.ticket = weakref.ref(ticket)


class Ticket:
    """Plain data, which a tracer can read. It holds good while `token`, or a view of it, lives."""

    __slots__ = ("__weakref__", "dtype", "shape", "tensor", "token")

    def __init__(self, core: Any, dtype: str | None = None) -> None:
        # Random, so that a saved program finds nothing in another process.
        number = int.from_bytes(os.urandom(7), "little")
        self.dtype = dtype
        self.shape = tuple(core.shape())
        # It has the rank too, in sizes of 1, which a tracer never takes for variables.
        self.token = np.full([1] * len(self.shape), number, np.int64)
        self.tensor: Any = None
        # Before the next look, so that either this thread makes the tensor or the giving one does.
        _HELD[number] = _Held(core, self)
        weakref.finalize(self.token, _HELD.pop, number).atexit = False
        if _tensor_makers:
            self.tensor = _tensor_makers[0](self.token)


def give_tickets_tensors(make: Callable[[Any], Any]) -> None:
    """To all, old and new, as a tracer can read a tensor from a ticket but cannot make it one."""
    _tensor_makers.append(make)
    # A dict is copied in one step, whatever other threads are doing.
    for held in _HELD.copy().values():
        if (ticket := held.ticket()) is not None:
            ticket.tensor = make(ticket.token)


def redeem(who: str, name: str, number: int) -> Any:
    if number not in _HELD:
        raise ValueError(
            f"{who}: {name} stands for a Pattern or PackedWeight that is gone, "
            "or that belongs to another process"
        )
    return _HELD[number]
