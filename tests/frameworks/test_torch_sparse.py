import itertools

import numpy as np
import pytest
import scipy.sparse
import torch

import oarlock as ol
from test_torch import misaligned, randn

LAYOUTS = {
    "dense": lambda x: x,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "coo": torch.Tensor.to_sparse,
    "rows": lambda x: x.to_sparse(1),
}
STORED = (
    torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]),
    torch.tensor([[0, 0, 0, 0], [1, 1, 0, 0], [0, 1, 0, 1]]),
)


@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, repeat=2))[1:], ids="-".join)
@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
def test_values_and_gradients_match_dense_arithmetic(name, layouts):
    *values, weights = randn((3, 4), (3, 4), (3, 4))
    dense = [(x * stored).requires_grad_() for x, stored in zip(values, STORED, strict=True)]
    own = [
        LAYOUTS[to](x.detach().clone()).requires_grad_()
        for to, x in zip(layouts, dense, strict=True)
    ]
    y, expected = getattr(ol, name)(*own), getattr(torch, name)(*dense)
    assert (y.layout is not torch.strided) == (name == "multiply" or "dense" not in layouts)
    torch.testing.assert_close(y.to_dense(), expected)
    grad = weights if y.layout is torch.strided else weights.sparse_mask(y.detach())
    gradients = torch.autograd.grad(y, own, grad)
    expected.backward(weights)
    for found, model, layout, stored in zip(gradients, dense, layouts, STORED, strict=True):
        kept = {"dense": 1, "rows": stored.any(1, keepdim=True)}.get(layout, stored)
        assert found.layout is LAYOUTS[layout](weights).layout
        torch.testing.assert_close(found.to_dense(), model.grad * kept)


def test_gradients_reach_the_values_that_a_matrix_was_made_from():
    values, factors = (
        torch.tensor([2.0, 3.0], requires_grad=True),
        torch.ones(2, 1).requires_grad_(),
    )
    matrix = torch.sparse_csr_tensor([0, 1, 2], [2, 0], values, (2, 3), check_invariants=True)
    ol.divide(matrix, factors * 2).values().sum().backward()
    assert (values.grad.tolist(), factors.grad.tolist()) == ([0.5, 0.5], [[-1.0], [-1.5]])


def test_an_embeddings_gradient_updates_its_rows_in_place():
    table = torch.nn.Embedding(1000, 3, sparse=True)
    table(torch.tensor([7, 2, 7])).sum().backward()
    weight = table.weight
    expected, version = weight.detach() - 0.5 * weight.grad.to_dense(), weight._version
    step = ol.multiply(weight.grad, 0.5)
    assert step.indices().tolist() == [[2, 7]]
    with pytest.raises(ValueError, match="subtract: a requires grad, but with out"):
        ol.subtract(weight, step, out=weight)
    with torch.no_grad():
        assert ol.subtract(weight, step, out=weight) is weight
    assert torch.equal(weight, expected)
    assert weight._version > version


def test_a_sparse_tensor_is_scaled_in_place():
    matrix = torch.eye(2).to_sparse_csr()
    ol.multiply(matrix, torch.tensor([2.0, 3.0]), out=matrix)
    assert matrix.values().tolist() == [2, 3]


def test_out_with_misaligned_values_is_refused():
    values = misaligned(torch.ones(2))
    matrix = torch.sparse_csr_tensor([0, 1, 2], [0, 1], values, check_invariants=True)
    rows = torch.sparse_coo_tensor([[0, 1]], values, is_coalesced=True, check_invariants=True)
    for out in (values, matrix, rows):
        with pytest.raises(ValueError, match="multiply: out is misaligned"):
            ol.multiply(out, 2.0, out=out)


def test_a_tensor_is_updated_in_place_by_a_sparse_array():
    weight, step = (
        torch.nn.Parameter(torch.ones(2, 1)),
        ol.RowSparse([1], np.float32([[3]]), (2, 1)),
    )
    for each in [weight]:
        with torch.no_grad():
            each -= step
            each += step * 2
    assert weight.tolist() == [[1], [4]]
    assert (weight.detach() - step).tolist() == [[1], [1]]
    with pytest.raises(ValueError, match="subtract: a requires grad"):
        weight -= step
    with torch.no_grad(), pytest.raises(RuntimeError, match="subtract: out"):
        weight -= step * 1j


