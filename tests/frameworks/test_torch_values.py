"""Tensors whose values are not simply their memory: wrappers, and those being traced."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

import oarlock as ol
from oarlock.torch import Linear

VALUES = torch.tensor([[1.0, 2.0], [0.0, 4.0]])
EYE = torch.eye(2).to_sparse_csr()
READERS = {
    "pack_weight: w": lambda x: ol.pack_weight(x).unpack().tolist(),
    "Pattern.from_mask: mask": lambda x: ol.Pattern.from_mask(x.long()).to_mask().tolist(),
    "Csr.from_dense: array": lambda x: ol.Csr.from_dense(x).to_dense().tolist(),
    "RowSparse: values": lambda x: ol.RowSparse([1, 0], x, (2, 2)).to_dense().tolist(),
    "add: b": lambda x: ol.add(EYE, x).tolist(),
    "subtract: a": lambda x: ol.subtract(x, 1, out=torch.empty(2, 2)).tolist(),
}


class Wrapper(torch.Tensor):
    """Made as PyTorch Geometric's EdgeIndex is."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*tree_map_only(cls, lambda x: x.inner, args), **(kwargs or {}))
        return tree_map_only(torch.Tensor, cls, result) if type(args[0]) is cls else result

    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.fixture(scope="module")
def replicated():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield DTensor.from_local(VALUES.clone(), init_device_mesh("cpu", (1,)))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("argument", READERS)
def test_a_wrapper_is_read_or_refused(argument, replicated):
    read = READERS[argument]
    for values in (VALUES, 0 * VALUES):
        assert read(Wrapper(values)) == read(values)
    fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor(VALUES)
    for tensor in (replicated, fake):
        with pytest.raises(TypeError, match=f"{argument} is a {type(tensor).__name__}, which"):
            read(tensor)


def test_wrapped_indices_are_read():
    edges = Wrapper(torch.tensor([[0, 1], [1, 1]]))
    pattern = ol.Pattern.from_edges(edges[0], edges[1], 2)
    assert pattern.to_mask().tolist() == [[False, True], [False, True]]


def test_a_wrapper_is_refused_as_out(replicated):
    for out in (replicated, Wrapper(VALUES.clone()), torch._efficientzerotensor(2, 2)):
        with pytest.raises(TypeError, match=r"subtract: out is a \w+ with no memory"):
            ol.subtract(VALUES, 1, out=out)


def test_a_mask_is_not_dropped():
    with pytest.raises(TypeError, match="pack_weight: w has masked entries"):
        ol.pack_weight(torch.masked.masked_tensor(VALUES, VALUES > 1))


def test_a_tangent_is_not_packed_away():
    with forward_ad.dual_level(), pytest.raises(TypeError, match="pack_weight: w is traced"):
        ol.pack_weight(forward_ad.make_dual(VALUES, VALUES))


def test_a_tensor_whose_memory_was_freed_is_refused():
    freed = torch.ones(3, 2)
    rest = freed[1:]
    freed.untyped_storage().resize_(0)
    for call in (
        ol.pack_weight,
        ol.inverse,
        lambda x: ol.add(EYE, x),
        lambda x: ol.add(EYE, 1, out=x),
    ):
        with pytest.raises(ValueError, match="has no memory"):
            call(rest)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_makes_no_constant_of_an_input(pre_dispatch):
    def trace(function, x):
        return make_fx(function, pre_dispatch=pre_dispatch)(x)

    for call in (lambda x: ol.add(x, 1, out=x), lambda x: ol.add(EYE, x)):
        with pytest.raises(NotImplementedError, match="add: the call is being traced"):
            trace(call, VALUES.clone())
    with pytest.raises(TypeError, match="pack_weight: w is traced"):
        trace(lambda x: ol.linear(x, ol.pack_weight(x)), VALUES)
    layer = Linear(2, 2, bias=False).eval().requires_grad_(False)
    traced = trace(layer, VALUES)
    layer.weight.copy_(torch.eye(2))
    assert torch.equal(traced(VALUES), VALUES)
