"""Writes one small file of each stored format. The stored model names a function of this module."""

import functools
import pickle
from pathlib import Path

import numpy as np

import oarlock as ol


def window_and_first(*shape):
    return ol.Pattern.window(shape, left=2) | ol.Pattern.global_tokens(shape, [0])


def patterns(rng):
    made = {
        "causal": ol.Pattern.causal((5, 9)),
        "dilated": ol.Pattern.window(24, 3, 1, dilation=2) | ol.Pattern.window(24, 2, dilation=3),
        "global": window_and_first(12, 12),
        "heads": ol.Pattern.stack(ol.Pattern.window(10, 2, dilation=d) for d in (1, 2, 3)),
        "batch": ol.Pattern.from_mask(rng.random((2, 2, 6, 7)) < 0.4),
        "empty": ol.Pattern.from_mask(np.zeros((3, 0), bool)),
    }
    return {name: (pattern, pattern.to_mask()) for name, pattern in made.items()}


def weights(rng):
    import ml_dtypes

    w = rng.standard_normal((5, 3))
    made = {
        (compute, np.dtype(dtype).name): ol.pack_weight(w.astype(dtype), compute)
        for compute in ("float", "int8", "int16", "int32", "int32_ll")
        for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
    }
    return {name: (packed, packed.unpack()) for name, packed in made.items()}


def sparse_arrays():
    made = {
        "csr": ol.Csr([0, 3, 3, 4], np.int32([2, 0, 2, 1]), np.float32([1, 2, 3, 0]), (3, 4)),
        "vector": ol.Csr([0, 1], [2], [5], (4,)),
        "rows": ol.RowSparse([3, 1, 3], np.arange(12.0).reshape(3, 2, 2) * 1j, (5, 2, 2)),
    }
    return {name: (array, array.to_dense()) for name, array in made.items()}


def names():
    """Functions and classes, which pickle by their names, as in a model's configuration."""
    functions = "sparse_attention", "linear_backward", "inverse", "add", "pack_weight", "to_device"
    return {
        **{name: getattr(ol, name) for name in functions},
        "window": functools.partial(ol.Pattern.window, left=1),
        "results": ol.inverse_ex(np.diag([2.0, 4.0])),
    }


def write_modules(folder):
    import torch

    import oarlock.torch

    torch.manual_seed(0)
    x = torch.randn(2, 12, 4)
    modules = {
        "attention": (oarlock.torch.SparseAttention(window_and_first(12, 12), 0.3), (x, x, x)),
        "linear": (oarlock.torch.Linear(4, 3, compute="int8"), (x,)),
        "activated": (oarlock.torch.Linear(4, 3, compute="int16", activation="gelu"), (x,)),
        "converted": (oarlock.torch.convert_linear(torch.nn.Linear(4, 3), "int8"), (x,)),
    }
    with torch.no_grad():
        ran = {name: (module.eval(), xs, module(*xs)) for name, (module, xs) in modules.items()}
    torch.save(ran, folder / "modules.pt")
    states = {name: (module.state_dict(), xs, y) for name, (module, xs, y) in ran.items()}
    torch.save(states, folder / "state_dicts.pt")


def write_model(folder):
    import torch
    import transformers

    import oarlock.transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_layer": 2, "n_head": 2, "n_embd": 4}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    model = oarlock.transformers.use_pattern(transformers.GPT2Model(config), window_and_first)
    ids = torch.randint(16, (2, 12))
    with torch.no_grad():
        torch.save((model.eval(), ids, model(ids).last_hidden_state), folder / "model.pt")


def write_shipped(name):
    """A checkpoint and two exported programs, with windows, patterns and packed layers."""
    import jax
    import torch
    import transformers

    import oarlock.jax
    import oarlock.torch
    from oarlock.transformers import use_oarlock, use_pattern

    folder = Path(name)
    folder.mkdir()
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 16, "n_layer": 1, "n_head": 2, "n_embd": 8}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    model = use_oarlock(transformers.GPT2Model(config).eval(), window=3, first_tokens=1)
    oarlock.torch.pack_linear(model.h[0].attn, "int8_blocks")
    oarlock.torch.convert_linear(model.h[0].mlp, "int8")
    ids = torch.randint(16, (2, 12))
    with torch.no_grad():
        arrays = {"ids": ids, "checkpoint": model(ids).last_hidden_state}
        model.save_pretrained(folder / "checkpoint")
        arrays["marked"] = use_pattern(model, window_and_first)(ids).last_hidden_state
        model.save_pretrained(folder / "marked")

    x, w = np.split(np.random.default_rng(0).standard_normal((20, 8), np.float32), [12])
    packed, pattern = ol.pack_weight(w, "int8"), window_and_first(12, 12)

    def block(x):
        return ol.sparse_attention(
            ol.linear(x, packed, activation="relu"), x, x, pattern, scale=0.3
        )

    # JAX would store the paths of this machine's files.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    exported = jax.export.export(jax.jit(block), disabled_checks=oarlock.jax.DISABLED_CHECKS)(x)
    (folder / "block.jax").write_bytes(exported.serialize())
    module = type("Block", (torch.nn.Module,), {"forward": lambda _, x: block(x)})()
    program = torch.export.export(module, (torch.tensor(x),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "block.pt2")
    np.savez(folder / "arrays.npz", x=x, block=block(x), **arrays)


def write(name):
    folder = Path(name)
    folder.mkdir()
    rng = np.random.default_rng(0)
    stored = {"patterns": patterns(rng), "weights": weights(rng), "sparse": sparse_arrays()}
    for kind, objects in (stored | {"names": names()}).items():
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(objects))
    write_modules(folder)
    write_model(folder)
