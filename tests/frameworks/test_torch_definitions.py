"""What a definition declares, as PyTorch follows it: derivatives, sizes and autocast."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import oarlock as ol
from cases import PATTERN
from peaks import assert_a_constant_bias_costs_no_gradient


def randn(*shape):
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)


def test_a_forward_mode_operator_gives_tangents(contracts):
    a, b = randn(2, 1, 4), randn(3, 4)
    modes = {"check_backward_ad": False, "check_batched_forward_grad": True}
    assert gradcheck(contracts.dot, (a, b), check_forward_ad=True, **modes)
    torch.testing.assert_close(func.jacfwd(contracts.dot, 1)(a[0, 0], b[0]), a[0, 0])
    with pytest.raises(NotImplementedError, match="dot: a needs a gradient, but there is no back"):
        contracts.dot(a, b).sum().backward()


def test_a_tangent_of_a_tangent_is_refused_where_it_is_not_defined(contracts):
    with pytest.raises(NotImplementedError, match="dot_tangent: forward-mode derivatives are not"):
        func.jacfwd(func.jacfwd(lambda a: contracts.dot(a, a)))(randn(3))


def test_formulas_give_both_modes(contracts):
    assert gradcheck(contracts.square, randn(2, 3), check_forward_ad=True)
    assert gradgradcheck(contracts.square, randn(2, 3), check_fwd_over_rev=True)


@pytest.mark.parametrize(
    ("outer", "inner"), [*itertools.product([func.jacfwd, func.jacrev], repeat=2)]
)
def test_the_modes_nest_in_any_order(contracts, outer, inner):
    def hessian(square):
        return outer(inner(lambda x: func.vmap(square)(x).sin().sum()))(randn(2, 3))

    torch.testing.assert_close(hessian(contracts.square), hessian(torch.square))


def test_a_formula_takes_an_absent_inputs_tangent_for_zero_and_refuses_its_value(contracts):
    x, w = randn(2, 3), randn(3)
    assert gradcheck(contracts.shifted, (x, w), check_forward_ad=True)
    assert gradcheck(lambda b: contracts.shifted(x, w, b), randn(1), check_forward_ad=True)
    with pytest.raises(NotImplementedError, match="for x's derivative uses w, which was left out"):
        contracts.shifted(x).sum().backward()


def test_a_number_keeps_its_own_type_under_autograd(contracts):
    x = torch.tensor([0.25, 0.75], dtype=torch.float64, requires_grad=True)
    assert contracts.above(x, 0.5).tolist() == [False, True]


def test_vmap_loops_over_a_leading_dimension_that_is_no_batch(contracts):
    x = torch.ones(3, 2, dtype=torch.float64)
    torch.testing.assert_close(func.vmap(contracts.running_sums)(x, x), 2 * x)


def test_a_size_from_a_pattern_may_go_on_to_another_operator_in_a_program(contracts):
    def project(x, w, pattern):
        return ol.linear(contracts.differences(x, x.cos(), pattern), w)

    arguments = randn(2, 6), randn(PATTERN.nnz, 3), PATTERN
    compiled = torch.compile(project, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), project(*arguments))


def test_a_compiled_program_gives_a_value_for_each_pair_of_any_pattern(contracts):
    compiled = torch.compile(contracts.differences, fullgraph=True, backend="aot_eager")
    x, y = randn(2, 6), randn(2, 6).detach().cos()
    for pattern in (PATTERN, ol.Pattern.causal(6), ol.Pattern.window(6, 1)):
        rows, columns = torch.from_numpy(pattern.to_mask()).nonzero().T
        found, expected = compiled(x, y, pattern), x[:, rows] - y[:, columns]
        torch.testing.assert_close(found, expected)
        gradients = [torch.autograd.grad(z.square().sum(), x) for z in (found, expected)]
        torch.testing.assert_close(*gradients)


def test_vmap_keeps_the_broadcasting_of_each_example(contracts):
    a, b = randn(5, 4).detach(), randn(5, 3, 4).detach()
    torch.testing.assert_close(func.vmap(contracts.dot)(a, b), (a[:, None] * b).sum(-1))
    torch.testing.assert_close(func.vmap(contracts.dot, (0, None))(a, b), (b @ a.T).movedim(2, 0))


def test_autocast_does_not_round_a_table(contracts):
    x = torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16):
        widths, total = contracts.bits(x, x, torch.arange(2))
        assert contracts.bits(x, x.half(), torch.arange(2))[0].tolist() == [16, 32, 64]
    assert (widths.tolist(), total.dtype) == ([16, 32, 64], torch.float32)


@pytest.mark.parametrize("wrap", ["", "torch.compile(backend='aot_eager', dynamic=True)"])
def test_a_constant_bias_costs_no_gradient(python, wrap):
    step = f"""
        import torch
        def attend(q, bias, pattern):
            return ol.sparse_attention(q, q, q, pattern, bias=bias).sum()
        run = {wrap}(attend)
        small = torch.ones(16, 5, 4, requires_grad=True)
        run(small, torch.ones(16, 15), ol.Pattern.causal(5)).backward()
        def step(trains_bias):
            own = torch.from_numpy(bias).requires_grad_(trains_bias)
            run(torch.from_numpy(q).requires_grad_(), own, pattern).backward()"""
    assert_a_constant_bias_costs_no_gradient(python, step)
