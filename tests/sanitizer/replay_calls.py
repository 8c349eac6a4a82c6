"""Makes the calls that record_calls.py saved, and reads their results. It names each call first."""

import argparse
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from hotops import _C

aten = torch.ops.aten
MATMULS = [aten.mm.out, aten.mm.dtype, aten.addmm.out, aten.addmm.dtype_out, aten.addmm_.default]
_overrides = torch.library.Library("aten", "IMPL")


def in_float32(op):
    """initcheck misses the writes of cuBLAS's 16-bit kernels, and racecheck crashes in them."""
    own = torch.library.get_kernel(op, "CUDA")
    matmul = torch.mm if op is aten.mm.out else torch.addmm

    def kernel(keys, *arguments, **options):
        tensors = [x for x in arguments if torch.is_tensor(x)]
        if tensors[-1].element_size() != 2:
            return own.call_boxed(keys, *arguments, **options)
        if op is aten.mm.dtype:
            return torch.mm(*(x.float() for x in tensors))
        out = options.pop("out", tensors[0])
        if options.get("beta") == 0:  # Then the first operand may be unwritten.
            tensors[0] = torch.zeros_like(tensors[0])
        return out.copy_(matmul(*(x.float() for x in tensors), **options))

    return kernel


def scaled_mm_in_float32(a, b, scale_a, scale_b, bias=None, *_, out):
    """The same goes for its FP8 kernels."""
    product = a.float() @ b.float() * scale_a * scale_b
    return out.copy_(product if bias is None else product + bias)


def topk_on_the_host(values, *options, **named):
    """torch's kernel reads scratch that it hasn't written. The copy still checks our values."""
    return tuple(x.to(values.device) for x in torch.topk(values.cpu(), *options, **named))


def choose_an_expert_for_every_pair(arguments):
    """A skipped pair's rows are left unwritten, and elementwise kernels pass over them."""
    tensors = list(filter(torch.is_tensor, arguments))
    experts = next(len(x) for x in tensors if x.dim() == 3)
    ids = next(x for x in tensors if not x.is_floating_point())
    return [x.clamp(max=experts - 1) if x is ids else x for x in arguments]


def replay(path, skips_pairs):
    test, name, portable, arguments, pinned = torch.load(path, weights_only=False)
    print(name, "of", test, flush=True)
    for index in pinned:
        arguments[index] = arguments[index].pin_memory()
    if name.startswith("_moe_") and not skips_pairs:
        arguments = choose_an_expert_for_every_pair(arguments)
    _C.set_portable_only(portable)
    if "." in name:
        cls, method = name.split(".")
        index = getattr(torch.classes.hotops, cls)(*arguments[0])
        results = getattr(index, method)(*arguments[1])
    else:
        results = getattr(torch.ops.hotops, name).default(*arguments)
    for result in filter(torch.is_tensor, tree_leaves(results)):
        result.cpu()  # initcheck reports what was not written.
    torch.cuda.synchronize()


def claim(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("claims", type=Path, help="processes that share this folder share the work")
    parser.add_argument("--most-mib", type=float, default=float("inf"), help="skip larger calls")
    parser.add_argument("--each-layout-once", action="store_true", help="whatever its values")
    parser.add_argument("--no-skipped-pairs", action="store_true", help="in a mixture of experts")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Warning only once for all operators")
    for op in MATMULS:
        _overrides.impl(op, in_float32(op), "CUDA", with_keyset=True)
    _overrides.impl(aten._scaled_mm.out, scaled_mm_in_float32, "CUDA")
    _overrides.impl(aten.topk.default, topk_on_the_host, "CUDA")
    paths = sorted(arguments.folder.iterdir())
    chosen = [path for path in paths if path.stat().st_size <= arguments.most_mib * 2**20]
    if not chosen:
        parser.error(f"{arguments.folder} has no calls. Did the tests find a GPU?")
    arguments.claims.mkdir(exist_ok=True)
    replayed = 0
    for path in chosen:
        if claim(arguments.claims / (path.stem if arguments.each_layout_once else path.name)):
            replay(path, skips_pairs=not arguments.no_skipped_pairs)
            replayed += 1
    print(f"Replayed {replayed} of {len(paths)} calls; {len(paths) - len(chosen)} were too large")


if __name__ == "__main__":
    main()
