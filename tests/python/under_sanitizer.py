"""A pytest plugin that fits the CUDA tests to compute-sanitizer. `make sanitize-cuda` uses it."""

import warnings

import nn_oracle
import pytest
import torch

aten = torch.ops.aten
PRODUCTS = [
    *(aten.mm.default, aten.mm.out, aten.mm.dtype, aten.bmm.default),
    *(aten.addmm.default, aten.addmm.out, aten.addmm.dtype_out, aten.addmm_.default),
]
_overrides = torch.library.Library("aten", "IMPL")


def _in_float32(op):
    """cuBLAS writes 16-bit products by bulk copies, which initcheck doesn't count as writes."""
    own_kernel = torch.library.get_kernel(op, "CUDA")
    plain = getattr(aten, op._schema.name.removeprefix("aten::").rstrip("_"))

    def kernel(keys, *arguments, **options):
        tensors = [x for x in arguments if torch.is_tensor(x)]
        if tensors[-1].element_size() != 2 or tensors[-1].dtype != tensors[-2].dtype:
            return own_kernel.call_boxed(keys, *arguments, **options)
        out = tensors[0] if op is aten.addmm_.default else options.pop("out", None)
        if options.get("beta") == 0:  # Then the first operand may be unwritten.
            tensors[0] = torch.zeros_like(tensors[0])
        result = plain(*(x.float() for x in tensors), **options)
        if out is not None:
            return out.resize_(result.shape).copy_(result)
        return result if op is aten.mm.dtype else result.to(tensors[-1].dtype)

    return kernel


def _run_and_read(ours, reference, *inputs, upstream=None):
    """The oracle takes ten times the launches, and the ordinary run has asked it."""
    if upstream is None:
        upstream = nn_oracle.random_upstream(reference, inputs)
    for result in nn_oracle.evaluate(ours, inputs, upstream):
        assert result.cpu().isfinite().all()


def _skip(reason):
    return lambda *_, **__: pytest.skip(reason)


def pytest_configure():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of the first override.
        for op in PRODUCTS:
            _overrides.impl(op, _in_float32(op), "CUDA", with_keyset=True)
    nn_oracle.assert_matches = _run_and_read
    torch.cuda.CUDAGraph.capture_begin = _skip("a capture needs the caching allocator")
    torch.cuda.max_memory_allocated = _skip("only the caching allocator counts memory")
    torch.profiler.profile.__enter__ = _skip("the sanitizer holds the profiler's hooks")
