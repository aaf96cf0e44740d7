"""Running an encoder on the real tokens of a padded batch, laid end to end in one row.

Only attention mixes tokens, so nothing else in the model needs to know.
"""

from collections.abc import Callable
from typing import Any

import torch

from oarlock.transformers._layers import models_in
from oarlock.transformers._packing import PACKING, Packing, with_first
from oarlock.transformers._values import has_values, is_mapped, is_traced

# The argument by which a head says what it reads, even if that is padding: "first", or "all".
READS = "oarlock_reads"
# The setting of a configuration whose model must compute on its padding.
KEEPS_PADDING = "oarlock_keeps_padding"
# Their layers mix tokens in attention alone, and hand it their `sliding_window`.
ENCODERS = frozenset(
    [
        "BertModel",
        "CamembertModel",
        "Data2VecTextModel",
        "DistilBertModel",
        "ElectraModel",
        "ErnieModel",
        "ModernBertModel",
        "RobertaModel",
        "RobertaPreLayerNormModel",
        "XLMRobertaModel",
        "XLMRobertaXLModel",
    ]
)
_OF_EACH_TOKEN = "input_ids", "inputs_embeds", "position_ids", "task_type_ids", "token_type_ids"


def run_without_padding(model: Any, forward: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`given` has all the arguments by name."""
    reads = given.pop(READS, None)
    if reads == "all" or (is_real := real_tokens(model, given)) is None:
        return forward(model, **given)
    shows_first = reads == "first"
    as_tuple = wants_tuple(model, given)
    given = given | {"return_dict": True}
    has_pooler = getattr(model, "pooler", None) is not None
    packing = None
    if _can_pack(model, is_real, given):
        packing = Packing(is_real, shows_first or has_pooler)
        given = _packed_arguments(model, given, packing)
    outputs = forward(model, **given)
    is_hidden = ~(with_first(is_real) if shows_first else is_real)[..., None]

    def restore(states: torch.Tensor) -> torch.Tensor:
        if packing is None:
            return states.masked_fill(is_hidden, 0)
        padded = packing.unpack(states)
        padded[:, :1].masked_fill_(is_hidden[:, :1], 0)
        return padded

    fields = dict(outputs)
    fields["last_hidden_state"] = restore(outputs.last_hidden_state)
    if "hidden_states" in fields:
        fields["hidden_states"] = tuple(
            None if own is None else restore(own) for own in outputs.hidden_states
        )
    if has_pooler and packing is not None:
        firsts = packing.before[: -1 : is_real.shape[1]]
        fields["pooler_output"] = model.pooler(outputs.last_hidden_state[0, firsts, None])
    outputs = type(outputs)(**fields)
    return outputs.to_tuple() if as_tuple else outputs


def _tokens(given: dict[str, Any]) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def real_tokens(model: Any, given: dict[str, Any]) -> torch.Tensor | None:
    """None if there is no padding to remove. If an argument does not fit, the model will say so."""
    mask: Any = given.get("attention_mask")
    tokens = _tokens(given)
    needs_padding = any(getattr(model.config, x, False) for x in ("is_decoder", KEEPS_PADDING))
    if needs_padding or not torch.is_tensor(mask):
        return None
    if not (torch.is_tensor(tokens) and mask.ndim == 2 and tokens.shape[:2] == mask.shape):
        return None
    return None if has_values(mask) and mask.all() else mask.to(tokens.device, torch.bool)


def keep_padding_that_is_read(model: torch.nn.Module) -> None:
    """ColBERT, in sentence-transformers, scores the masked tokens that it adds to a query."""
    for module in model.modules():
        if getattr(module, "query_expansion", None):
            for part in models_in(module):
                setattr(part.config, KEEPS_PADDING, True)


def wants_tuple(model: Any, given: dict[str, Any]) -> bool:
    asked = given.get("return_dict")
    return not (model.config.return_dict if asked is None else asked)


def _can_pack(model: Any, is_real: Any, given: dict[str, Any]) -> bool:
    # Chunks must divide the number of tokens.
    if getattr(model.config, "chunk_size_feed_forward", 0) or is_real.is_meta:
        return False
    if any(given.get(name) is not None for name in ("cu_seq_lens_q", "cache", "past_key_values")):
        return False
    return is_traced() or (not is_mapped(is_real) and bool(is_real.any()))


def _packed_arguments(model: Any, given: dict[str, Any], packing: Packing) -> dict[str, Any]:
    if given.get("position_ids") is None:
        given = given | {"position_ids": _positions(model.embeddings, given)}
    packed = {
        name: packing.pack(torch.atleast_2d(given[name]))
        for name in _OF_EACH_TOKEN
        if given.get(name) is not None
    }
    # With no mask, transformers would look for packed texts in the positions.
    ones = torch.ones_like(packing.places, dtype=torch.bool)[None]
    return given | packed | {"attention_mask": ones, PACKING: packing}


def _positions(embeddings: Any, given: dict[str, Any]) -> torch.Tensor:
    """Those that the model would give the padded batch. RoBERTa's family has a rule of its own."""
    tokens = _tokens(given)
    if not hasattr(embeddings, "create_position_ids_from_input_ids"):
        return torch.arange(tokens.shape[1], device=tokens.device)
    kind = "inputs_embeds" if given.get("input_ids") is None else "input_ids"
    return getattr(embeddings, f"create_position_ids_from_{kind}")(tokens, embeddings.padding_idx)