def test_single_precision_is_updated_in_place_by_a_wider_sparse_array():
    weights = [torch.ones(2, 1), np.ones((2, 1), np.float32)]
    for weight in weights:
        weight -= ol.RowSparse([1], [[0.5]], (2, 1))
        weight += ol.Csr.from_dense([[2], [0]])
    assert [weight.tolist() for weight in weights] == [[[3], [0.5]]] * 2


def test_other_libraries_sparse_arrays_mix_in_unless_a_gradient_is_needed():
    matrix, x = scipy.sparse.eye_array(2, format="csr"), torch.ones(2, 2, requires_grad=True)
    assert isinstance(ol.multiply(matrix, x.detach()), scipy.sparse.csr_array)
    assert ol.add(matrix, x.detach()).tolist() == [[2, 1], [1, 2]]
    assert ol.add(matrix, torch.eye(2).to_sparse_csr()).layout is torch.sparse_csr
    with pytest.raises(TypeError, match=r"multiply: a is a csr_array, .* as b requires grad"):
        ol.multiply(matrix, x)


def test_a_second_derivative_and_a_change_in_place_are_refused():
    matrix, x = torch.eye(2).to_sparse_csr(), torch.ones(2, requires_grad=True)
    (gradient,) = torch.autograd.grad(ol.add(matrix, x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="add has no second derivative"):
        gradient.sum().backward()
    y = ol.multiply(matrix, x)
    ol.multiply(matrix, 2, out=matrix)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.values().sum().backward()


@pytest.mark.parametrize(
    ("tensor", "kind", "text"),
    [
        (torch.ones(2, 2, 2).to_sparse_csr(), TypeError, r"a is torch.sparse_csr of \[2, 2, 2\]"),
        (torch.ones(2, 2).to_sparse_bsr(1), TypeError, "a is torch.sparse_bsr"),
        (torch.ones(2, 2).bfloat16().to_sparse_csr(), TypeError, "a.*bfloat16"),
        (
            torch.sparse_csr_tensor([0, 1], [5], [1.0], (1, 2), check_invariants=False),
            ValueError,
            "a's col",
        ),
    ],
)
def test_what_cannot_be_read_is_named(tensor, kind, text):
    with pytest.raises(kind, match=f"multiply: {text}"):
        ol.multiply(tensor, 2)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_an_adjacency_matrix_makes_a_pattern(layout):
    assert ol.Pattern.from_mask(LAYOUTS[layout](STORED[0].float())) == ol.Pattern.from_mask(
        STORED[0]
    )


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("name", ["matmul", "matmul, on the right", "sampled", "sum", "sum of all"])
def test_products_and_their_gradients_match_dense_ones(name, layout):
    values, x, y = randn((3, 4), (3, 5), (4, 5))
    stored = STORED[0].any(1, keepdim=True) if layout == "rows" else STORED[0]
    ours, theirs = {
        "matmul": (lambda s: ol.matmul(s, y), lambda s: s @ y),
        "matmul, on the right": (lambda s: ol.matmul(x.T, s), lambda s: x.T @ s),
        "sampled": (lambda s: ol.sampled_matmul(s, x, y.T).to_dense(), lambda _: x @ y.T * stored),
        "sum": (lambda s: ol.sum(s, -1), lambda s: s.sum(-1)),
        "sum of all": (ol.sum, torch.sum),
    }[name]
    dense = values * STORED[0]
    own = LAYOUTS[layout](dense.clone())
    results = []
    for function, s in ((ours, own), (theirs, dense)):
        leaves = [each.requires_grad_() for each in (s, x, y)]
        out = function(s)
        ds, *others = torch.autograd.grad(out.sin().sum(), leaves, allow_unused=True)
        assert ds is None or ds.layout is s.layout
        results.append([out, None if ds is None else ds.to_dense() * stored, *others])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "make",
    [scipy.sparse.csr_array, scipy.sparse.coo_matrix, ol.Csr.from_dense, ol.RowSparse.from_dense],
)
def test_another_librarys_matrix_is_a_constant_in_a_product(make):
    matrix = make(STORED[0].numpy().astype(np.uint16))
    x = torch.ones(4, 2, requires_grad=True)
    ol.matmul(matrix, x).sum().backward()
    assert x.grad[:, 0].tolist() == [1, 1, 2, 1]
    assert (torch.ones(3) @ ol.Csr.from_dense(STORED[0].float())).tolist() == [1, 1, 2, 1]
