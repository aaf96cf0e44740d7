"""The hooks that keep a pattern or a window in force in a layer, or refuse to let the layer run.

Pickled models name `Guard`, `Debt`, `Era` and the hooks, so those names must stay.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import Cache

from oarlock._prepared.pattern import Pattern
from oarlock.transformers._layers import (
    Layers,
    attends_to_itself,
    models_in,
    name_arguments,
    name_some,
)
from oarlock.transformers._pairs import CALL_PATTERN, NAME, WHO, CallPattern, Choice, Pairs
from oarlock.transformers._passes import Era, Pass
from oarlock.transformers._texts import ONE_TEXT
from oarlock.transformers._window import WINDOW, Window, sight_in

# The attributes of a layer that hold its Choice and its Guard.
CHOICE = "oarlock_pattern"
GUARD = "oarlock_guard"
# PyTorch numbers hooks from 0 in each process, so a new hook could replace an unpickled one.
_PASS_HOOK, _LAYER_HOOK = -101, -102


@dataclass
class Debt:
    """The number of layers that had a pattern when the model was saved, and still lack it."""

    layers: int


@dataclass
class Guard:
    name: str
    era: Era
    debt: Debt | None = None


@dataclass
class _Call:
    """A call of a layer that has a pattern or a window."""

    layer: torch.nn.Module
    current: Pass
    is_self_attention: bool
    cache: Any
    has_attended: bool = False


class _Running(threading.local):
    current: Pass | None = None
    call: _Call | None = None
    given: CallPattern | None = None


_running = _Running()


def give_choice(name: str, layer: torch.nn.Module, choice: Choice | None) -> None:
    guard, earlier = vars(layer).get(GUARD), vars(layer).get(CHOICE)
    if guard is not None and guard.debt is not None:
        guard.debt.layers -= 1
        guard.debt = None
    if choice is not earlier:
        setattr(layer, CHOICE, choice)
        give_guard(name, layer)


def give_window(name: str, layer: torch.nn.Module, window: Window | None) -> None:
    if window != vars(layer).get(WINDOW):
        setattr(layer, WINDOW, window)
        give_guard(name, layer, getattr(vars(layer).get(GUARD), "debt", None))


def keep_guarded(name: str, layer: torch.nn.Module) -> None:
    """For a call with a pattern. It changes nothing for the passes that came before."""
    vars(layer).setdefault(GUARD, Guard(name, Era(first_node=0)))
    _hook(layer, _LAYER_HOOK, enter_layer, leave_layer)


@contextlib.contextmanager
def running_with(given: CallPattern) -> Iterator[None]:
    """Meanwhile, a layer that the pattern does not reach refuses to run."""
    outer, _running.given = _running.given, given
    try:
        yield
    finally:
        _running.given = outer


def give_guard(name: str, layer: torch.nn.Module, debt: Debt | None = None) -> None:
    setattr(layer, GUARD, Guard(name, Era(), debt))
    _hook(layer, _LAYER_HOOK, enter_layer, leave_layer)


def is_owed_a_pattern(layer: torch.nn.Module) -> bool:
    guard = vars(layer).get(GUARD)
    return guard is not None and guard.debt is not None and guard.debt.layers > 0


def watch_passes(model: torch.nn.Module, layers: Layers) -> None:
    """A pass begins at a model, or at a stack of layers, since wrappers skip a model's hooks."""
    owners = models_in(model)
    for name in layers:
        path = name.split(".")
        depth = next((depth for depth, step in enumerate(path) if step.isdigit()), 0)
        owners.append(model.get_submodule(".".join(path[: max(depth - 1, 0)])))
    for owner in owners:
        _hook(owner, _PASS_HOOK, open_pass, close_pass)


def pattern_for(layer: torch.nn.Module, pairs: Pairs, given: CallPattern | None) -> Pattern:
    """The pairs of the model's mask, narrowed by the layer's pattern and by the call's."""
    choice: Choice | None = vars(layer).get(CHOICE)
    if choice is None and (given is None or GUARD not in vars(layer)):
        return pairs.pattern
    if (call := _call_of(layer)) is None:  # Its `forward` was called directly.
        _require_unchanged(layer, current := _running.current or Pass())
    else:
        call.has_attended, current = True, call.current
        if not call.is_self_attention:
            return pairs.pattern
    _require_positions(call, pairs)
    if choice is not None:
        pairs = replace(pairs, pattern=choice.narrow(pairs, current))
    return pairs.pattern if given is None else given.narrow(pairs)


def window_of(layer: torch.nn.Module) -> Window | None:
    # With getattr, a compiled program notices a window that comes later.
    window: Window | None = getattr(layer, WINDOW, None)
    if window is None or torch.compiler.is_compiling():
        return window
    call = _call_of(layer)
    return window if call is None or call.is_self_attention else None


