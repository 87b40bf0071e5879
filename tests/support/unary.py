"""Checks for an operator with one differentiable input."""

import torch

from support.numerics import assert_matches


def value_and_gradient(function, x, grad=None):
    """Also returns the incoming gradient, having checked that backward left it alone."""
    x = x.detach().requires_grad_()
    y = function(x)
    grad = torch.randn_like(y) if grad is None else grad.to(y)
    before = grad.clone()
    (dx,) = torch.autograd.grad(y, x, grad)
    torch.testing.assert_close(grad, before, rtol=0, atol=0, equal_nan=True)
    return y.detach(), dx, grad


def assert_agrees(function, oracle, x, grad=None):
    """Forward and backward match `oracle`, which is given float64."""
    y, dx, grad = value_and_gradient(function, x, grad)
    expected_y, expected_dx, _ = value_and_gradient(oracle, x.double(), grad)
    assert dx.dtype == x.dtype
    assert_matches(y, expected_y)
    assert_matches(dx, expected_dx)
    return y, dx


def assert_second_derivatives_agree(function, oracle, x):
    def penalty_gradient(function, x):
        x = x.detach().requires_grad_()
        (dx,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), x)[0]

    expected = penalty_gradient(oracle, x.double())
    assert expected.any()
    assert_matches(penalty_gradient(function, x), expected)


def assert_compiles(function, *inputs, backend="aot_eager"):
    """A second input of another size makes the shapes dynamic."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for x in inputs:
        *eager, grad = value_and_gradient(function, x)
        torch.testing.assert_close(list(value_and_gradient(compiled, x, grad)[:2]), eager)


def assert_replays_in_a_graph(function, x):
    """Repeated calls, which skip their Python, and a CUDA graph give the first call's bits."""
    *eager, grad = value_and_gradient(function, x)
    for _ in range(3):
        value_and_gradient(function, torch.randn_like(x))
    assert all(map(torch.equal, eager, value_and_gradient(function, x.clone(), grad)))
    x = x.detach().requires_grad_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function(x)
        (dx,) = torch.autograd.grad(y, x, grad)
    graph.replay()
    assert all(map(torch.equal, eager, (y, dx)))
