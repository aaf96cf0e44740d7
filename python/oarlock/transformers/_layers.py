"""Which modules of a model are its self-attention. transformers has no flag that tells."""

import functools
import inspect
import re
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedModel

Layers: TypeAlias = dict[str, torch.nn.Module]

# Their keys are another sequence's, or are no tokens at all.
_OTHER_CLASSES = re.compile(r"Cross(Modal)?Att|Pooling|AttentionMap|AttentionResidual|Compressor")
_OTHER_PLACES = re.compile(r"cross_?att|encoder_att|encdec|\bx_attn|_to_(image|token)", re.I)
# The arguments by which a layer takes the states that its keys are made from.
_SOURCES_OF_KEYS = (
    "context",
    "cross_attention_states",
    "encoder_hidden_states",
    "key_value_states",
    "kv",
    "memory",
)
# A layer that takes queries and keys apart is self-attention when they are the same.
_QUERIES_AND_KEYS = {"query": "key", "queries": "keys", "query_tensor": "key_tensor", "q": "k"}

_ATTENTION_CALLS = re.compile(
    r"scaled_dot_product_attention|multi_head_attention_forward|flex_attention|flash_attn_\w*func"
)
_PROJECTIONS = frozenset(["c_attn", "q_proj", "qkv", "qkv_proj", "query", "query_key_value"])


def find_self_attention(model: torch.nn.Module) -> tuple[Layers, Layers]:
    """By name, the layers that call transformers' interface, and those with code of their own."""
    reachable, out_of_reach = {}, {}
    modules: Layers = dict(model.named_modules())
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]]
        if _is_never_self_attention(name, module, parent):
            continue
        # Merged attention has a text's own keys and the encoder's under one softmax.
        if _calls_interface(module) and "Merged" not in type(module).__name__:
            reachable[name] = module
        elif _calls_interface(module) or _attends_by_itself(module):
            out_of_reach[name] = module
    return reachable, out_of_reach


def find_own_attention(model: torch.nn.Module) -> Layers:
    """The layers, of self-attention or not, that never call transformers' interface."""
    return {
        name: module
        for name, module in model.named_modules()
        if not _calls_interface(module) and _attends_by_itself(module)
    }


def models_in(module: torch.nn.Module) -> list[PreTrainedModel]:
    return [own for own in module.modules() if isinstance(own, PreTrainedModel)]


def name_arguments(layer: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_parameter_names(layer.__class__), args, strict=False)), **kwargs}


def attends_to_itself(layer: torch.nn.Module, arguments: dict[str, Any]) -> bool:
    """Many models have one class for both kinds of attention, which only the call tells apart."""
    parameters = _parameter_names(layer.__class__)
    pairs = [(parameters[0] if parameters else "", source) for source in _SOURCES_OF_KEYS]
    for queries_name, keys_name in [*pairs, *_QUERIES_AND_KEYS.items()]:
        if keys_name not in parameters:
            continue
        queries, keys = arguments.get(queries_name), arguments.get(keys_name)
        are_apart = torch.is_tensor(queries) and torch.is_tensor(keys) and keys is not queries
        may_be_a_copy = keys_name in _QUERIES_AND_KEYS.values()
        if are_apart and not (may_be_a_copy and torch.equal(queries, keys)):
            return False
    return True


def name_some(layers: Layers) -> str:
    """For a message: the first of each class, with a count of the others."""
    names: dict[str, list[str]] = {}
    for name, layer in layers.items():
        names.setdefault(type(layer).__name__, []).append(name)
    return ", ".join(
        f"{first} ({kind}{f', and {len(others)} more' if others else ''})" if first else kind
        for kind, (first, *others) in names.items()
    )


def _is_never_self_attention(name: str, module: torch.nn.Module, parent: torch.nn.Module) -> bool:
    # PyTorch's own module serves any purpose, which only its owner's name tells.
    owner = parent if isinstance(module, torch.nn.MultiheadAttention) else module
    place = ".".join(name.split(".")[-2:])
    is_said_to_be = re.search(r"self_?att\w*$", name, re.I) is not None
    if _OTHER_CLASSES.search(type(owner).__name__) or _OTHER_PLACES.search(place):
        return not is_said_to_be
    context = _parameters(module.__class__).get("context")
    return context is not None and context.default is context.empty and _calls_interface(module)


def _calls_interface(module: torch.nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_used(module.__class__) and hasattr(module, "config")


def _attends_by_itself(module: torch.nn.Module) -> bool:
    names, kind = _names_used(module.__class__), type(module).__name__
    if any(map(_ATTENTION_CALLS.fullmatch, names)):
        return True
    has_softmax = not names.isdisjoint(["softmax", "Softmax"])
    if has_softmax and not _PROJECTIONS.isdisjoint(dict(module.named_children())):
        return True
    if not re.search(r"Att(entio)?n(Block)?$", kind):
        return False
    # Otherwise it may only wrap the module that attends.
    _, *inner = module.modules()
    is_wrapper = any("Att" in type(own).__name__ or _calls_interface(own) for own in inner)
    return has_softmax or (not is_wrapper and any(hasattr(own, "weight") for own in inner))


@functools.lru_cache(maxsize=1024)
def _names_used(kind: type) -> frozenset[str]:
    """The globals and attributes that the class's methods name, with those that it inherits."""
    bases = set(kind.__mro__) - set(PreTrainedModel.__mro__)
    methods = (own for base in bases for own in vars(base).values() if inspect.isfunction(own))
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods)
    return frozenset(name for code in codes if code is not None for name in code.co_names)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameter_names(kind: Any) -> tuple[str, ...]:
    return tuple(_parameters(kind))


@functools.lru_cache(maxsize=1024)
def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """Those of the nearest `forward` that names them, without `self`."""
    for base in kind.__mro__:
        if inspect.isfunction(forward := vars(base).get("forward")):
            parameters = list(inspect.signature(forward).parameters.values())[1:]
            if parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
                return {parameter.name: parameter for parameter in parameters}
    return {}
