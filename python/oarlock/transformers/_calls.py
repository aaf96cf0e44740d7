"""What happens around a model's `forward`: its `attention_pattern`, and the removal of padding.

PEFT and sentence-transformers call `forward` directly, and so skip a model's hooks. So the class's
method is wrapped, once a model of that class is on Oarlock. Other models go straight through.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from oarlock._prepared.pattern import require_pattern
from oarlock.transformers._guards import keep_guarded, running_with
from oarlock.transformers._heads import runner_for
from oarlock.transformers._layers import find_self_attention, models_in, name_some
from oarlock.transformers._pairs import CALL_PATTERN, NAME, CallPattern

# The attribute of a model that `use_oarlock` has switched.
SWITCHED = "oarlock_switched"
_IS_WRAPPED = "oarlock_wraps"
_wrapping = threading.Lock()


def watch_calls(model: torch.nn.Module) -> None:
    for part in models_in(model):
        if vars(part).get(SWITCHED) or part.config._attn_implementation == NAME:
            watch_class(type(part))


def watch_class(kind: type) -> None:
    with _wrapping:
        for base in kind.__mro__:
            forward = vars(base).get("forward")
            is_models = issubclass(base, PreTrainedModel) and inspect.isfunction(forward)
            if is_models and getattr(forward, _IS_WRAPPED, None) is not base:
                base.forward = _wrapped(base, forward)  # type: ignore[attr-defined]


def _wrapped(kind: type, forward: Any) -> Callable[..., Any]:
    runner = runner_for(kind)
    names = tuple(inspect.signature(forward).parameters)[1:-1]

    @functools.wraps(forward)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        pattern = kwargs.get(CALL_PATTERN)
        if pattern is not None and not isinstance(pattern, CallPattern):
            return _run_with_pattern(self, run, args, kwargs)
        if runner is not None and getattr(self, SWITCHED, False) and len(args) <= len(names):
            given = dict(zip(names[: len(args)], args, strict=True))
            if self.config._attn_implementation == NAME and all(x not in kwargs for x in given):
                return runner(self, forward, {**given, **kwargs})
        return forward(self, *args, **kwargs)

    setattr(run, _IS_WRAPPED, kind)
    return run


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_with_pattern(model: Any, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The pattern goes down with the arguments, which a checkpoint keeps for its replay."""
    who = type(model).__name__
    given = CallPattern(require_pattern(who, CALL_PATTERN, kwargs[CALL_PATTERN]))
    layers, out_of_reach = find_self_attention(model)
    out_of_reach |= {
        name: layer for name, layer in layers.items() if layer.config._attn_implementation != NAME
    }
    if out_of_reach:
        raise NotImplementedError(
            f"{who}: {CALL_PATTERN} cannot reach {name_some(out_of_reach)}, whose attention does "
            "not go through Oarlock's entry in transformers' AttentionInterface"
        )
    for name, layer in layers.items():
        keep_guarded(name, layer)
    with running_with(given):
        outputs = run(model, *args, **kwargs | {CALL_PATTERN: given})
    if not given.was_used:
        raise NotImplementedError(f"{who}: {CALL_PATTERN} reached no self-attention layer")
    return outputs