def sight_for(layer: torch.nn.Module, pairs: Pairs, device: torch.device) -> torch.Tensor:
    """What a window needs, where the mask does not carry it."""
    _require_positions(_call_of(layer) or _Call(layer, Pass(), True, None), pairs)
    if vars(layer)[WINDOW].first_tokens and pairs.find_starts() != ONE_TEXT:
        pairs.require_starts()
    return sight_in(pairs, device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def open_pass(*_: Any) -> None:
    _running.current = Pass()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def close_pass(*_: Any) -> None:
    _running.current = None


def enter_layer(layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if not _is_traced_whole(layer) or kwargs.get(CALL_PATTERN) is not None:
        _enter_eagerly(layer, args, kwargs)
    elif getattr(layer, WINDOW, None) is not None:
        _require_oarlock(layer)
        if not attends_to_itself(layer, name_arguments(layer, args, kwargs)):
            raise NotImplementedError(
                f"use_oarlock: {_name(layer)} has a window, but is also called as "
                "cross-attention, which a compiled program cannot tell apart"
            )


def leave_layer(layer: torch.nn.Module, _: Any, output: Any) -> None:
    if not _is_traced_whole(layer):
        _leave_eagerly(layer, output)


def _is_traced_whole(layer: torch.nn.Module) -> bool:
    """Only a pattern, or the want of one, needs the hooks to break a compiler's graph."""
    if not torch.compiler.is_compiling():
        return False
    return getattr(layer, CHOICE, None) is None and getattr(layer, GUARD).debt is None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter_eagerly(layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if is_owed_a_pattern(layer):
        raise RuntimeError(
            f"use_pattern: this model was saved with a pattern, which {_name(layer)} does not have "
            "yet: call oarlock.transformers.use_pattern(model, make_pattern) again, or "
            "use_pattern(model, None) to run it without one"
        )
    _require_unchanged(layer, current := _running.current or Pass())
    has_own = vars(layer).get(CHOICE) is not None
    is_given = kwargs.get(CALL_PATTERN) is not None
    if not (has_own or is_given or _running.given or vars(layer).get(WINDOW)):
        return
    arguments = name_arguments(layer, args, kwargs)
    if is_self_attention := attends_to_itself(layer, arguments):
        _require_oarlock(layer)
        if _running.given and not is_given:
            raise NotImplementedError(
                f"{WHO}: this model does not hand {CALL_PATTERN} on to {_name(layer)}: give it "
                "the pattern with use_pattern"
            )
    cache = next((own for own in arguments.values() if isinstance(own, Cache)), None)
    # A window may be applied by a compiled program, which cannot report back.
    needs_no_report = not (has_own or is_given)
    _running.call = _Call(layer, current, is_self_attention, cache, needs_no_report)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave_eagerly(layer: torch.nn.Module, output: Any) -> None:
    call, _running.call = _running.call, None
    # There is no output when the layer has raised an exception.
    if output is None or call is None or call.layer is not layer:
        return
    if call.is_self_attention and not call.has_attended:
        raise NotImplementedError(
            f"use_pattern: {_name(layer)} has a pattern, but ran attention code of its own"
        )


def _hook(module: torch.nn.Module, number: int, before: Any, after: Any) -> None:
    # In this order, as another thread may be calling the module.
    module._forward_hooks_always_called[number] = True
    module._forward_hooks[number] = after
    module._forward_pre_hooks_with_kwargs[number] = True
    module._forward_pre_hooks[number] = before


def _call_of(layer: torch.nn.Module) -> _Call | None:
    call = _running.call
    return call if call is not None and call.layer is layer else None


def _name(layer: torch.nn.Module) -> str:
    return name_some({vars(layer)[GUARD].name: layer})


def _require_oarlock(layer: torch.nn.Module) -> None:
    if (setting := layer.config._attn_implementation) == NAME:
        return
    who, what, undoing = "use_pattern", "pattern", "use_pattern(model, None)"
    if getattr(layer, CHOICE, None) is None:
        who, what, undoing = "use_oarlock", "window", "use_oarlock(model, window=None)"
    raise RuntimeError(
        f"{who}: {_name(layer)} has a {what}, which attn_implementation={setting!r} "
        f'would ignore: switch back to "{NAME}", or call {undoing} first'
    )


def _require_unchanged(layer: torch.nn.Module, current: Pass) -> None:
    if (guard := vars(layer).get(GUARD)) is not None:
        what = "window" if WINDOW in vars(layer) and CHOICE not in vars(layer) else "pattern"
        guard.era.admit(current, f"the model has been given another {what}")


def _require_positions(call: _Call | None, pairs: Pairs) -> None:
    """Where the mask does not tell, the keys must be the text so far, which ends in the queries."""
    if pairs.hides_positions:
        raise NotImplementedError(
            f"{WHO}: attention_mask is [B, H, Lq, Lk] and hides its last keys, so it does "
            "not tell where the queries stand in the cache: pass a mask of [B, Lk]"
        )
    if call is None or pairs.lines_up:
        return
    queries, keys = pairs.pattern.shape[-2:]
    if call.cache is None:
        if queries != keys:
            raise NotImplementedError(
                f"{WHO}: {_name(call.layer)} has {queries} queries and {keys} keys with no "
                "cache, so they are not the tokens of one text: give the pattern or the window to "
                "a part of the model that has no such layer"
            )
        return
    index = getattr(call.layer, "layer_idx", None)
    if index is not None and call.cache.get_seq_length(index) > pairs.first_key + keys:
        raise NotImplementedError(
            f"{WHO}: the cache of {_name(call.layer)} has dropped its first keys, and "
            "attention_mask does not tell where the others stand: pass a mask of [B, Lk]"
        )
