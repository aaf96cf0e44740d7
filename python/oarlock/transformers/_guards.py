"""The hooks that keep a pattern in force in a layer, or refuse to let the layer run.

Pickled models name `Guard`, `Debt`, `Era` and the hooks, so those names must stay.
"""

import threading
from dataclasses import dataclass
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
from oarlock.transformers._pairs import NAME, Choice, Pairs
from oarlock.transformers._passes import Era, Pass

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
    """A call of a layer that has a pattern."""

    layer: torch.nn.Module
    current: Pass
    is_self_attention: bool
    cache: Any
    has_attended: bool = False


class _Running(threading.local):
    current: Pass | None = None
    call: _Call | None = None


_running = _Running()


def give_choice(name: str, layer: torch.nn.Module, choice: Choice | None) -> None:
    guard, earlier = vars(layer).get(GUARD), vars(layer).get(CHOICE)
    if guard is not None and guard.debt is not None:
        guard.debt.layers -= 1
        guard.debt = None
    if choice is not earlier:
        setattr(layer, CHOICE, choice)
        give_guard(name, layer)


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


def pattern_for(layer: torch.nn.Module, pairs: Pairs) -> Pattern:
    """The pairs of the model's mask, narrowed if the layer has a pattern."""
    choice: Choice | None = vars(layer).get(CHOICE)
    if choice is None:
        return pairs.pattern
    call = _running.call
    if call is None or call.layer is not layer:  # Its `forward` was called directly.
        _require_unchanged(layer, current := _running.current or Pass())
        return choice.narrow(pairs, current)
    call.has_attended = True
    if not call.is_self_attention:
        return pairs.pattern
    if not pairs.lines_up:
        _require_positions(call, pairs)
    return choice.narrow(pairs, call.current)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def open_pass(*_: Any) -> None:
    _running.current = Pass()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def close_pass(*_: Any) -> None:
    _running.current = None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def enter_layer(layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if is_owed_a_pattern(layer):
        raise RuntimeError(
            f"use_pattern: this model was saved with a pattern, which {_name(layer)} does not have "
            "yet: call oarlock.transformers.use_pattern(model, make_pattern) again, or "
            "use_pattern(model, None) to run it without one"
        )
    _require_unchanged(layer, current := _running.current or Pass())
    if vars(layer).get(CHOICE) is None:
        return
    arguments = name_arguments(layer, args, kwargs)
    is_self_attention = attends_to_itself(layer, arguments)
    if is_self_attention and (setting := layer.config._attn_implementation) != NAME:
        raise RuntimeError(
            f"use_pattern: {_name(layer)} has a pattern, which attn_implementation={setting!r} "
            f'would ignore: switch back to "{NAME}", or call use_pattern(model, None) first'
        )
    cache = next((own for own in arguments.values() if isinstance(own, Cache)), None)
    _running.call = _Call(layer, current, is_self_attention, cache)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def leave_layer(layer: torch.nn.Module, _: Any, output: Any) -> None:
    call, _running.call = _running.call, None
    # There is no output when the layer has raised an exception.
    if output is None or call is None or call.layer is not layer:
        return
    if call.is_self_attention and not call.has_attended:
        raise NotImplementedError(
            f"use_pattern: {_name(layer)} has a pattern, but ran attention code of its own"
        )


def _hook(module: torch.nn.Module, number: int, before: Any, after: Any) -> None:
    module._forward_pre_hooks[number] = before
    module._forward_pre_hooks_with_kwargs[number] = True
    module._forward_hooks[number] = after
    module._forward_hooks_always_called[number] = True


def _name(layer: torch.nn.Module) -> str:
    return name_some({vars(layer)[GUARD].name: layer})


def _require_unchanged(layer: torch.nn.Module, current: Pass) -> None:
    if (guard := vars(layer).get(GUARD)) is not None:
        guard.era.admit(current, "the model has been given another pattern")


def _require_positions(call: _Call, pairs: Pairs) -> None:
    """Where the mask does not tell, the keys must be the text so far, which ends in the queries."""
    queries, keys = pairs.pattern.shape[-2:]
    if call.cache is None:
        if queries != keys:
            raise NotImplementedError(
                f"use_pattern: {_name(call.layer)} has {queries} queries and {keys} keys with no "
                "cache, so they are not the tokens of one text: give use_pattern a part of the "
                "model that has no such layer"
            )
        return
    index = getattr(call.layer, "layer_idx", None)
    if index is not None and call.cache.get_seq_length(index) > pairs.first_key + keys:
        raise NotImplementedError(
            f"use_pattern: the cache of {_name(call.layer)} has dropped its first keys, and "
            "attention_mask does not tell where the others stand: pass a mask of [B, Lk]"
        )
