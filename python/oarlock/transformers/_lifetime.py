"""The moments when a model is built, switched, saved or unpickled.

transformers has no hooks for them, so four methods of its base class are wrapped. They do nothing
more to models that do not use Oarlock.
"""

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from oarlock.transformers._calls import SWITCHED, watch_calls, watch_class
from oarlock.transformers._checkpoints import await_pattern, marked_for_saving, stored_window
from oarlock.transformers._chosen import watch_padding
from oarlock.transformers._guards import CHOICE, GUARD, give_guard, watch_passes
from oarlock.transformers._layers import Layers
from oarlock.transformers._pairs import NAME
from oarlock.transformers._switching import use_oarlock


def watch_models() -> None:
    save, finish = PreTrainedModel.save_pretrained, PreTrainedModel.post_init
    switch, unpickle = PreTrainedModel.set_attn_implementation, PreTrainedModel.__setstate__

    @functools.wraps(save)
    def save_pretrained(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        with marked_for_saving(self) as options:
            return save(self, *args, **kwargs | options)

    @functools.wraps(finish)
    def post_init(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        finish(self, *args, **kwargs)
        if (options := stored_window(self.config)) is not None:
            use_oarlock(self, **options)
        await_pattern(self)
        watch_padding(self)
        watch_calls(self)

    @functools.wraps(switch)
    def set_attn_implementation(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        switch(self, *args, **kwargs)
        watch_padding(self)
        watch_calls(self)

    @functools.wraps(unpickle)
    def set_state(self: PreTrainedModel, state: dict[str, Any]) -> None:
        unpickle(self, state)
        if state.get(SWITCHED) or getattr(state.get("config"), "_attn_implementation", 0) == NAME:
            watch_class(type(self))
        # Pickles of the first format hold patterns, but no hooks.
        layers = _unguarded(self)
        for name, layer in layers.items():
            give_guard(name, layer)
        if layers:
            watch_passes(self, layers)

    PreTrainedModel.save_pretrained = save_pretrained
    PreTrainedModel.post_init = post_init
    PreTrainedModel.set_attn_implementation = set_attn_implementation
    PreTrainedModel.__setstate__ = set_state


def _unguarded(model: torch.nn.Module) -> Layers:
    layers: Layers = {}
    for name, child in vars(model).get("_modules", {}).items():
        if child is None:
            continue
        if vars(child).get(CHOICE) is not None and GUARD not in vars(child):
            layers[name] = child
        # A child has no attributes yet if a cycle of references leads through it.
        layers |= {f"{name}.{inner}": layer for inner, layer in _unguarded(child).items()}
    return layers
