"""Each framework's own way to repeat, and to vary, what dropout drops."""

import jax
import jax.numpy as jnp
import paddle
import pytest
import torch

import oarlock as ol

PATTERN = ol.Pattern.causal(40)


def dropped(x, seed=None):
    return ol.sparse_attention(x, x, x, PATTERN, dropout=0.5, seed=seed)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_pytorchs_generator_gives_the_seed_for_both_passes(is_compiled):
    def attend(v):
        return ol.sparse_attention(x, x, v, PATTERN, dropout=0.5)

    x, v = torch.ones(40, 1), torch.eye(40, requires_grad=True)
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    torch.manual_seed(1)
    first, second = function(v), function(v)
    torch.manual_seed(1)
    assert torch.equal(function(v), first)
    assert not torch.equal(second, first)
    # With the identity for v, the result is the weights.
    torch.testing.assert_close(torch.autograd.grad(first, v, torch.eye(40))[0], first.T)


@pytest.mark.parametrize(("backend", "budget"), [("aot_eager", 0.5), ("inductor", 0)])
def test_a_compiler_that_saves_memory_does_not_draw_again(backend, budget):
    def attend(*values):
        return [ol.sparse_attention(x, x, v, PATTERN, dropout=0.5) for v in values]

    x, values = torch.ones(40, 1), [torch.eye(40, requires_grad=True) for _ in range(2)]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        first, second = torch.compile(attend, fullgraph=True, backend=backend)(*values)
    gradients = torch.autograd.grad([first, second], values, [torch.eye(40)] * 2)
    torch.testing.assert_close(gradients, (first.T, second.T))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("function", [dropped, torch.func.grad(lambda x: dropped(x).sum())])
def test_a_program_with_no_backward_pass_draws_as_an_eager_call_does(function):
    compiled, x = torch.compile(function, fullgraph=True, backend="aot_eager"), torch.ones(40, 1)
    torch.manual_seed(1)
    found = compiled(x)
    torch.manual_seed(1)
    assert torch.equal(found, function(x))


def test_vmap_in_pytorch_draws_as_it_is_told():
    x = torch.ones(2, 40, 1)
    assert torch.equal(*torch.vmap(dropped, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(x))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey, jnp.asarray])
def test_jax_takes_a_traced_key(make_key):
    x, keys = jnp.ones((40, 1)), jnp.stack([make_key(1), make_key(2)])
    eager = jnp.stack([dropped(x, key) for key in keys])
    assert (jax.jit(jax.vmap(dropped, (None, 0)))(x, keys) == eager).all()
    assert (eager[0] != eager[1]).any()


def test_jax_has_no_generator_to_fall_back_on():
    with pytest.raises(ValueError, match="sparse_attention: seed is missing"):
        dropped(jnp.ones((40, 1)))


def test_paddles_generator_gives_the_seed():
    x = paddle.ones([40, 1])
    paddle.seed(1)
    first, second = dropped(x).tolist(), dropped(x).tolist()
    paddle.seed(1)
    assert dropped(x).tolist() == first != second
