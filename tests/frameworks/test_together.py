import doctest
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
import transformers

import needs
import oarlock as ol
import oarlock.compat.paddle
import oarlock.distributed
import oarlock.torch
import oarlock.transformers
from conftest import ROOT
from manual import FRAMEWORK_PAGES, blocks

MAKERS = {"PyTorch": torch.ones, "JAX": jnp.ones, "Paddle": paddle.ones}


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(MAKERS, 2)))
def test_tensors_of_two_frameworks_are_refused(ops, first, second):
    a, b = MAKERS[first]((2, 2)), MAKERS[second]((2, 2))
    with pytest.raises(TypeError, match=f"linear: w is {second}'s, but x is {first}'s"):
        ol.linear(a, b)
    with pytest.raises(TypeError, match=f"add: out is {second}'s, but a is {first}'s"):
        ol.add(a, 1, out=b)
    with pytest.raises(TypeError, match=rf"concat: xs\[1\] is {second}'s, but must be {first}'s"):
        ops.concat([a, b])


@pytest.mark.parametrize("framework", MAKERS)
def test_a_list_goes_by_the_framework_of_any_item(ops, framework):
    x = MAKERS[framework]((2, 2))
    assert type(ops.concat([np.ones((1, 2), np.float32), x])[0]) is type(x)


@pytest.mark.parametrize("modules", ["oarlock, torch, jax, paddle", "paddle, jax, torch, oarlock"])
def test_import_order_does_not_matter(python, modules):
    first, rest = modules.split(", ", 1)
    code = f"""
        import sys, {first}
        print(sorted({{"jax", "paddle", "torch"}} & set(sys.modules)))
        import {rest}
        pattern = oarlock.Pattern.causal(2)
        attend = lambda x: oarlock.sparse_attention(x, x, x, pattern).sum()
        print(torch.compile(attend, fullgraph=True, backend="eager")(torch.ones(2, 1)).item())
        print(jax.jit(attend)(jax.numpy.ones((2, 1))), attend(paddle.ones([2, 1])).item())"""
    assert python(code) == f"{[] if first == 'oarlock' else [first]}\n2.0\n2.0 2.0\n"


@pytest.mark.parametrize(
    "module", [oarlock.torch, oarlock.transformers, oarlock.distributed, oarlock.compat.paddle]
)
def test_the_docstrings_examples_hold(module):
    names = {"np": np, "ol": ol, "oarlock": oarlock, "torch": torch, "paddle": paddle}
    names |= {"transformers": transformers, "dist": torch.distributed}
    results = doctest.testmod(module, globs=names)
    assert (results.failed, results.attempted >= len(module.__all__)) == (0, True)


@pytest.mark.parametrize("page", FRAMEWORK_PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_hold(monkeypatch, page):
    text = "\n".join(blocks(page, "pycon"))
    if names := re.findall(r'"([\w-]+/[\w.-]+)"', text):
        needs.models(*names)
    monkeypatch.chdir(ROOT)
    example = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example)
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.fixture(autouse=True)
def _keep_gloo_on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def gradient_in_torch(attend, q, k, v):
    q = torch.tensor(q, requires_grad=True)
    attend(q, torch.tensor(k), torch.tensor(v)).sum().backward()
    return q.grad.numpy()


def gradient_in_jax(attend, q, k, v):
    return jax.jit(jax.grad(lambda *inputs: attend(*inputs).sum()))(q, k, v)


def gradient_in_paddle(attend, q, k, v):
    q = paddle.to_tensor(q, stop_gradient=False)
    attend(q, paddle.to_tensor(k), paddle.to_tensor(v)).sum().backward()
    return q.grad.numpy()


@pytest.mark.parametrize("gradient", [gradient_in_torch, gradient_in_jax, gradient_in_paddle])
def test_attentions_compute_reaches_both_passes(gradient):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 200, 64), np.float32)
    options = {"pattern": ol.Pattern.causal(200), "compute": "bfloat16"}
    out, lse = ol.sparse_attention(q, k, v, return_lse=True, **options)
    expected = ol.sparse_attention_backward(np.ones_like(out), q, k, v, out, lse, **options)[0]
    got = gradient(lambda *inputs: ol.sparse_attention(*inputs, **options), q, k, v)
    np.testing.assert_array_equal(got, expected)
