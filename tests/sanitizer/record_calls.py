"""A pytest plugin that saves each distinct call that reaches our CUDA code, for replay_calls.py."""

import hashlib
import io
import os
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from hotops import _C

MOST_BYTES = 128 << 20
FOLDER = Path(os.environ["HOTOPS_CALLS"])
INDEXES = {"_PqIndex": ["search"], "_FlatIndex": ["nearest", "within"]}
_overrides = torch.library.Library("hotops", "IMPL")


def _layout(x):
    if not torch.is_tensor(x):
        return x
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device


def _recorded(name, arguments, call):
    """The result of call(). One that raises is not kept."""
    tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    portable = _C.portable_only()
    # Calls of one layout in different test functions have values that take different paths.
    keys = (name, portable, tree_map(_layout, arguments)), test.partition("[")[0]
    path = FOLDER / ".".join(hashlib.sha1(repr(key).encode()).hexdigest() for key in keys)
    if (
        path.exists()
        or not any(x.is_cuda for x in tensors)
        or sum(x.untyped_storage().nbytes() for x in tensors) > MOST_BYTES
        or torch.cuda.is_current_stream_capturing()
        or torch.cuda.get_sync_debug_mode()
    ):
        return call()
    pinned = [i for i, x in enumerate(arguments) if torch.is_tensor(x) and x.is_pinned()]
    values = tree_map_only(torch.Tensor, torch.Tensor.detach, list(arguments))
    saved = io.BytesIO()
    try:
        torch.save((test, name, portable, values, pinned), saved)
    except RuntimeError:  # It refuses one storage under two dtypes, as the ops do.
        return call()
    result = call()
    path.write_bytes(saved.getbuffer())
    return result


def _recording_kernel(name):
    own = torch.library.get_kernel(f"hotops::{name}", "CUDA")
    return lambda keys, *arguments: _recorded(
        name, arguments, lambda: own.call_boxed(keys, *arguments)
    )


def _recording_index(name):
    own = getattr(torch.classes.hotops, name)

    class Index:
        def __init__(self, *arguments):
            self._arguments = arguments
            self._index = own(*arguments)

        def __getattr__(self, method):
            call = getattr(self._index, method)
            if method not in INDEXES[name]:
                return call
            return lambda *arguments: _recorded(
                f"{name}.{method}", (self._arguments, arguments), lambda: call(*arguments)
            )

    return Index


def pytest_configure():
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    for op in torch._C._dispatch_get_all_op_names():
        if op.startswith("hotops::") and torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA"):
            name = op.removeprefix("hotops::")
            _overrides.impl(name, _recording_kernel(name), "CUDA", with_keyset=True)
    # These go past the dispatcher.
    for name in INDEXES:
        setattr(torch.classes.hotops, name, _recording_index(name))
    _C.ngram_hash = torch.ops.hotops.ngram_hash.default
