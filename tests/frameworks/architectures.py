"""Tries `use_oarlock` on a tiny random model of each architecture that transformers has.

It writes docs/supported-models.md, and fails if a model that was accepted differs from eager.
"""

import argparse
import contextlib
import copy
import inspect
import re
import textwrap
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from oarlock.transformers import _attention, _by_pattern, _chosen, _longformer, use_oarlock
from oarlock.transformers._layers import find_own_attention

PAGE = Path(__file__).parents[2] / "docs/supported-models.md"
MOST_PARAMETERS = 30_000_000
# By the end of a setting's name. A setting that is smaller already stays.
SIZES = {
    r"vocab_size(_per_layer_input)?": 300,
    r"(intermediate_size(_mlp)?|ffn_dim|d_ff|d_inner|mlp_dim|ff_dim|ffn_hidden_size)": 48,
    r"(key_value_heads|kv_heads?|query_groups)": 2,
    r"(attention_heads|n_heads?|num_heads)": 4,
    r"(_experts_per_tok|moe_topk|top_k_experts|moe_k)": 2,
    r"(num_experts|local_experts|routed_experts)": 4,
    r"(lora_rank)": 16,
    r"(n_group|topk_group)": 1,
    r"(sliding_window|attention_window|local_attention)": 8,
    r"(max_position_embeddings)": 512,
    r"(image_size)": 224,
}
WIDTHS = r"(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|^dim)"
HEAD_SIZES = r"(^head_dim|d_kv|rotary_dim|kv_channels)"
DEPTHS = r"(hidden_layers|n_layers?|num_layers|coder_layers|^depth)"

MATCHES, REFUSED, NEVER_CALLS, UNTRIED, DIFFERS = VERDICTS = (
    "Match eager attention",
    "Refused",
    "Never call Oarlock",
    "Accepted, but not compared",
    "Differ from eager attention",
)
MEANINGS = {
    MATCHES: "These ran on Oarlock, and gave the results of eager attention. A model of several "
    "parts was compared on the parts that its inputs reached, which is often the text alone.",
    REFUSED: "These have an attention layer with code of its own, or use something that "
    "[is refused](models.md#what-is-refused). The error names the layer or the cause. You can "
    "often still switch a part of the model, such as its language model.",
    NEVER_CALLS: "Oarlock finds no attention layer in the default configurations of these, so "
    "`use_oarlock` raises an error. "
    "You can still [pack their linear layers](frameworks.md#packed-layers).",
    UNTRIED: "`use_oarlock` accepts these, but the script cannot make a tiny model or inputs "
    "that eager attention runs. Compare such a model with eager attention yourself.",
    DIFFERS: "These are faults.",
}


def shrunk(settings, depth, head_size):
    limits = SIZES | {WIDTHS: 4 * head_size, HEAD_SIZES: head_size}
    limits |= {DEPTHS: depth} if depth else {}

    def small(name, value):
        if isinstance(value, dict) and name.endswith("config"):
            return shrunk(value, depth, head_size)
        if type(value) is not int:
            return value
        if name.endswith(("token_id", "token_index")):
            return value if value < 256 else 256 + value % 41
        return next(
            (min(value, x) for end, x in limits.items() if re.search(f"{end}$", name)), value
        )

    lengths = {
        x for name, x in settings.items() if re.search(f"{DEPTHS}$", name) and type(x) is int
    }
    own = {name: small(name, value) for name, value in settings.items()}
    for name, value in own.items():
        if depth and isinstance(value, list) and len(value) in lengths and "layer" in name:
            own[name] = value[:depth]
    if own.get("qk_rope_head_dim"):  # Latent attention has as many key heads as query heads.
        own |= {"head_dim": own["qk_rope_head_dim"]} if "head_dim" in own else {}
        own["num_key_value_heads"] = own.get("num_attention_heads")
    return own


def tiny_models(config):
    """The deeper ones have every kind of layer. Rotary positions in 3D need heads of 128."""
    for depth, head_size in (6, 16), (2, 16), (None, 16), (4, 128):
        with contextlib.suppress(Exception):
            own = type(config).from_dict(shrunk(config.to_dict(), depth, head_size))
            if outline(own).num_parameters() <= MOST_PARAMETERS:
                torch.manual_seed(0)
                yield transformers.AutoModel.from_config(own, attn_implementation="eager").eval()


def outline(config):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(
            copy.deepcopy(config), attn_implementation="eager"
        )


