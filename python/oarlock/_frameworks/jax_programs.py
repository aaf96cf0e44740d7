"""Eager calls as compiled programs, since only those are told XLA's stream on a GPU."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from oarlock._calls.arguments import OBJECTS
from oarlock._frameworks.calls import Call
from oarlock._prepared.tickets import Ticket

_MOST_PROGRAMS = 256

# A pattern's or a packed weight's programs go when it does.
_OF_TICKET: weakref.WeakKeyDictionary[Ticket, dict[Any, Any]] = weakref.WeakKeyDictionary()
_OTHERS: dict[Any, Any] = {}


def run_compiled(bind: Callable[..., Any], call: Call, arrays: Sequence[Any]) -> list[Any]:
    held = next((x for x in call.inputs if isinstance(x, OBJECTS)), None)
    programs = _OTHERS if held is None else _OF_TICKET.setdefault(held._ticket, {})
    outline = call.map(lambda _: 0)
    key = (
        call.definition.key,
        call.unwanted,
        repr([x._ticket.token.item() if isinstance(x, OBJECTS) else x for x in outline.inputs]),
        repr(call.attributes),
        *((x.shape, x.dtype, x.weak_type, x.sharding) for x in arrays),
    )
    program = programs.get(key)
    if program is None:
        outline.inputs = [_stand_in(x) if isinstance(x, OBJECTS) else x for x in outline.inputs]
        program = jax.jit(functools.partial(bind, call=outline)).lower(*arrays).compile()
        if len(programs) >= _MOST_PROGRAMS:
            programs.clear()
        programs[key] = program
    # As on the CPU, these see only the operations that follow.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return list(program(*arrays))


def _stand_in(held: Any) -> Any:
    """The same without its ticket, which a program must not keep alive."""
    other: Any = object.__new__(type(held))
    other._core = held._core
    return other
