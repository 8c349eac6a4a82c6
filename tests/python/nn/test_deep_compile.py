"""Inductor must know our ops beforehand, or it takes exponential time to describe their inputs."""

import subprocess
import sys

PROGRAM = """
import torch
import torch._inductor.config
from hotops.nn import functional as H

def loss(x, weight, target):
    residual = x
    for _ in range(40):
        x, residual = H.add_rms_norm(x @ weight, residual, [8])
    return H.linear_cross_entropy(x, weight, target)

torch.manual_seed(0)
inputs = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
# Make an op that Inductor doesn't know raise an error instead of hanging the test.
torch._inductor.config.implicit_fallbacks = torch.__version__ >= "2.16"
torch.compiler.config.force_disable_caches = True
losses = [f(*inputs, torch.arange(8)) for f in (torch.compile(loss, fullgraph=True), loss)]
torch.testing.assert_close(*losses)
torch.testing.assert_close(*(torch.autograd.grad(x, inputs) for x in losses), rtol=1e-3, atol=1e-4)
"""


def test_a_deep_residual_stream_compiles_in_a_process_that_has_compiled_nothing():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
