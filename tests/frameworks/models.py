"""Models of transformers in pairs, the first on PyTorch's attention and the second on ours."""

import copy
import inspect
import re

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import oarlock as ol
import oarlock.transformers
from oarlock.transformers import _attention, _by_pattern

# Older versions of transformers have the second name for the argument.
_TAKES_CACHE = "cache" in inspect.signature(transformers.LlamaModel.forward).parameters
CACHE = "cache" if _TAKES_CACHE else "past_key_values"

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    # Large enough that a wrong pair shows in the logits.
    "initializer_range": 0.3,
}


def window(*shape):
    return ol.Pattern.window(shape, left=4, right=4)


def window_and_first(*shape):
    return window(*shape) | ol.Pattern.global_tokens(shape, range(4))


def small(kind="mistral", peer="sdpa", auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    theirs, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in (peer, "oarlock")
    )
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def switched(kind, auto, **options):
    """With eager attention, and a copy after `use_oarlock`. Dropout is off, in training too."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    for name, value in config.to_dict().items():
        if re.search("drop(out)?(_prob|_rate)?$", name) and value and name not in options:
            setattr(config, name, 0.0)
    theirs = auto.from_config(config, attn_implementation="eager").eval()
    return theirs, oarlock.transformers.use_oarlock(copy.deepcopy(theirs))


def padded(lengths, side):
    places = torch.arange(max(lengths))
    mask = (places.flip(0) if side == "left" else places) < torch.tensor(lengths)[:, None]
    ids = torch.randint(2, 100, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def assert_same_outputs(models, batch, tolerance=1e-3, **options):
    """What a model gives at a padded place means nothing."""
    with torch.no_grad():
        theirs, ours = (model(**batch, **options)[0] for model in models)
    kept = batch["attention_mask"].bool() if "attention_mask" in batch else ...
    assert ours.isfinite().all()
    torch.testing.assert_close(ours[kept], theirs[kept], atol=tolerance, rtol=0)


def assert_same_gradients(models, loss_of):
    gradients = []
    for model in models:
        loss_of(model.train()).backward()
        gradients.append({k: x.grad for k, x in model.named_parameters() if x.grad is not None})
    largest = max(own.abs().max().item() for own in gradients[0].values())
    torch.testing.assert_close(gradients[1], gradients[0], atol=1e-4 * largest, rtol=0)


def greedy(model, batch, tokens=12, **options):
    return model.generate(
        **batch, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False, **options
    ).tolist()


def next_token_loss(model, batch):
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return model(**batch, labels=ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)).loss


def fine_tune(model, batch, loss_of=next_token_loss, rate=1e-2):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    losses = []
    for _ in range(3):
        loss = loss_of(model.train(), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def record_patterns(monkeypatch):
    """None stands for a call that needed none."""
    patterns = []

    def attend(q, k, v, pattern, **options):
        patterns.append(pattern)
        return ol.sparse_attention(q, k, v, pattern, **options)

    for module in (_attention, _by_pattern):
        monkeypatch.setattr(module, "sparse_attention", attend)
    return patterns


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.numel())
        return result
