"""Varies one valid call of a raw op. Each variation must return, or raise an ordinary exception."""

import ctypes
import mmap
import random
import re
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

ORDINARY_ERRORS = (RuntimeError, ValueError, TypeError, IndexError)
DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]
_LIBC = ctypes.CDLL(None)


class Variation(NamedTuple):
    label: str
    changes: dict
    # Only the places in memory differ, so a call that returns must give the valid call's results.
    same_values: bool = False


def spread(x):
    """The same values, with a gap after each."""
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def dims_reversed(x):
    """The same values, with the first dim innermost in memory."""
    dims = list(reversed(range(x.dim())))
    return x.permute(dims).contiguous().permute(dims)


STRIDINGS = [spread, misaligned, dims_reversed]


def fenced(x):
    """A copy whose memory ends at a page that can't be touched, so that an overrun crashes."""
    if not (x.is_cpu and x.layout == torch.strided and x.numel()) or x.requires_grad:
        return x
    size = x.untyped_storage().nbytes()
    padding = -size % mmap.PAGESIZE
    memory = mmap.mmap(-1, padding + size + mmap.PAGESIZE)
    storage = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=padding)
    fence = ctypes.c_void_p(storage.data_ptr() + size)
    assert _LIBC.mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    storage.untyped_storage().copy_(x.untyped_storage())
    return storage.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def restrided(value, rng, device):
    """A tensor on `device`, in strides that `rng` chooses. Other values stay as they are."""
    if not torch.is_tensor(value):
        return value
    return fenced(rng.choice([torch.clone, *STRIDINGS])(value.to(device)))


def resized(x, dim, size):
    """Cuts or repeats the values along a dim."""
    if not x.size(dim):
        return x
    return x.index_select(dim, torch.arange(size, device=x.device) % x.size(dim))


def _other_tensors(x):
    for dtype in DTYPES:
        if dtype != x.dtype:
            yield str(dtype), x.to(dtype)
    yield "with a first dim of 1", x.unsqueeze(0).clone()
    yield "with a last dim of 1", x.unsqueeze(-1).clone()
    yield "flat", x.flatten().clone()
    yield "a scalar", x.new_zeros(())
    yield "an empty vector", x.new_zeros(0)
    for dim, size in enumerate(x.shape):
        for other in sorted({0, 1, size - 1, size + 1} - {size, -1}):
            yield f"of size {other} in dim {dim}", resized(x, dim, other)
        yield f"expanded in dim {dim}", resized(x, dim, 1).expand(x.shape)
    yield "on meta", x.to("meta")
    if x.is_cuda:
        yield "on the CPU", x.cpu()
    if x.dtype != torch.uint16:
        yield "sparse", x.to_sparse()


def _other_values(value, kind):
    if kind == "bool":
        return [not value]
    if kind in ("int", "SymInt"):
        value = value or 0
        # 2^40 + value is the valid value again wherever it is cut to 32 bits.
        return [-(2**63), -1, 0, 1, value - 1, value + 1, 2**40 + value, 2**63 - 1]
    if kind == "float":
        return [-1.0, 0.0, 1e300, float("inf"), float("nan")]
    if kind == "str":
        return ["", "unknown"]
    if kind == "ScalarType":
        return DTYPES
    if kind.startswith("List[") and value:
        firsts = _other_values(value[0], kind.removeprefix("List[").removesuffix("]"))
        return [[], value[:-1], [*value, value[-1]], value * 20] + [[x, *value[1:]] for x in firsts]
    return []


def _joint_variations(tensors):
    """Changes that keep the tensors consistent, and so get past the checks that compare them."""
    yield Variation("all on meta", {name: x.to("meta") for name, x in tensors.items()})
    floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
    for dtype in DTYPES if floats else []:
        yield Variation(f"all floats {dtype}", {name: x.to(dtype) for name, x in floats.items()})
    for size in sorted({size for x in tensors.values() for size in x.shape}):
        for other in (0, 1):
            changes = {}
            for name, x in tensors.items():
                for dim in (dim for dim in range(x.dim()) if x.size(dim) == size):
                    changes[name] = resized(changes.get(name, x), dim, other)
            yield Variation(f"all dims of {size} to {other}", changes)