def inputs_to_try(model):
    """From all that the model takes, down to one kind of input."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", 64)
    sides = (size, size) if isinstance(size, int) else size
    mask = (torch.arange(24) < torch.tensor([[24], [21]])).long()
    frames = 2 * getattr(config, "max_source_positions", 32)
    features = torch.randn(2, getattr(config, "num_mel_bins", 80), frames)
    kinds = [
        {"input_ids": torch.randint(4, 20, mask.shape), "attention_mask": mask},
        {"pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), *sides)},
        {"input_values": torch.randn(2, 4000)},
        {"input_features": features.mT},
        {"input_features": features},
    ]
    kinds = [kind for kind in kinds if next(iter(kind)) in takes]
    together = {name: value for kind in kinds for name, value in kind.items()}
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        return [x | {"decoder_input_ids": torch.randint(4, 20, (2, 7))} for x in (together, *kinds)]
    return [together, *kinds]


@torch.no_grad()
def result_of(model, inputs):
    torch.manual_seed(0)
    out = model(**inputs)
    while not torch.is_tensor(out):
        out = out[0]
    mask = inputs.get("attention_mask")
    is_by_token = mask is not None and out.shape[:2] == mask.shape
    return (out[mask.bool()] if is_by_token else out).float()


def runs(config):
    """A tiny model, its inputs, and what eager attention gives for them."""
    for model in tiny_models(config):
        with contextlib.suppress(Exception):
            for inputs in inputs_to_try(model):
                with contextlib.suppress(Exception):
                    if (expected := result_of(model, inputs)).isfinite().all():
                        yield model, inputs, expected


def compare(model, inputs, expected):
    calls = []
    with contextlib.ExitStack() as stack:
        for module in _attention, _by_pattern, _chosen, _longformer:
            for name in {"sparse_attention", "selected_attention"} & vars(module).keys():
                spy = mock.patch.object(module, name, wraps=getattr(module, name))
                calls.append(stack.enter_context(spy))
        try:
            got = result_of(use_oarlock(model), inputs)
        except NotImplementedError as error:
            return REFUSED, error
        except Exception as error:
            return DIFFERS, repr(error)
    if not any(call.called for call in calls):
        return UNTRIED, "these inputs reach no attention layer"
    error = ((got - expected).abs().max() / expected.abs().max()).item()
    return MATCHES if error <= 1e-4 else DIFFERS, f"a relative error of {error:.1e}"


def judge(kind):
    """The verdict and its cause. There is none if transformers cannot build its own default."""
    try:
        config = transformers.AutoConfig.for_model(kind)
        whole = outline(config)
    except Exception as error:
        return None, repr(error)
    try:
        use_oarlock(whole)
    except (NotImplementedError, ValueError) as error:
        has_none = "has no self-attention" in str(error) and not find_own_attention(whole)
        return NEVER_CALLS if has_none else REFUSED, error
    if (run := next(runs(config), None)) is None:
        return UNTRIED, ""
    model, inputs, expected = run
    verdict, cause = compare(copy.deepcopy(model), inputs, expected)
    if verdict == DIFFERS:  # A random model may magnify float32's rounding, in eager attention too.
        inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
        return compare(model.double(), inputs, result_of(model, inputs))
    return verdict, cause


def page_of(verdicts):
    opening = (
        "This page says what [`use_oarlock`](models.md) does with each architecture of "
        f"transformers {transformers.__version__}, by its `model_type`. "
        "`make test-architectures` writes it. The "
        "script builds a tiny random model of each architecture, and runs a padded batch through "
        "it, in float32 or, where rounding decides, in float64. "
        "A model matches if no output differs from eager attention's by more than "
        f"0.0001 of the largest. It leaves out the {list(verdicts.values()).count(None)} "
        "architectures that need another package or have no default configuration."
    )
    parts = ["# Supported models", opening]
    for verdict in VERDICTS:
        if kinds := [f"`{kind}`" for kind, own in sorted(verdicts.items()) if own == verdict]:
            parts += [f"## {verdict} ({len(kinds)})", MEANINGS[verdict], ", ".join(kinds)]
    return "\n\n".join(textwrap.fill(x, 110, break_on_hyphens=False) for x in parts) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="try only these, and write no page")
    chosen = parser.parse_args().kinds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = {}
    for kind in chosen or MODEL_MAPPING_NAMES:
        verdicts[kind], cause = judge(kind)
        print(f"{kind}: {verdicts[kind] or 'Left out'}: {cause}"[:300], flush=True)
    if not chosen:
        PAGE.write_text(page_of(verdicts), encoding="utf-8")
    return int(DIFFERS in verdicts.values())


if __name__ == "__main__":
    raise SystemExit(main())
