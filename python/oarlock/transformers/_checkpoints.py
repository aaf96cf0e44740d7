"""What a model's configuration says of Oarlock, so that it never loads as a different model.

A window is stored whole. A pattern's function cannot be, so a mark is, and a model that is built
from a marked configuration refuses to run until it has a pattern again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from oarlock.transformers._calls import SWITCHED
from oarlock.transformers._guards import CHOICE, Debt, give_guard, is_owed_a_pattern
from oarlock.transformers._layers import Layers, find_self_attention, models_in, name_some
from oarlock.transformers._pairs import NAME
from oarlock.transformers._quantizer import describe_layers
from oarlock.transformers._window import WINDOW, Window

_PATTERN, _LAYERS = "oarlock_pattern", "quantization_config"
# transformers itself refuses our name there, unless Oarlock has been imported.
_ATTENTION = "attn_implementation"
_FORMAT_VERSION = 1


def store_window(config: Any, window: Window | None) -> None:
    vars(config).pop(WINDOW, None)
    vars(config).pop(_ATTENTION, None)
    if window is not None:
        vars(config).update({WINDOW: _described(window), _ATTENTION: NAME})


def stored_window(config: Any) -> dict[str, Any] | None:
    """The options of `use_oarlock`, if the configuration asks for that."""
    match mark := vars(config).get(WINDOW):
        case None:
            return None
        case {"version": version, "window": window, "first_tokens": count} if (
            version == _FORMAT_VERSION
        ):
            if window is not None and (setting := config._attn_implementation) != NAME:
                raise ValueError(
                    f"oarlock.transformers: this model has a window, which {_ATTENTION}="
                    f"{setting!r} would ignore: load it without that argument"
                )
            return {"window": window, "first_tokens": count}
        case _:
            raise _unreadable(WINDOW, mark)


def await_pattern(model: PreTrainedModel) -> None:
    match mark := vars(model.config).get(_PATTERN):
        case None:
            return
        case {"version": version, "layers": int(count)} if version == _FORMAT_VERSION:
            layers, _ = find_self_attention(model)
        case _:
            raise _unreadable(_PATTERN, mark)
    debt = Debt(min(count, len(layers)))
    for name, layer in layers.items():
        give_guard(name, layer, debt)


def forget_saved_pattern(model: torch.nn.Module) -> None:
    for part in models_in(model):
        vars(part.config).pop(_PATTERN, None)


@contextlib.contextmanager
def marked_for_saving(model: PreTrainedModel) -> Iterator[dict[str, Any]]:
    """The marks follow the layers, as models may share a configuration. It gives more options."""
    own_keys = [_PATTERN, WINDOW, _ATTENTION]
    marks = _marks_of(model)
    options = {}
    if (layers := describe_layers(model)) is not None:
        if vars(model.config).get(_LAYERS) is not None:
            raise NotImplementedError(
                "save_pretrained: the model has Oarlock's linear layers and another library's "
                "quantization_config, but a checkpoint holds only one"
            )
        own = marks[id(model.config)][1]
        own[_LAYERS] = layers
        if layers["packed"]:
            # Splitting or joining weights, as an older layout may ask, would destroy packed ones.
            options["save_original_format"] = False
            # It needs Oarlock in any case, and so stays switched.
            if vars(model).get(SWITCHED):
                own.setdefault(WINDOW, _described(None))
    earlier = []
    for config, own in marks.values():
        keys = [*own_keys, *own]
        earlier.append((config, keys, {k: vars(config).pop(k) for k in keys if k in vars(config)}))
        vars(config).update(own)
    try:
        yield options
    finally:
        for config, keys, values in earlier:
            for key in keys:
                vars(config).pop(key, None)
            vars(config).update(values)


def _marks_of(model: PreTrainedModel) -> dict[int, tuple[Any, dict[str, Any]]]:
    """Also for the configuration of each tower, as a tower can be loaded alone."""
    marks: dict[int, tuple[Any, dict[str, Any]]] = {}
    unstored = _with_windows(model)
    saved = set(map(id, _configs_in(model.config)))
    # A model comes before its parts, so a configuration speaks for the largest that has it.
    for part in models_in(model):
        if id(part.config) in marks or id(part.config) not in saved:
            continue
        own: dict[str, Any] = {}
        marks[id(part.config)] = part.config, own
        if layers := sum(map(_needs_pattern, part.modules())):
            own |= {_PATTERN: {"version": _FORMAT_VERSION, "layers": layers}, _ATTENTION: NAME}
        if not _with_windows(part):
            continue
        own[_ATTENTION] = NAME
        attending = set(find_self_attention(part)[0].values())
        if len(windows := {vars(layer).get(WINDOW) for layer in attending}) == 1:
            own[WINDOW] = _described(*windows)
            unstored = {name: x for name, x in unstored.items() if x not in attending}
    if unstored:
        raise NotImplementedError(
            f"save_pretrained: the window of {name_some(unstored)} cannot be stored, as it shares "
            "its configuration with layers that have another: give use_oarlock the whole model"
        )
    return marks


def _configs_in(config: Any) -> list[Any]:
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(inner for own in parts if own is not None for inner in _configs_in(own))]


def _with_windows(model: torch.nn.Module) -> Layers:
    return {name: own for name, own in model.named_modules() if vars(own).get(WINDOW) is not None}


def _needs_pattern(module: torch.nn.Module) -> bool:
    return vars(module).get(CHOICE) is not None or is_owed_a_pattern(module)


def _described(window: Window | None) -> dict[str, Any]:
    neighbours, count = (None, 0) if window is None else (window.neighbours, window.first_tokens)
    return {"version": _FORMAT_VERSION, "window": neighbours, "first_tokens": count}


def _unreadable(key: str, mark: Any) -> ValueError:
    return ValueError(
        f"oarlock.transformers: the configuration's {key} is {mark!r}, but this version of "
        f"Oarlock reads only format {_FORMAT_VERSION}"
    )
