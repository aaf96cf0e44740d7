"""Calls in PyTorch that must give on a GPU what they give on the CPU."""

import numpy as np
import torch

import oarlock as ol

PATTERN = ol.Pattern.window(70, 9)


def banded(x, offset=0):
    return x.triu(offset).tril(offset + 2)


def attend(x, y):
    heads = x.view(70, 2, 35).transpose(0, 1)
    return ol.sparse_attention(heads, heads, heads, PATTERN, key_mask=y[0] > 0.2)


def update(x, y):
    rows = torch.sparse_coo_tensor(
        [[5, 2, 5]], y[:3], y.shape, device=y.device, check_invariants=True
    )
    weight = x.detach().clone()
    return ol.subtract(weight, rows.detach(), out=weight) + x


def inverse_of_nothing(x, y):
    return ol.inverse(x[:0].view(0, 7, 7)).sum() + x


CALLS = {
    "attention": attend,
    "attention without heads": lambda x, y: ol.sparse_attention(x, y, y, PATTERN),
    "inverse": lambda x, y: ol.inverse(x.view(-1, 7, 7) + 7 * y.new_ones(7).diag()),
    "inverse of nothing": inverse_of_nothing,
    "linear": lambda x, y: ol.linear(x, y.T, y[0], activation="silu").add_(1),
    "packed": lambda x, y: ol.linear(x, ol.pack_weight(y.detach().cpu().numpy(), "int16")),
    "vmap": lambda x, y: torch.vmap(ol.multiply)(x, y),
    "number": lambda x, y: ol.divide(2, x + 1),
    "NumPy's number": lambda x, y: ol.multiply(x, np.float64(0.5)),
    "csr by NumPy's number": lambda x, y: ol.multiply(x.to_sparse_csr(), np.float32(2)).to_dense(),
    "csr": lambda x, y: ol.add(banded(x).to_sparse_csr(), banded(y, 1).to_sparse_csr()).to_dense(),
    "csc": lambda x, y: ol.multiply(banded(x).to_sparse_csc(), y[0].detach()).to_dense(),
    "coo": lambda x, y: ol.multiply(banded(x).to_sparse(), 3).to_dense(),
    "update": update,
}


def result_and_gradient(name, device):
    random = torch.Generator().manual_seed(0)
    x, y = (torch.rand(70, 70, generator=random).to(device).requires_grad_() for _ in range(2))
    result = CALLS[name](x, y)
    return result.detach().cpu(), torch.autograd.grad(result.sin().sum(), x)[0].cpu()