def variations(schema, arguments):
    """The variations of a call that passes `arguments` by name. Defaults are varied too."""
    for parameter in schema.arguments:
        name = parameter.name
        value = arguments.get(name, parameter.default_value)
        yield Variation(f"{name} None", {name: None})
        if torch.is_tensor(value):
            for striding in STRIDINGS:
                yield Variation(f"{name} {striding.__name__}", {name: striding(value)}, True)
            for label, other in _other_tensors(value):
                yield Variation(f"{name} {label}", {name: other})
            continue
        kind = str(parameter.real_type)
        if kind.startswith("Optional["):
            kind = kind.removeprefix("Optional[").removesuffix("]")
        for other in _other_values(value, kind):
            yield Variation(f"{name} {other!r}", {name: other})
    yield from _joint_variations({name: x for name, x in arguments.items() if torch.is_tensor(x)})


def _effects(function, arguments, changes):
    """The results, and then the tensor arguments as the call leaves them."""
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in arguments.items()}
    copies = {
        name: fenced(x) if torch.is_tensor(x) else x for name, x in (copies | changes).items()
    }
    results = function(**copies)
    return [x for x in tree_leaves([results, list(copies.values())]) if torch.is_tensor(x)]


def on(device, arguments):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in arguments.items()}


def seeded(seed):
    """A generator for a property test's choices. It seeds torch too."""
    torch.manual_seed(seed)
    return random.Random(seed)


def check_variations(op, arguments, *, schema=None, skip=lambda label: False, **tolerances):
    """Makes the valid call and its variations, and returns the labels of those that returned.

    `op` is a torch.ops op, or a function with a `schema`. On a GPU, `skip` must name what would
    trip a device assertion. After a crash, `pytest -s` shows the variation as its last line.
    Results for other strides must have the same bits, unless `rtol` and `atol` are given.
    """
    expected = _effects(op, arguments, {})
    returned = []
    for label, changes, same_values in variations(schema or op.default._schema, arguments):
        if skip(label):
            continue
        print(op, label, flush=True)
        try:
            effects = _effects(op, arguments, changes)
        except ORDINARY_ERRORS as error:
            assert "INTERNAL ASSERT" not in str(error), label
            continue
        returned.append(label)
        if same_values:
            options = {"rtol": 0, "atol": 0, **tolerances}
            torch.testing.assert_close(effects, expected, **options, msg=f"{label}: {{}}".format)
    if any(x.is_cuda for x in expected):
        torch.cuda.synchronize()
    return returned


def refusals(op, arguments, *, schema=None, skip=lambda label: False):
    """The message of each variation that raises, by its label."""
    messages = {}
    for label, changes, _ in variations(schema or op.default._schema, arguments):
        try:
            if not skip(label):
                _effects(op, arguments, changes)
        except ORDINARY_ERRORS as error:
            messages[label] = str(error)
    return messages


def check_variations_on(device, op, arguments, bad_values, *, skip=lambda label: False, **options):
    """For `arguments` on the CPU. A GPU is spared the variations for which the CPU's error matches
    `bad_values`, since there they would trip an assertion."""
    spared = set()
    if device != "cpu":
        messages = refusals(op, arguments, schema=options.get("schema"), skip=skip)
        spared = {label for label, message in messages.items() if re.search(bad_values, message)}
    moved = on(device, arguments)
    return check_variations(op, moved, skip=lambda label: label in spared or skip(label), **options)


def ops_defined_in(folder):
    """The names of the ops that the files of csrc/ops/`folder` define."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("hotops::")]
    return {
        name.removeprefix("hotops::")
        for name in names
        if f"csrc/ops/{folder}/" in torch._C._dispatch_dump(name)
    }


def methods_of(class_name):
    """The names of the methods of torch.classes.hotops.`class_name`."""
    schemas = torch._C._jit_get_custom_class_schemas()
    owner = f"__torch__.torch.classes.hotops.{class_name}"
    return {x.name for x in schemas if x.arguments and str(x.arguments[0].type) == owner}
