"""Sparse gradients as backward leaves them, and Adam on their rows in float64."""

import contextlib

import pytest
import torch


def sparse_gradient(table, count=40, *, rows=None, scale=1.0):
    """Uncoalesced and unsorted, with repeats, and the same on every device."""
    rows = torch.randint(len(table), (count,)) if rows is None else rows
    values = (scale * torch.randn(len(rows), *table.shape[1:])).to(table.dtype)
    gradient = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=True)
    return gradient.to(table.device)


def new_table(device, rows=50, dim=8, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(rows, dim).to(device, dtype))


def twin_of(table):
    return torch.nn.Parameter(table.detach().clone())


def in_float64(gradient):
    return gradient.cpu().double().to_dense()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def skip_unless_torch_accumulates(device, dtype):
    if (device, dtype) == ("cpu", torch.float16):
        pytest.skip("torch can't add sparse float16 tensors on the CPU")


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Float64Adam:
    def __init__(self, table, lr, betas=(0.9, 0.999), eps=1e-8, rowwise=False):
        self.table = table.detach().cpu().double()
        self.lr, self.betas, self.eps, self.rowwise = lr, betas, eps, rowwise
        self.mean = torch.zeros_like(self.table)
        self.square = torch.zeros_like(self.table[:, :1] if rowwise else self.table)
        self.steps = 0

    def step(self, gradient):
        self.steps += 1
        rows = gradient._indices()[0].cpu().unique()
        sums = in_float64(gradient)[rows]
        squares = sums.square().mean(1, keepdim=True) if self.rowwise else sums.square()
        beta1, beta2 = self.betas
        self.mean[rows] = beta1 * self.mean[rows] + (1 - beta1) * sums
        self.square[rows] = beta2 * self.square[rows] + (1 - beta2) * squares
        rate = self.lr * (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps)
        self.table[rows] -= rate * self.mean[rows] / (self.square[rows].sqrt() + self.eps)
