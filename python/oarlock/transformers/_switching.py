"""Switching a model to Oarlock, and giving it a window or a pattern."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from oarlock._arrays.scalars import integer
from oarlock._libraries.torch_modules import require_module
from oarlock._prepared.pattern import Pattern
from oarlock.transformers._calls import SWITCHED, watch_calls
from oarlock.transformers._checkpoints import forget_saved_pattern, store_window
from oarlock.transformers._guards import CHOICE, give_choice, give_window, watch_passes
from oarlock.transformers._layers import (
    Layers,
    find_own_attention,
    find_self_attention,
    models_in,
    name_some,
)
from oarlock.transformers._padding import keep_padding_that_is_read
from oarlock.transformers._pairs import NAME, Choice
from oarlock.transformers._window import Window

Model = TypeVar("Model", bound=torch.nn.Module)


def use_oarlock(model: Model, *, window: int | None = None, first_tokens: int = 0) -> Model:
    """Switch every attention layer of `model` to Oarlock, in place, and return it.

    BERT and its relatives then do no work on padding, and their hidden states there are zeros. A
    model with attention that Oarlock cannot reach is refused, and left as it was.

    Args:
        model: a model of transformers, or a module that holds one, such as a SentenceTransformer.
        window: how many neighbours a token sees: on its left in a causal layer, and on each side
            in any other. None takes an earlier window off. `save_pretrained` keeps it.
        first_tokens: how many tokens at the start of each text stay in sight beside the window.

    >>> model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8))
    >>> model = oarlock.transformers.use_oarlock(model, window=64, first_tokens=4)
    >>> model(torch.ones(1, 1000, dtype=torch.long)).last_hidden_state.shape
    torch.Size([1, 1000, 8])
    """
    who = "use_oarlock"
    require_module(who, model)
    count = _count(who, "first_tokens", first_tokens)
    if window is None and count > 0:
        raise ValueError(f"{who}: first_tokens is {count}, but must be 0 unless a window is given")
    chosen = None if window is None else Window(_count(who, "window", window), count)
    layers, of_tokens = find_self_attention(model)
    own_code = find_own_attention(model)
    classes = _counterparts(own_code)
    if out_of_reach := {name: x for name, x in own_code.items() if type(x) not in classes}:
        raise NotImplementedError(
            f"{who}: Oarlock cannot reach {name_some(out_of_reach)}, whose attention code is the "
            "model's own: give use_oarlock a part of the model that has no such layer"
        )
    if not (layers or of_tokens):
        raise NotImplementedError(
            f"{who}: model is a {type(model).__name__}, which has no self-attention that goes "
            "through transformers' AttentionInterface"
        )
    if chosen is not None and of_tokens:
        raise NotImplementedError(
            f"{who}: window is {window}, but must be None, as {name_some(of_tokens)} settles for "
            "itself which keys it sees"
        )
    if layers or not own_code:
        _switch(who, model, layers or of_tokens)
    for layer in own_code.values():
        layer.__class__ = classes[type(layer)]
    for name, layer in layers.items():
        give_window(name, layer, chosen)
    for part in models_in(model):
        setattr(part, SWITCHED, True)
        store_window(part.config, chosen)
    keep_padding_that_is_read(model)
    watch_calls(model)
    return model


def use_pattern(model: Model, make_pattern: Callable[[int, int], Pattern] | None) -> Model:
    """Limit the self-attention in `model` to the pairs of `make_pattern(Lq, Lk)`, and return it.

    What the model's own mask hides stays hidden, so a causal model stays causal. A model with
    self-attention that Oarlock cannot reach is refused, and left as it was.

    Args:
        model: a model, which is switched to Oarlock, or a part of one that has been.
        make_pattern: takes the number of new tokens, and of all the tokens so far, and is called
            in each pass. A pattern with no batch dimension counts from the first real token of
            each text. None takes an earlier pattern off.

    >>> config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8)
    >>> model = transformers.GPT2Model(config)
    >>> model = oarlock.transformers.use_pattern(model, lambda *shape: ol.Pattern.window(shape, 64))
    >>> model(torch.ones(1, 1000, dtype=torch.long)).last_hidden_state.shape
    torch.Size([1, 1000, 8])
    """
    who = "use_pattern"
    require_module(who, model)
    if make_pattern is not None and not callable(make_pattern):
        raise TypeError(
            f"{who}: make_pattern is a {type(make_pattern).__name__}, but must be a function that "
            "takes (Lq, Lk) and returns a Pattern"
        )
    layers, out_of_reach = find_self_attention(model)
    if not layers:
        own = f": the code of {name_some(out_of_reach)} is its own" if out_of_reach else ""
        raise NotImplementedError(
            f"{who}: model is a {type(model).__name__}, which has no self-attention that goes "
            f"through transformers' AttentionInterface{own}"
        )
    if out_of_reach and make_pattern is not None:
        raise NotImplementedError(
            f"{who}: a pattern cannot reach {name_some(out_of_reach)}, whose attention code is "
            "the model's own: give use_pattern a part of the model that has no such layer"
        )
    _switch(who, model, layers)
    choice = None if make_pattern is None else _choice_of(make_pattern, layers)
    for name, layer in layers.items():
        give_choice(name, layer, choice)
    if choice is not None:
        watch_passes(model, layers)
    forget_saved_pattern(model)
    return model


def _count(who: str, name: str, value: Any) -> int:
    if (count := integer(who, name, value)) < 0:
        raise ValueError(f"{who}: {name} is {count}, but must be 0 or more")
    return count


def _counterparts(layers: Layers) -> dict[type, type]:
    """Our classes for layers with code of their own. Only their models pay for the import."""
    if not any(type(own).__name__.startswith(("Longformer", "LED")) for own in layers.values()):
        return {}
    from oarlock.transformers._longformer import COUNTERPARTS

    return COUNTERPARTS


def _switch(who: str, model: torch.nn.Module, layers: Layers) -> None:
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules()]
    before = [(own, own._attn_implementation) for own in configs if hasattr(own, "sub_configs")]
    for part in models_in(model):
        part.set_attn_implementation(NAME)
    # transformers misses a layer whose configuration is a copy that no inner model owns.
    owned = {id(own.config) for own in models_in(model)}
    if isinstance(model, PreTrainedModel) and model.config._attn_implementation == NAME:
        for layer in layers.values():
            if id(layer.config) not in owned:
                layer.config._attn_implementation = NAME
    left = {name: own for name, own in layers.items() if own.config._attn_implementation != NAME}
    if not left:
        return
    setting = next(iter(left.values())).config._attn_implementation
    for config, implementation in before:
        config._attn_implementation = implementation
    raise ValueError(
        f"{who}: model's {name_some(left)} is set to {setting!r}, but must be set to "
        f'"{NAME}": give {who} the whole model, or load it with attn_implementation="{NAME}"'
    )


def _choice_of(make_pattern: Callable[[int, int], Pattern], layers: Layers) -> Choice:
    """A function that is given again keeps its plans, and a pending backward pass stays valid."""
    for layer in layers.values():
        choice: Choice | None = vars(layer).get(CHOICE)
        if choice is not None and choice.make_pattern is make_pattern:
            return choice
    return Choice(make_pattern)
