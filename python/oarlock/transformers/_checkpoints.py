"""A model that is saved with a pattern does not come back as a model without one.

A function cannot go in config.json, so a mark does, and a model that is built from a marked
configuration refuses to run until it has a pattern again. transformers has no hooks for saving and
loading, so three methods of its base class are wrapped. They do nothing more to other models.
"""

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from oarlock.transformers._guards import (
    CHOICE,
    GUARD,
    Debt,
    give_guard,
    is_owed_a_pattern,
    watch_passes,
)
from oarlock.transformers._layers import Layers, find_self_attention, models_in
from oarlock.transformers._pairs import NAME

_MARK = "oarlock_pattern"
_FORMAT_VERSION = 1


def watch_saving_and_loading() -> None:
    save, finish = PreTrainedModel.save_pretrained, PreTrainedModel.post_init
    unpickle = PreTrainedModel.__setstate__

    @functools.wraps(save)
    def save_pretrained(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        marked = _mark(self)
        try:
            return save(self, *args, **kwargs)
        finally:
            for config in marked:
                vars(config).pop(_MARK, None)
                vars(config).pop("attn_implementation", None)

    @functools.wraps(finish)
    def post_init(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        finish(self, *args, **kwargs)
        if (mark := vars(self.config).get(_MARK)) is not None:
            _await_pattern(self, mark)

    @functools.wraps(unpickle)
    def set_state(self: PreTrainedModel, state: dict[str, Any]) -> None:
        unpickle(self, state)
        # Pickles of the first format hold patterns, but no hooks.
        layers = _unguarded(self)
        for name, layer in layers.items():
            give_guard(name, layer)
        if layers:
            watch_passes(self, layers)

    PreTrainedModel.save_pretrained = save_pretrained
    PreTrainedModel.post_init = post_init
    PreTrainedModel.__setstate__ = set_state


def remove_marks(model: torch.nn.Module) -> None:
    for part in models_in(model):
        vars(part.config).pop(_MARK, None)


def _mark(model: PreTrainedModel) -> list[Any]:
    """Also the configuration of each tower with a pattern, as a tower can be loaded alone."""
    marked = []
    for part in reversed(models_in(model)):
        vars(part.config).pop(_MARK, None)
        if layers := sum(map(_needs_pattern, part.modules())):
            vars(part.config)[_MARK] = {"version": _FORMAT_VERSION, "layers": layers}
            # transformers itself refuses this name unless Oarlock has been imported.
            vars(part.config)["attn_implementation"] = NAME
            marked.append(part.config)
    return marked


def _needs_pattern(module: torch.nn.Module) -> bool:
    return vars(module).get(CHOICE) is not None or is_owed_a_pattern(module)


def _await_pattern(model: PreTrainedModel, mark: Any) -> None:
    match mark:
        case {"version": version, "layers": int(count)} if version == _FORMAT_VERSION:
            layers, _ = find_self_attention(model)
        case _:
            raise ValueError(
                f"oarlock.transformers: the configuration's {_MARK} is {mark!r}, but this version "
                f"of Oarlock reads only format {_FORMAT_VERSION}"
            )
    debt = Debt(min(count, len(layers)))
    for name, layer in layers.items():
        give_guard(name, layer, debt)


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
