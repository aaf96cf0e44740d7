"""Running an encoder on the real tokens of a padded batch, laid end to end in one row.

Only attention mixes tokens, so nothing else in the model needs to know.
"""

from collections.abc import Callable
from typing import Any

import torch

from oarlock._libraries import torch_private as private
from oarlock.transformers._masks import mask_of
from oarlock.transformers._pairs import FAR
from oarlock.transformers._rule_patterns import Recipe
from oarlock.transformers._rules import Frame, Rule
from oarlock.transformers._values import has_values, is_mapped, is_traced

# The argument by which the layers get the Packing.
PACKING = "oarlock_packing"
# The argument by which a head asks for the first position's states, even if that is padding.
READS_FIRST = "oarlock_reads_first"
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


class Packing:
    """Between the batch's [B, L] places and the [1, T] real tokens.

    With `keeps_first`, each row's first place is among those. If it is padding, it is no key.
    """

    def __init__(self, is_real: torch.Tensor, keeps_first: bool) -> None:
        self.is_real = is_real
        batch, length = is_real.shape
        is_kept = (_with_first(is_real) if keeps_first else is_real).flatten()
        self.places = is_kept.nonzero()[:, 0]
        if is_traced():
            private.check_in_program(self.places.shape[0] > 0)
        # For each place, and the end, the number of tokens before it.
        self.before = torch.nn.functional.pad(is_kept.cumsum(0), (1, 0))
        items = self.places // length
        self.rows, self.first_keys = (items * length)[:, None], (~is_real[items, :1]).long()
        self.frame = Frame(batch, length, length, 0, 0)
        self.texts = self._packed_keys(torch.arange(2, device=is_real.device) * length)
        self._masks: dict[tuple[int | None, bool], Any] = {}

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        whole = padded.expand(*self.is_real.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        padded = packed.new_zeros(self.is_real.numel(), *packed.shape[2:])
        return padded.index_copy_(0, self.places, packed[0]).unflatten(0, self.is_real.shape)

    def mask(self, sliding_window: int | None, with_sight: bool) -> Any:
        """The padded batch's, with the window as FlashAttention reads that argument."""
        if (key := (sliding_window, with_sight)) not in self._masks:
            reach = FAR if sliding_window is None else sliding_window - 1
            rule, is_real = Rule(left=reach, right=reach), self.is_real
            recipe = Recipe(self.frame, rule, None, False, is_real.device, is_real, self.frame.keys)
            self._masks[key] = mask_of(recipe, with_sight)
        return self._masks[key]

    def ranges(self, padded: torch.Tensor | None) -> torch.Tensor:
        """The same keys as the padded batch's `key_range` and padding leave."""
        if padded is None:
            return self.texts
        return self._packed_keys(self.pack(padded if padded.ndim == 3 else padded[None])[0])

    def _packed_keys(self, ranges: torch.Tensor) -> torch.Tensor:
        return self.before[self.rows + ranges.clamp(max=self.frame.keys).maximum(self.first_keys)]


def run_without_padding(model: Any, forward: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`given` has all the arguments by name."""
    shows_first = given.pop(READS_FIRST, False)
    if (is_real := real_tokens(model, given)) is None:
        return forward(model, **given)
    as_tuple = wants_tuple(model, given)
    given = given | {"return_dict": True}
    has_pooler = getattr(model, "pooler", None) is not None
    packing = None
    if _can_pack(model, is_real, given):
        packing = Packing(is_real, shows_first or has_pooler)
        given = _packed_arguments(model, given, packing)
    outputs = forward(model, **given)
    is_hidden = ~(_with_first(is_real) if shows_first else is_real)[..., None]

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
    if getattr(model.config, "is_decoder", False) or not torch.is_tensor(mask):
        return None
    if not (torch.is_tensor(tokens) and mask.ndim == 2 and tokens.shape[:2] == mask.shape):
        return None
    return None if has_values(mask) and mask.all() else mask.to(tokens.device, torch.bool)


def wants_tuple(model: Any, given: dict[str, Any]) -> bool:
    asked = given.get("return_dict")
    return not (model.config.return_dict if asked is None else asked)


def _with_first(is_real: torch.Tensor) -> torch.Tensor:
    return is_real | (torch.arange(is_real.shape[1], device=is_real.device) == 0)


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
